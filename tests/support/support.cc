#include "support/support.h"

#include <cstdlib>

namespace shardtune::testing {

ScratchFolder::ScratchFolder() {
  std::string pattern = fs::temp_directory_path() / "shardtune-test-XXXXXX";
  expect(mkdtemp(pattern.data()) != nullptr, "a writable temporary folder");
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path ScratchFolder::write(const fs::path& name, std::string_view contents) const {
  fs::path file = path_ / name;
  create_folder(file.parent_path());
  File(file, File::Mode::kCreate).append(contents);
  return file;
}

fs::path source_folder() { return SHARDTUNE_SOURCE_DIR; }

}  // namespace shardtune::testing
