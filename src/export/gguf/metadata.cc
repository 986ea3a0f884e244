#include "export/gguf/metadata.h"

#include <ggml.h>
#include <gguf.h>

#include <vector>

#include "base/quantity.h"

namespace shardtune::exporting::gguf {

Metadata::Metadata() : context_(gguf_init_empty(), gguf_free) {}

void Metadata::set_text(const std::string& key, const std::string& value) {
  gguf_set_val_str(context_.get(), key.c_str(), value.c_str());
}

void Metadata::set_count(const std::string& key, int64_t value) {
  gguf_set_val_u32(context_.get(), key.c_str(), static_cast<uint32_t>(value));
}

void Metadata::set_number(const std::string& key, double value) {
  gguf_set_val_f32(context_.get(), key.c_str(), static_cast<float>(value));
}

void Metadata::set_flag(const std::string& key, bool value) { gguf_set_val_bool(context_.get(), key.c_str(), value); }

void Metadata::set_list(const std::string& key, std::span<const std::string> values) {
  std::vector<const char*> texts;
  for (const std::string& value : values) texts.push_back(value.c_str());
  gguf_set_arr_str(context_.get(), key.c_str(), texts.data(), texts.size());
}

void Metadata::set_list(const std::string& key, std::span<const float> values) {
  gguf_set_arr_data(context_.get(), key.c_str(), GGUF_TYPE_FLOAT32, values.data(), values.size());
}

void Metadata::set_list(const std::string& key, std::span<const int32_t> values) {
  gguf_set_arr_data(context_.get(), key.c_str(), GGUF_TYPE_INT32, values.data(), values.size());
}

void Metadata::set_flags(const std::string& key, const std::vector<bool>& values) {
  const std::vector<int8_t> bytes(values.begin(), values.end());
  gguf_set_arr_data(context_.get(), key.c_str(), GGUF_TYPE_BOOL, bytes.data(), bytes.size());
}

int64_t Metadata::add_tensor(const std::string& name, std::span<const int64_t> shape, int type) {
  const std::unique_ptr<ggml_context, void (*)(ggml_context*)> arena(
      ggml_init({.mem_size = ggml_tensor_overhead(), .mem_buffer = nullptr, .no_alloc = true}), ggml_free);
  const std::vector<int64_t> innermost_first(shape.rbegin(), shape.rend());
  ggml_tensor* tensor = ggml_new_tensor(arena.get(), static_cast<ggml_type>(type), static_cast<int>(shape.size()),
                                        innermost_first.data());
  gguf_add_tensor(context_.get(), ggml_set_name(tensor, name.c_str()));
  const auto offset =
      static_cast<int64_t>(gguf_get_tensor_offset(context_.get(), gguf_get_n_tensors(context_.get()) - 1));
  data_bytes_ = round_up(offset + static_cast<int64_t>(ggml_nbytes(tensor)), GGUF_DEFAULT_ALIGNMENT);
  return offset;
}

std::string Metadata::bytes() const {
  std::string bytes(gguf_get_meta_size(context_.get()), '\0');
  gguf_get_meta_data(context_.get(), bytes.data());
  return bytes;
}

}  // namespace shardtune::exporting::gguf
