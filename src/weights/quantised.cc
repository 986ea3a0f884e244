#include "weights/quantised.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/quantity.h"

namespace shardtune::weights {
namespace {

using ops::Code;

[[noreturn]] void refuse_scales(const TensorPlace& codes, const TensorPlace& scales) {
  throw InputError(
      "{}: {} ({} {}) does not give the scales of {} ({} {}); check that config.json and the weights belong together",
      scales.file->path().string(), scales.name, scales.info().type, scales.info().shape, codes.name, codes.info().type,
      codes.info().shape);
}

std::vector<uint8_t> bytes_at(const TensorPlace& place, int64_t first, int64_t count) {
  std::vector<uint8_t> bytes(count);
  place.file->read(place.name, first, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

bool is_exponent(const std::string& type) { return type == "U8" || type == "F8_E8M0"; }

std::vector<float> scales_at(const TensorPlace& place, int64_t first, int64_t count) {
  std::vector<float> scales(count);
  if (is_exponent(place.info().type)) {
    std::ranges::transform(bytes_at(place, first, count), scales.begin(),
                           [](uint8_t biased) { return ops::powers_of_two()[biased]; });
  } else {
    place.file->read_floats(place.name, first, scales);
  }
  return scales;
}

}  // namespace

QuantisedTensor QuantisedTensor::fp8(const TensorPlace& codes, const TensorPlace& scales,
                                     std::array<int64_t, 2> block) {
  QuantisedTensor tensor(Code::kFp8, codes, scales);
  const std::vector<int64_t>& shape = codes.info().shape;
  const bool has_scales = float_type(scales.info().type) || is_exponent(scales.info().type);
  if (shape.size() < 2 || codes.info().elements() == 0 || !has_scales) refuse_scales(codes, scales);
  tensor.info_ = {codes.name, "F32", shape};
  tensor.rows_ = shape[shape.size() - 2];
  tensor.cols_ = shape.back();
  const int64_t matrices = tensor.info_.elements() / (tensor.rows_ * tensor.cols_);
  tensor.block_ = scales.info().elements() == matrices ? std::array{tensor.rows_, tensor.cols_} : block;
  if (scales.info().elements() == matrices) return tensor;
  if (block[0] <= 0 || block[1] <= 0) refuse_scales(codes, scales);
  std::vector<int64_t> wanted(shape.begin(), shape.end() - 2);
  wanted.insert(wanted.end(), {ceil_div(tensor.rows_, block[0]), ceil_div(tensor.cols_, block[1])});
  if (scales.info().shape != wanted) refuse_scales(codes, scales);
  return tensor;
}

QuantisedTensor QuantisedTensor::mxfp4(std::string name, const TensorPlace& codes, const TensorPlace& scales) {
  QuantisedTensor tensor(Code::kMxfp4, codes, scales);
  const std::vector<int64_t>& shape = codes.info().shape;
  const bool has_groups = shape.size() == 4 && shape.back() * 2 == group_of(Code::kMxfp4);
  if (!has_groups || codes.info().elements() == 0 || !is_exponent(scales.info().type) ||
      scales.info().shape != std::vector(shape.begin(), shape.end() - 1)) {
    refuse_scales(codes, scales);
  }
  tensor.rows_ = shape[1];
  tensor.cols_ = shape[2] * group_of(Code::kMxfp4);
  tensor.block_ = {1, group_of(Code::kMxfp4)};
  tensor.info_ = {std::move(name), "F32", {shape[0], tensor.cols_, tensor.rows_}};
  return tensor;
}

std::optional<Code> QuantisedTensor::code() const {
  const int64_t group = group_of(code_);
  const bool fits = cols_ % group == 0 && block_[1] % group == 0 && rows_ * cols_ % ops::kBlockElements == 0;
  return fits ? std::optional(code_) : std::nullopt;
}

// Calls body(offset, count, scale) for each run of elements that share a scale.
template <typename Body>
void QuantisedTensor::for_each_fp8_run(int64_t first_element, int64_t count, const Body& body) const {
  if (count == 0) return;
  const int64_t across = ceil_div(cols_, block_[1]);
  const auto first_scale_of = [&](int64_t element) {
    const int64_t row = element / cols_;
    return (row / rows_ * ceil_div(rows_, block_[0]) + row % rows_ / block_[0]) * across;
  };
  const int64_t first_scale = first_scale_of(first_element);
  const std::vector<float> scales =
      scales_at(scales_, first_scale, first_scale_of(first_element + count - 1) + across - first_scale);
  for (int64_t done = 0; done < count;) {
    const int64_t col = (first_element + done) % cols_;
    const int64_t run = std::min({block_[1] - col % block_[1], cols_ - col, count - done});
    body(done, run, scales[first_scale_of(first_element + done) - first_scale + col / block_[1]]);
    done += run;
  }
}

void QuantisedTensor::decode(int64_t first_element, std::span<float> values) const {
  if (code_ == Code::kMxfp4) return decode_mxfp4(first_element, values);
  const std::vector<uint8_t> codes = bytes_at(codes_, first_element, std::ssize(values));
  const std::span<const float> levels = levels_of(code_);
  for_each_fp8_run(first_element, std::ssize(values), [&](int64_t offset, int64_t count, float scale) {
    for (int64_t i = offset; i < offset + count; ++i) values[i] = levels[codes[i]] * scale;
  });
}

// A decoded row has an element from each stored one, so each expert that is touched is read whole.
void QuantisedTensor::decode_mxfp4(int64_t first_element, std::span<float> values) const {
  const int64_t size = rows_ * cols_;
  const int64_t group = group_of(code_);
  const std::span<const float> levels = levels_of(code_);
  const std::span<const float> powers = ops::powers_of_two();
  const int64_t end = first_element + std::ssize(values);
  for (int64_t start = first_element / size * size; start < end; start += size) {
    const std::vector<uint8_t> codes = bytes_at(codes_, start / 2, size / 2);
    const std::vector<uint8_t> scales = bytes_at(scales_, start / group, size / group);
    const int64_t from = std::max(first_element, start) - start;
    const int64_t to = std::min(end, start + size) - start;
    for (int64_t output = 0; output < rows_; ++output) {
      for (int64_t input = from / rows_ + (output < from % rows_ ? 1 : 0); input * rows_ + output < to; ++input) {
        const int64_t stored = output * cols_ + input;
        values[start + input * rows_ + output - first_element] =
            levels[codes[stored / 2] >> (stored % 2 * 4) & 15] * powers[scales[stored / group]];
      }
    }
  }
}

void QuantisedTensor::read_words(int64_t first_element, std::span<std::byte> words) const {
  constexpr int64_t kWordBytes = 4;
  const int64_t code_bytes = code_words(code_) * kWordBytes;
  const int64_t scale_bytes = scale_words(code_) * kWordBytes;
  const int64_t blocks = std::ssize(words) / (code_bytes + scale_bytes);
  const int64_t first_block = first_element / ops::kBlockElements;
  const std::vector<uint8_t> codes = bytes_at(codes_, first_block * code_bytes, blocks * code_bytes);
  std::vector<uint8_t> scales(blocks * scale_bytes);
  if (code_ == Code::kMxfp4) {
    scales = bytes_at(scales_, first_block * scale_bytes, std::ssize(scales));
  } else {
    for_each_fp8_run(first_element, blocks * ops::kBlockElements, [&](int64_t offset, int64_t count, float scale) {
      for (int64_t group = offset / group_of(code_); group < (offset + count) / group_of(code_); ++group)
        std::memcpy(&scales[group * sizeof(scale)], &scale, sizeof(scale));
    });
  }
  for (int64_t block = 0; block < blocks; ++block) {
    std::byte* const out = &words[block * (code_bytes + scale_bytes)];
    std::memcpy(out, &codes[block * code_bytes], code_bytes);
    std::memcpy(out + code_bytes, &scales[block * scale_bytes], scale_bytes);
  }
}

}  // namespace shardtune::weights
