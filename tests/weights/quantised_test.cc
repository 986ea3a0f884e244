// Published FP8 and MXFP4 tensors, against the definitions of those formats.
#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "base/quantity.h"
#include "base/random.h"
#include "ops/kernels.h"
#include "support/support.h"
#include "weights/tensor_files.h"

namespace shardtune::weights {
namespace {

using Shape = std::vector<int64_t>;
using Block = std::array<int64_t, 2>;

// A model with one quantised tensor, "w", whose codes and scales are random.
class Release {
 public:
  Release(const TensorInfo& codes_info, const TensorInfo& scales_info, Block block = {}) {
    if (block[0] != 0)
      folder_.write("config.json", fmt::format(R"({{"quantization_config": {{"weight_block_size": {}}}}})", block));
    const auto draw = [](int stream, int64_t i) {
      return static_cast<int>(1e4F * std::abs(RandomStream(stream).normal(i)));
    };
    for (int64_t i = 0; i < codes_info.bytes(); ++i) {
      const auto code = static_cast<uint8_t>(draw(1, i));
      codes.push_back(code % 128 == 127 ? 0 : code);  // In FP8 that is NaN.
    }
    std::string scale_bytes;
    for (int64_t i = 0; i < scales_info.elements(); ++i) {
      // Each is exact in the scales' type. A float's bytes end with those of its bf16.
      const int64_t width = scales_info.bytes() / scales_info.elements();
      const int exponent = draw(2, i) % 20 - 15;
      scales.push_back(std::ldexp(width == 1 ? 1 : 1 + static_cast<float>(draw(3, i) % 128) / 128, exponent));
      const char* const end = reinterpret_cast<const char*>(&scales.back()) + sizeof(float);
      scale_bytes += width == 1 ? std::string(1, static_cast<char>(127 + exponent)) : std::string(end - width, end);
    }
    const auto file = SafetensorsFile::create(folder_.path() / "model.safetensors", {codes_info, scales_info});
    file.write(codes_info.name, 0, std::as_bytes(std::span(codes)));
    file.write(scales_info.name, 0, std::as_bytes(std::span(scale_bytes)));
  }

  static Release fp8(const Shape& shape, const Shape& scales_shape, Block block, const char* scales_type = "F32") {
    return {{"w", "F8_E4M3", shape}, {"w_scale_inv", scales_type, scales_shape}, block};
  }
  static Release mxfp4(const Shape& shape, const Shape& scales_shape, const char* scales_type = "U8") {
    return {{"w_blocks", "U8", shape}, {"w_scales", scales_type, scales_shape}};
  }

  TensorFiles open() const { return TensorFiles::open_model(folder_.path()); }

  std::vector<uint8_t> codes;
  std::vector<float> scales;

