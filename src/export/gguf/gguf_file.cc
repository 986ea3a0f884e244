#include "export/gguf/gguf_file.h"

#include <ggml.h>

#include <algorithm>

#include "base/disk_space.h"
#include "base/log.h"
#include "base/spelling.h"
#include "export/gguf/architecture.h"
#include "export/gguf/modelfile.h"
#include "export/gguf/tensor_types.h"
#include "export/gguf/tensor_writer.h"
#include "export/gguf/vocabulary.h"

namespace shardtune::exporting::gguf {
namespace {

void report_fallbacks(const Architecture& architecture, const std::vector<ggml_type>& types, std::string_view name) {
  const ggml_type usual = FileType::named(name).usual;
  if (!ggml_is_quantized(usual)) return;
  int64_t narrow = 0;
  for (size_t i = 0; i < types.size(); ++i) {
    if (ggml_is_quantized(types[i]) && architecture.tensors[i].cols() % ggml_blck_size(usual) != 0) ++narrow;
  }
  if (narrow > 0)
    log::info("Giving {} more bits, as their rows are no multiple of {}'s block", counted(narrow, "tensor"), name);
  if (const int64_t wide = std::ranges::count(types, GGML_TYPE_F16); wide > 0)
    log::warn("keeping {} in f16, as their rows are no multiple of {}'s block", counted(wide, "tensor"), name);
}

}  // namespace

void check_is_free(const fs::path& path) {
  if (path.empty()) throw InputError("the output file's name is empty; name a new file");
  if (fs::exists(path)) throw InputError("{} exists, and nothing is ever overwritten; name a new file", path.string());
}

void write_file(const ModelPlan& model, const fs::path& path, std::string_view type, int threads) {
  check_is_free(path);
  const FileType& file_type = FileType::named(type);
  Metadata metadata;
  const Architecture architecture = describe_architecture(model, metadata);
  metadata.set_text("general.type", "model");
  metadata.set_count("general.file_type", file_type.code);
  metadata.set_count("general.quantization_version", GGML_QNT_VERSION);
  const Prompting prompting(model);
  describe_vocabulary(model, prompting, architecture.vocabulary, metadata);

  const std::vector<ggml_type> types = choose_types(architecture, file_type);
  report_fallbacks(architecture, types, type);
  std::vector<Slot> slots;
  for (const Tensor& tensor : architecture.tensors) {
    const ggml_type stored = types[slots.size()];
    slots.push_back({stored, metadata.add_tensor(tensor.name, tensor.shape, stored)});
  }
  const std::string header = metadata.bytes();
  for (Slot& slot : slots) slot.offset += std::ssize(header);
  const int64_t bytes = std::ssize(header) + metadata.data_bytes();

  const fs::path partial = path.string() + ".partial";
  std::error_code absent;
  if (fs::is_symlink(partial, absent))
    throw InputError("{} is a link, and would be overwritten; remove it", partial.string());
  const auto left_over = static_cast<int64_t>(fs::exists(partial) ? fs::file_size(partial, absent) : 0);
  require_disk_space(path.parent_path(), std::max<int64_t>(bytes - left_over, 0), "the GGUF file",
                     "choose a larger disk");
  if (path.has_parent_path()) create_folder(path.parent_path());
  const File file(partial, File::Mode::kUpdate);
  if (!file.try_lock())
    throw InputError("another process is writing {}; wait for it, or name another file", path.string());
  try {
    file.resize(0);
    file.reserve(0, bytes);
    TensorWriter writer(architecture, std::move(slots), file);
    TileStream stream(threads, model.activity, bytes_of(writer.plans()));
    stream.run(writer.plans(), [&](const Tile& tile) { writer.write(tile); });
    // Last, so that what a kill leaves is no GGUF file.
    file.write_at(0, std::as_bytes(std::span(header)));
    file.sync();
    fs::rename(partial, path);
  } catch (...) {
    fs::remove(partial, absent);
    throw;
  }
  log::info("For Ollama: ollama create NAME -f {}", shell_quote(write_modelfile(path, prompting).string()));
}

}  // namespace shardtune::exporting::gguf
