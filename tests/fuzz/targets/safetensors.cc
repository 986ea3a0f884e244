// The input is a header. The file is its length, the header and 64 bytes; or the input itself, if that starts with no
// brace.
#include "weights/safetensors.h"

#include <algorithm>

#include "fuzz/target.h"

namespace shardtune::fuzz {

std::vector<std::string> seeds() {
  const std::vector<weights::TensorInfo> tensors = {{"a.weight", "BF16", {2, 3}}, {"b", "F8_E4M3", {4}}};
  return {
      R"({"a":{"dtype":"F32","shape":[2,4],"data_offsets":[0,32]},"b":{"dtype":"I64","shape":[4],"data_offsets":[32,64]}})",
      R"({"__metadata__":{"format":"pt"},"é":{"dtype":"BOOL","shape":[64,1],"data_offsets":[0,64]},)"
      R"("none":{"dtype":"F16","shape":[0,7],"data_offsets":[64,64]}})",
      weights::safetensors_header(tensors) + std::string(16, 'x')};
}

void check(std::string_view input) {
  std::string bytes(input);
  if (const uint64_t length = input.size(); input.starts_with('{'))
    bytes = std::string(reinterpret_cast<const char*>(&length), sizeof length) + bytes + std::string(64, 'x');
  const auto file = weights::SafetensorsFile::open(file_with("model.safetensors", bytes));

  std::vector<bool> taken(bytes.size());
  std::vector<weights::TensorInfo> tensors;
  for (const auto& [name, entry] : file.entries()) {
    expect(entry.offset + entry.info.bytes() <= std::ssize(bytes), "a tensor inside its file");
    for (int64_t at = entry.offset; at < entry.offset + entry.info.bytes(); ++at) {
      expect(!taken[at], "tensors that share no byte");
      taken[at] = true;
    }
    std::string values(entry.info.bytes(), '\0');
    file.read(name, 0, std::as_writable_bytes(std::span(values)));
    expect(values == bytes.substr(entry.offset, values.size()), "a tensor's own bytes");
    tensors.push_back(entry.info);
  }

  const std::string copy = weights::safetensors_header(tensors) + std::string(std::ranges::count(taken, true), 'x');
  try {
    const auto again = weights::SafetensorsFile::open(file_with("copy.safetensors", copy));
    for (const weights::TensorInfo& info : tensors)
      expect(again.entries().at(info.name).info.shape == info.shape, "a header that reads back");
  } catch (const InputError& error) {
    throw std::logic_error(error.what());
  }
}

}  // namespace shardtune::fuzz
