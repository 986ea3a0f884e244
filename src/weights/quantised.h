#pragma once

#include <array>
#include <optional>

#include "ops/codes.h"
#include "weights/safetensors.h"

// The quantised tensors in which models are published.
namespace shardtune::weights {

// A tensor in one of a model's files.
struct TensorPlace {
  const TensorInfo& info() const { return file->entries().at(name).info; }

  const SafetensorsFile* file = nullptr;
  std::string name;
};

// FP8: E4M3 codes [..., rows, columns], with a scale for each block of a matrix or for the whole.
// MXFP4: E2M1 codes [experts, outputs, inputs / 32, 16 bytes], with a scale for each 32. As transformers has it, that
// decodes to [experts, inputs, outputs].
class QuantisedTensor {
 public:
  // Both throw InputError for shapes that do not belong together. `block` is rows and columns, or zeros if unknown.
  static QuantisedTensor fp8(const TensorPlace& codes, const TensorPlace& scales, std::array<int64_t, 2> block);
  static QuantisedTensor mxfp4(std::string name, const TensorPlace& codes, const TensorPlace& scales);

  // As decoded, in F32, which is exact.
  const TensorInfo& info() const { return info_; }
  const fs::path& path() const { return codes_.file->path(); }
  void decode(int64_t first_element, std::span<float> values) const;

  // The code that can hold it as it is, if its scales fall on that one's groups and each matrix is whole blocks.
  std::optional<ops::Code> code() const;

  // Whole blocks in that code. The elements count in the order in which they are stored.
  void read_words(int64_t first_element, std::span<std::byte> words) const;

 private:
  QuantisedTensor(ops::Code code, TensorPlace codes, TensorPlace scales)
      : code_(code), codes_(std::move(codes)), scales_(std::move(scales)) {}

  template <typename Body>
  void for_each_fp8_run(int64_t first_element, int64_t count, const Body& body) const;
  void decode_mxfp4(int64_t first_element, std::span<float> values) const;

  ops::Code code_;
  TensorPlace codes_;
  TensorPlace scales_;
  TensorInfo info_;
  int64_t rows_ = 0;  // Of one stored matrix.
  int64_t cols_ = 0;
  std::array<int64_t, 2> block_{};
};

}  // namespace shardtune::weights
