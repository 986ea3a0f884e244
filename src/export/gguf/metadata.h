#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

struct gguf_context;

namespace shardtune::exporting::gguf {

// The keys and the table of tensors at the start of a GGUF file, kept by ggml.
class Metadata {
 public:
  Metadata();

  void set_text(const std::string& key, const std::string& value);
  void set_count(const std::string& key, int64_t value);
  void set_number(const std::string& key, double value);
  void set_flag(const std::string& key, bool value);
  void set_list(const std::string& key, std::span<const std::string> values);
  void set_list(const std::string& key, std::span<const float> values);
  void set_list(const std::string& key, std::span<const int32_t> values);
  void set_flags(const std::string& key, const std::vector<bool>& values);

  // `shape` is as PyTorch gives it, and `type` a ggml_type. Returns the tensor's offset from the end of `bytes()`.
  int64_t add_tensor(const std::string& name, std::span<const int64_t> shape, int type);

  std::string bytes() const;
  int64_t data_bytes() const { return data_bytes_; }

 private:
  std::unique_ptr<gguf_context, void (*)(gguf_context*)> context_;
  int64_t data_bytes_ = 0;
};

}  // namespace shardtune::exporting::gguf
