#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"

// Reading files of lines that another process is still adding to. One that is absent is empty.
namespace shardtune::studio {

// Shorter if the file is.
std::string read_range(const File& file, int64_t start, int64_t most_bytes);
std::string read_tail(const fs::path& path, int64_t most_bytes, int64_t not_before = 0);
int64_t size_of(const fs::path& path);

// The whole lines among the last bytes that are JSON objects.
std::vector<Json> last_objects(const fs::path& path, int64_t most_bytes);

// A field of a flat JSON object, or NaN. Many times as fast as parsing it.
double number_in(std::string_view line, std::string_view name);

// Gives each whole line once.
class LineFollower {
 public:
  // If the file has been rewritten, as by a resume, calls `on_restart` and then gives all of it.
  void read_new(const fs::path& path, const std::function<void()>& on_restart,
                const std::function<void(std::string_view)>& on_line);

 private:
  int64_t offset_ = 0;
  std::string last_line_;
};

void for_each_line(const fs::path& path, const std::function<void(std::string_view)>& on_line);

}  // namespace shardtune::studio
