#include "export/stored_tensor.h"

#include <algorithm>
#include <memory>

#include "export/tile_merger.h"
#include "model/adapter.h"
#include "weights/pickle.h"
#include "weights/tensor_files.h"

namespace shardtune::exporting {
namespace {

Source source_of(const fs::path& folder, weights::TensorFiles opened) {
  const auto files = std::make_shared<const weights::TensorFiles>(std::move(opened));
  Source source{.folder = folder, .name = folder};
  for (const weights::SafetensorsFile& file : files->files()) {
    source.identity += fmt::format("{} {} {}\n", file.path().filename().string(), file.file().size(),
                                   fs::last_write_time(file.path()).time_since_epoch().count());
  }
  for (const std::string& name : files->names()) {
    const auto read = [files, name](int64_t first_byte, std::span<std::byte> bytes) {
      files->read_bytes(name, first_byte, bytes);
    };
    source.tensors[name] = {
        .info = *files->find(name), .read = read, .is_decoded = files->find_quantised(name) != nullptr};
  }
  return source;
}

}  // namespace

bool same_values(const StoredTensor& first, const StoredTensor& second) {
  constexpr int64_t kChunk = 1 << 18;
  if (first.info.shape != second.info.shape) return false;
  if (!weights::float_type(first.info.type) || !weights::float_type(second.info.type)) return false;
  TileMerger reader;
  std::vector<float> left;
  std::vector<float> right;
  for (int64_t start = 0; start < first.info.elements() && left == right; start += kChunk) {
    left.resize(std::min(kChunk, first.info.elements() - start));
    right.resize(left.size());
    reader.read_floats(first, start, left);
    reader.read_floats(second, start, right);
  }
  return left == right;
}

void refuse_type(const weights::TensorInfo& info) {
  throw InputError("{} is stored as {}; merge weights in F32, BF16 or F16, or in FP8 or MXFP4 with their scales",
                   info.name, info.type);
}

Source Source::open_model(const fs::path& folder) {
  if (!fs::exists(folder / "config.json")) {
    weights::refuse_pickle_in(folder);
    throw InputError("{} has no config.json; name a Hugging Face model folder or Hub id", folder.string());
  }
  return source_of(folder, weights::TensorFiles::open_model(folder));
}

Source Source::open_adapter(const fs::path& folder) {
  for (const char* file : {model::kAdapterWeightsFile, model::kAdapterConfigFile}) {
    if (fs::exists(folder / file)) continue;
    weights::refuse_pickle_in(folder);
    throw InputError("{} has no {}; name a PEFT adapter, or a LoRA run or its checkpoint", folder.string(), file);
  }
  return source_of(folder, weights::TensorFiles::open_file(folder / model::kAdapterWeightsFile));
}

}  // namespace shardtune::exporting