 private:
  testing::ScratchFolder folder_;
};

float from_e4m3(uint8_t code) {
  const int exponent = code >> 3 & 15;
  const float fraction = static_cast<float>(code & 7) / 8;
  const float size = exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return code < 128 ? size : -size;
}

float from_e2m1(int code) {
  constexpr std::array kSizes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return code < 8 ? kSizes[code] : -kSizes[code - 8];
}

std::vector<float> fp8_values(const Release& release, const Shape& shape, Block block) {
  const int64_t rows = shape[shape.size() - 2];
  const int64_t cols = shape.back();
  std::vector<float> values;
  for (int64_t i = 0; i < std::ssize(release.codes); ++i) {
    const int64_t block_row = i / (rows * cols) * ceil_div(rows, block[0]) + i / cols % rows / block[0];
    values.push_back(from_e4m3(release.codes[i]) *
                     release.scales[block_row * ceil_div(cols, block[1]) + i % cols / block[1]]);
  }
  return values;
}

// In the order in which they are stored.
std::vector<float> mxfp4_values(const Release& release) {
  std::vector<float> values;
  for (const uint8_t pair : release.codes) {
    for (const int code : {pair % 16, pair / 16})
      values.push_back(from_e2m1(code) * release.scales[values.size() / 32]);
  }
  return values;
}

// The whole, and ranges that start and end within rows, blocks and matrices.
void expect_decodes_to(const TensorFiles& files, const Shape& shape, const std::vector<float>& want) {
  EXPECT_EQ(files.names(), std::vector<std::string>{"w"});
  EXPECT_EQ(files.require("w", shape, "the test"), ops::DType::kF32);
  const int64_t size = std::ssize(want);
  for (int64_t first = 0; first <= size; first += size / 23 + 1) {
    for (const int64_t most : {int64_t{0}, int64_t{1}, int64_t{45}, size / 2, size}) {
      std::vector<float> got(std::min(most, size - first), NAN);
      files.read_floats("w", first, got);
      ASSERT_TRUE(std::equal(got.begin(), got.end(), want.begin() + first)) << got.size() << " from " << first;
    }
  }
}

void expect_words_decode_to(const QuantisedTensor& tensor, ops::Code code, const std::vector<float>& want) {
  ASSERT_EQ(tensor.code(), code);
  const int64_t blocks = std::ssize(want) / ops::kBlockElements;
  for (const auto [first, count] : {Block{0, blocks}, {1, 1}, {2, blocks - 2}}) {
    std::vector<int32_t> words(count * block_words(code));
    std::vector<float> got(count * ops::kBlockElements);
    tensor.read_words(first * ops::kBlockElements, std::as_writable_bytes(std::span(words)));
    ops::make_portable_kernels()->dequantise(code, ops::host_matrix(std::span(words), count),
                                             ops::host_matrix(std::span(got), count));
    EXPECT_TRUE(std::equal(got.begin(), got.end(), want.begin() + first * ops::kBlockElements))
        << count << " from " << first;
  }
}

TEST(QuantisedTensor, Fp8DecodesAnyRangeWithAnyScales) {
  struct Case {
    Shape shape;
    Shape scales;
    Block block;
    bool keeps_its_code = false;
  };
  for (const Case& c :
       {Case{{8, 256}, {2, 2}, {4, 128}, true},
        Case{{3, 6, 384}, {3, 2, 2}, {4, 256}, true},  // Ragged both ways, and in a stack.
        Case{{10, 128}, {10, 1}, {1, 128}, true}, Case{{7, 300}, {2, 3}, {4, 128}}, Case{{3, 128}, {2, 1}, {2, 128}},
        Case{{4, 256}, {1, 4}, {4, 64}}, Case{{2, 5, 7}, {2, 3, 3}, {2, 3}},
        // One scale for each matrix, whatever the config says.
        Case{{6, 384}, {}, {}, true}, Case{{3, 2, 128}, {3, 1, 1}, {1, 64}, true}, Case{{5, 7}, {1}, {}}}) {
    for (const char* type : {"F32", "BF16", "F8_E8M0"}) {
      SCOPED_TRACE(fmt::format("{} with {} scales of {}", c.shape, type, c.scales));
      const Release release = Release::fp8(c.shape, c.scales, c.block, type);
      const Block matrix = {c.shape[c.shape.size() - 2], c.shape.back()};
      const bool has_blocks = std::ssize(release.scales) * matrix[0] * matrix[1] > std::ssize(release.codes);
      const std::vector<float> want = fp8_values(release, c.shape, has_blocks ? c.block : matrix);
      const TensorFiles files = release.open();
      expect_decodes_to(files, c.shape, want);
      const QuantisedTensor& tensor = *files.find_quantised("w");
      EXPECT_EQ(tensor.code().has_value(), c.keeps_its_code);
      if (c.keeps_its_code) expect_words_decode_to(tensor, ops::Code::kFp8, want);
    }
  }
}

TEST(QuantisedTensor, Mxfp4DecodesTransposedButItsWordsAreAsStored) {
  constexpr int64_t kExperts = 3;
  constexpr int64_t kInputs = 96;
  for (const int64_t outputs : {5, 8}) {
    const Release release = Release::mxfp4({kExperts, outputs, kInputs / 32, 16}, {kExperts, outputs, kInputs / 32});
    const std::vector<float> stored = mxfp4_values(release);
    std::vector<float> turned(stored.size());
    for (int64_t i = 0; i < std::ssize(stored); ++i)
      turned[(i / (outputs * kInputs) * kInputs + i % kInputs) * outputs + i / kInputs % outputs] = stored[i];
    const TensorFiles files = release.open();
    expect_decodes_to(files, {kExperts, kInputs, outputs}, turned);
    const QuantisedTensor& tensor = *files.find_quantised("w");
    EXPECT_EQ(tensor.code().has_value(), outputs == 8);
    if (outputs == 8) expect_words_decode_to(tensor, ops::Code::kMxfp4, stored);
  }
}

TEST(QuantisedTensor, ScalesThatDoNotBelongToTheCodesAreRefused) {
  const auto refusal_of = [](const Release& release) { return testing::input_error_of([&] { release.open(); }); };
  for (const std::string& message :
       {refusal_of(Release::fp8({8, 256}, {2, 3}, {4, 128})), refusal_of(Release::fp8({8, 256}, {4}, {4, 128})),
        refusal_of(Release::fp8({8, 256}, {2, 2}, {})), refusal_of(Release::fp8({8, 256}, {2, 2}, {-4, 128})),
        refusal_of(Release::fp8({8, 256}, {2, 2}, {4, 0})), refusal_of(Release::fp8({8, 256}, {2, 2}, {4, 128}, "I32")),
        refusal_of(Release::fp8({2, 8, 256}, {2, 2}, {4, 128})), refusal_of(Release::fp8({256}, {1}, {4, 128})),
        refusal_of(Release::fp8({0, 256}, {1}, {4, 128})), refusal_of(Release::mxfp4({2, 4, 3, 16}, {2, 4, 2})),
        refusal_of(Release::mxfp4({2, 4, 3, 8}, {2, 4, 3})), refusal_of(Release::mxfp4({4, 3, 16}, {4, 3})),
        refusal_of(Release::mxfp4({2, 0, 3, 16}, {2, 0, 3})),
        refusal_of(Release::mxfp4({2, 4, 3, 16}, {2, 4, 3}, "F32"))}) {
    EXPECT_THAT(message, ::testing::ContainsRegex("model.safetensors: w_scale.* does not give the scales of w"));
  }
}

TEST(QuantisedTensor, CodesWithoutScalesAreNoWeights) {
  const Release release({"w", "F8_E4M3", {2, 2}}, {"other", "F32", {1}});
  EXPECT_THAT(testing::input_error_of([&] { release.open().require("w", {2, 2}, "the test"); }),
              ::testing::HasSubstr("w is stored as F8_E4M3"));
}

}  // namespace
}  // namespace shardtune::weights
