// Each tuned kernel against its portable form, on every instruction set that this CPU has.
#include <gmock/gmock.h>

#include <cstring>
#include <limits>

#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST(TunedKernels, ConvertExactlyAsThePortableOnesDo) {
  for (const DType from : kWeightTypes) {
    for (const DType to : kWeightTypes) {
      expect_same(DType::kF32, [&](Bench& b) {
        b.kernels.copy(b.random(5, 37, from), b.random(5, 37, to));
        b.kernels.copy(b.random(1, 40'001, from), b.random(1, 40'001, to));
        b.kernels.copy(b.random(3, 19, from), b.random(3, 19), Write::kAdd);
        b.kernels.zero(b.random(3, 19, to));
      });
    }
  }
}

TEST(TunedKernels, ScaleGatherAndScatterRows) {
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      const Matrix ids = b.from<int32_t>({12, 3, 10, 12, 15, 14, 12}, 7, DType::kI32);
      const Matrix in = b.random(7, 21, type);
      const Matrix scales = b.random(7, 1);
      const Matrix table = b.random(5, 21, type);
      b.kernels.scale_rows(in, scales, b.random(7, 21, type));
      b.kernels.scale_rows(in, scales, b.random(7, 21), Write::kAdd);
      b.kernels.gather_rows(table, 10, ids, b.random(7, 21));
      b.kernels.scatter_add_rows(in, ids, 10, b.random(5, 21));
    });
  }
}

TEST(TunedKernels, SumVectorsOfMixedTypesInPlace) {
  expect_same(DType::kF32, [](Bench& b) {
    const std::array vectors = {b.random(1, 5001, DType::kBF16), b.random(1, 5001), b.random(1, 5001, DType::kBF16)};
    b.kernels.sum(vectors, 0.25F, b.random(1, 5001), Write::kAdd);
    b.kernels.sum(vectors, 1, vectors[1], Write::kOverwrite);
  });
}

TEST(TunedKernels, Fp8HasTheBitsOfTorchAndIsWithinASixteenth) {
  const auto round_trip = [](Kernels& kernels) {
    Bench b(kernels);
    constexpr int64_t kBlocks = 40;
    std::vector<float> values(kBlocks * kBlockElements);
    // Each block has its own scale, and within it the values span every exponent of fp8. The first is all zeros.
    for (size_t i = kBlockElements; i < values.size(); ++i) {
      values[i] = std::ldexp(RandomStream(1).normal(i),
                             static_cast<int>(i / kBlockElements) * 3 - 60 - static_cast<int>(i % 20));
    }
    const Matrix blocks = b.from(values, kBlocks, DType::kBF16);
    const Matrix packed = b.from(std::vector<int32_t>(kBlocks * kFp8BlockWords), kBlocks, DType::kI32);
    const std::vector<float> before = b.read(blocks);
    kernels.encode_fp8(blocks, packed);
    kernels.decode_fp8(packed, blocks);
    const std::vector<float> after = b.read(blocks);
    for (size_t i = 0; i < before.size(); ++i) {
      const float scale = packed.row<float>(i / kBlockElements)[kFp8BlockWords - 1];
      EXPECT_LE(std::abs(after[i] - before[i]), std::max(std::abs(before[i]) / 16, scale / 1024)) << i;
    }
    return std::pair(after, std::vector(packed.bytes().begin(), packed.bytes().end()));
  };
  const auto want = round_trip(*make_portable_kernels());
  for_each_target([&](Kernels& tuned) { EXPECT_TRUE(round_trip(tuned) == want); });
}

TEST(TunedKernels, RmsNorm) {
  for (const DType type : kActivationTypes) {
    for (const int64_t width : {7, 64, 101}) {
      expect_same(type, [&](Bench& b) {
        const Matrix in = b.random(70, width);
        const Matrix weight = b.random(1, width, type);
        const Matrix grad_out = b.random(70, width);
        const Matrix grad_in = b.random(70, width);
        b.kernels.rms_norm(in, weight, 1e-2F, b.random(70, width, type));
        b.kernels.rms_norm_backward(in, weight, 1e-2F, grad_out, grad_in, b.random(1, width));
        b.kernels.rms_norm_backward(in, weight, 1e-2F, grad_out, b.random(70, width), {});
      });
    }
  }
}

TEST(TunedKernels, Rope) {
  for (const DType type : kActivationTypes) {
    for (const int64_t head_dim : {6, 64, 80}) {
      expect_same(type, [&](Bench& b) {
        const Matrix angles = b.random(9, head_dim);
        for (const bool inverse : {false, true}) b.kernels.rope(b.random(9, 3 * head_dim, type), angles, inverse);
        b.kernels.rope(b.random(9, 3 * (head_dim + 10), type), angles, /*inverse=*/false, head_dim + 10);
      });
    }
  }
}

TEST(TunedKernels, EveryGateWithAndWithoutAValue) {
  for (const DType type : kActivationTypes) {
    for (const Gate kind : {Gate::kSilu, Gate::kTanhGelu, Gate::kSigmoid, Gate::kIdentity, Gate::kSquaredRelu}) {
      SCOPED_TRACE(static_cast<int>(kind));
      expect_same(type, [&](Bench& b) {
        for (const float deviation : {1.0F, 100.0F}) {
          for (const int64_t cols : {37, 74}) {
            const Gating in = Gating::of_halves(b.random(11, cols, type, deviation), 37);
            b.kernels.gate(in, b.random(11, 37, type), kind);
            b.kernels.gate_backward(in, b.random(11, 37, type), Gating::of_halves(b.random(11, cols, type), 37), kind);
          }
        }
        // In place, with enough rows for several threads.
        const Gating in = {b.random(300, 129, type), b.random(300, 129, type)};
        const Matrix grad = b.random(300, 129, type);
        b.kernels.gate_backward(in, grad, {b.random(300, 129, type), grad}, kind);
        b.kernels.gate(in, in.value, kind);
      });
    }
  }
}

TEST(TunedKernels, CopyPartsOfHeads) {
  for (const DType from : kActivationTypes) {
    for (const DType to : kActivationTypes) {
      expect_same(DType::kF32, [&](Bench& b) {
        const Matrix in = b.random(9, 150, from);
        b.kernels.copy_heads({in, 13, 50}, {b.random(9, 120, to), 2, 40}, 3, 37);
        b.kernels.copy_heads({in, 5, 0}, {b.random(9, 120, to), 0, 40}, 3, 19);
      });
    }
  }
}

TEST(TunedKernels, HeadsMayBeInterleavedOrSummed) {
  for_each_form([](Kernels& kernels) {
    Bench b(kernels);
    const Matrix in = b.from<float>({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}, 1, DType::kF32);
    const auto copied = [&](const HeadParts& from, HeadParts to) {
      to.matrix = b.from(std::vector<float>(6, -1), 1, DType::kF32);
      kernels.copy_heads(from, to, 2, 2);
      return b.read(to.matrix);
    };
    EXPECT_EQ(copied({in, 1, 6, 2}, {{}, 1, 3}), (std::vector<float>{-1, 1, 3, -1, 7, 9}));
    EXPECT_EQ(copied({in, 1, 6}, {{}, 0, 3, 2}), (std::vector<float>{1, -1, 2, 7, -1, 8}));
    EXPECT_EQ(copied({in, 1, 6}, {{}, 3, 0}), (std::vector<float>{-1, -1, -1, 8, 10, -1}));
  });
}

TEST(TunedKernels, RowDots) {
  expect_same(DType::kF32, [](Bench& b) {
    for (const DType first : kActivationTypes) {
      for (const DType second : kActivationTypes) {
        for (const int64_t cols : {1, 64, 101})
          b.kernels.row_dots(b.random(70, cols, first), b.random(70, cols, second), b.random(70, 1));
      }
    }
  });
}

Attention random_attention(Bench& b, DType type, int64_t queries, int64_t keys, int64_t head_dim,
                           std::span<const Segment> segments) {
  return {.query = b.random(queries, 4 * head_dim, type),
          .key = b.random(keys, 2 * head_dim, type),
          .value = b.random(keys, 2 * head_dim, type),
          .out = b.random(queries, 4 * head_dim, type),
          .log_sum_exp = b.random(queries, 4),
          .segments = segments,
          .head_dim = head_dim,
          .scale = 1 / std::sqrt(static_cast<float>(head_dim))};
}

TEST(TunedKernels, AttentionForwardAndBackward) {
  std::vector<Segment> segments;
  int64_t tokens = 0;
  for (const int64_t length : {1, 2, 17, 63, 64, 65, 197}) {
    segments.push_back({tokens, length, tokens, length});
    tokens += length;
  }
  for (const DType type : kActivationTypes) {
    for (const int64_t head_dim : {6, 24, 48, 64, 80}) {
      expect_same(type, [&](Bench& b) {
        const Attention call = random_attention(b, type, tokens, tokens, head_dim, segments);
        b.kernels.attention(call);
        b.kernels.attention_backward(call,
                                     {b.random(tokens, 4 * head_dim, type), b.random(tokens, 4 * head_dim, type),
                                      b.random(tokens, 2 * head_dim, type), b.random(tokens, 2 * head_dim, type)});
      });
    }
  }
}

TEST(TunedKernels, AttentionWithAWindowAndACap) {
  const std::vector<Segment> segments = {{0, 5, 0, 5}, {5, 295, 5, 295}};
  for (const DType type : kActivationTypes) {
    for (const auto& [window, cap] : {std::pair{2, 0.0F}, {64, 0.0F}, {77, 1.5F}, {0, 50.0F}}) {
      expect_same(type, [&](Bench& b) {
        Attention call = random_attention(b, type, 300, 300, 24, segments);
        call.window = window;
        call.score_cap = cap;
        b.kernels.attention(call);
        b.kernels.attention_backward(
            call, {b.random(300, 96, type), b.random(300, 96, type), b.random(300, 48, type), b.random(300, 48, type)});
      });
    }
  }
}

TEST(TunedKernels, AttentionOverCachedKeys) {
  const std::vector<Segment> segments = {{0, 1, 3, 130}, {1, 70, 140, 101}, {71, 9, 0, 73}};
  for (const DType type : kActivationTypes) {
    for (const int64_t window : {0, 1, 40}) {
      expect_same(type, [&](Bench& b) {
        Attention call = random_attention(b, type, 80, 250, 32, segments);
        call.window = window;
        b.kernels.attention(call);
      });
    }
  }
}

Matrix fresh_softmax_state(Bench& b, int64_t rows) {
  const Matrix state = b.from(std::vector<float>(rows * kSoftmaxStateSize), rows, DType::kF32);
  for (int64_t row = 0; row < rows; ++row) b.set(state, row, kMaxLogit, -kInfinity);
  return state;
}

TEST(TunedKernels, SoftmaxTiles) {
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      const Matrix targets = b.from<int32_t>({0, 36, 37, 50, 110, 74}, 6, DType::kI32);
      const Matrix state = fresh_softmax_state(b, 6);
      const Matrix running = b.random(6, 21);
      for (int64_t first = 0; first < 111; first += 37) {
        const Matrix logits = b.random(6, 37, DType::kF32, 10);
        b.kernels.softmax_tile(logits, first, targets, state, b.random(6, 37, type), running);
        b.kernels.softmax_tile(logits, first, targets, fresh_softmax_state(b, 6), {}, {});
      }
    });
  }
}

TEST(TunedKernels, FinishASoftmaxUnderACap) {
  expect_same(DType::kF32, [](Bench& b) {
    const Matrix logits = b.random(6, 37, DType::kF32, 10);
    const Matrix state = fresh_softmax_state(b, 6);
    b.kernels.soft_cap(b.random(6, 37, DType::kF32, 0.01F), 30);
    b.kernels.soft_cap(logits, 5);
    b.kernels.soft_cap_backward(logits, 5, b.random(6, 37));
    b.kernels.softmax_tile(logits, 0, b.from<int32_t>({0, 36, 3, 5, 11, 7}, 6, DType::kI32), state, {}, {});
    b.kernels.softmax_log_probs(state, b.random(6, 1));
    b.kernels.softmax_scales({state, b.random(6, 1), {}, b.random(6, 1), b.random(6, 1), 5});
    b.kernels.softmax_scales({state, b.random(6, 1), b.random(6, 1), b.random(6, 1), {}});
  });
}

TEST(TunedKernels, DropoutAndNoiseDrawTheSameNumbers) {
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      const Draw draw{b.from<int32_t>({0, -1, 77, 1 << 30, -123456}, 5, DType::kI32), 9};
      const Matrix in = b.random(5, 101, type);
      b.kernels.dropout(in, draw, 0.3F, b.random(5, 101), Write::kAdd);
      b.kernels.dropout(in, draw, 0.3F, in, Write::kOverwrite);
      const Matrix scales = b.random(5, 1);
      b.kernels.add_noise(draw, scales, b.random(5, 101));
    });
  }
}

TEST(TunedKernels, DorasMagnitudes) {
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      const Matrix in = b.random(70, 101, type);
      const Matrix wide = b.random(70, 101);
      const Matrix scales = b.random(1, 101);
      b.kernels.row_norms(wide, b.random(70, 1));
      b.kernels.scale_columns(in, scales, b.random(70, 101, type));
      b.kernels.scale_columns(in, scales, b.random(70, 101), Write::kAdd);
      const Matrix lengths = b.from(std::vector<float>(101, 3), 1, DType::kF32);
      for (const Write write : {Write::kOverwrite, Write::kAdd}) {
        b.kernels.column_dots(in, wide, b.random(1, 101), write);
        b.kernels.divide(in.top(1), lengths, b.random(1, 101), write);
      }
    });
  }
}

TEST(TunedKernels, CodesHaveTheSameBits) {
  for (const Code code : {Code::kNf4, Code::kSigned8, Code::kUnsigned8}) {
    const auto round_trip = [&](Kernels& kernels) {
      Bench b(kernels);
      constexpr int64_t kBlocks = 40;
      std::vector<float> values(kBlocks * kBlockElements);
      // The first block is all zeros.
      for (size_t i = kBlockElements; i < values.size(); ++i) {
        const float value = std::ldexp(RandomStream(1).normal(i), -static_cast<int>(i % 20));
        values[i] = code == Code::kUnsigned8 ? std::abs(value) : value;
      }
      const Matrix blocks = b.from(values, kBlocks, DType::kF32);
      const Matrix narrow = b.from(values, kBlocks, DType::kBF16);
      const Matrix packed = b.from(std::vector<int32_t>(kBlocks * block_words(code)), kBlocks, DType::kI32);
      kernels.quantise(code, blocks, packed);
      for (const Matrix& out : {blocks, narrow}) kernels.dequantise(code, packed, out);
      return std::tuple(b.read(blocks), b.read(narrow), std::vector(packed.bytes().begin(), packed.bytes().end()));
    };
    const auto want = round_trip(*make_portable_kernels());
    for_each_target([&](Kernels& tuned) { EXPECT_TRUE(round_trip(tuned) == want) << static_cast<int>(code); });
  }
}

TEST(TunedKernels, PublishedCodesDecodeToTheirLevelTimesTheirGroupsScale) {
  constexpr int64_t kBlocks = 5;
  for (const Code code : {Code::kFp8, Code::kMxfp4}) {
    // Every byte is a code somewhere, and no two groups have the same scale.
    std::vector<int32_t> words(kBlocks * block_words(code));
    std::vector<float> want;
    for (int64_t block = 0; block < kBlocks; ++block) {
      auto* const bytes = reinterpret_cast<uint8_t*>(&words[block * block_words(code)]);
      uint8_t* const scales = bytes + 4 * code_words(code);
      for (uint8_t* byte = bytes; byte < scales; ++byte) *byte = static_cast<uint8_t>(128 * block + 3 * (byte - bytes));
      for (int64_t i = 0; i < kBlockElements; ++i) {
        const int64_t group = i / group_of(code);
        const auto exponent = static_cast<int>(8 * block + group - 20);
        const float scale = std::ldexp(code == Code::kFp8 ? 1.3F : 1.0F, exponent);
        if (code == Code::kFp8) std::memcpy(scales + 4 * group, &scale, sizeof(scale));
        if (code == Code::kMxfp4) scales[group] = static_cast<uint8_t>(127 + exponent);
        want.push_back(scale * levels_of(code)[code == Code::kFp8 ? bytes[i] : bytes[i / 2] >> (i % 2 * 4) & 15]);
      }
    }
    for_each_form([&](Kernels& kernels) {
      Bench b(kernels);
      const Matrix packed = b.from(words, kBlocks, DType::kI32);
      for (const DType type : kActivationTypes) {
        const Matrix blocks = b.from(std::vector<float>(want.size()), kBlocks, type);
        kernels.dequantise(code, packed, blocks);
        EXPECT_THAT(b.read(blocks),
                    ::testing::Pointwise(::testing::NanSensitiveFloatNear(0), b.read(b.from(want, kBlocks, type))));
      }
    });
  }
}

TEST(TunedKernels, SgdAndAdamsDecay) {
  expect_same(DType::kF32, [](Bench& b) {
    const auto vector = [&] { return b.random(1, 3 * kBlockElements); };
    b.kernels.sgd({vector(), vector()}, {.grad_scale = 0.5F, .l2 = 0.1F, .rate = 0.3F});
    for (const bool nesterov : {false, true})
      b.kernels.sgd({vector(), vector(), vector()}, {1, 0, 0.9F, nesterov, 0.3F});
    const AdamWTile tile{vector(), vector(), vector(), vector()};
    b.kernels.zero(tile.mean_square);
    b.kernels.adamw(tile, {0.7F, 1, 0.1F, 0.999F, 0.001F, 0.01F, 31.6F, 0.1F, /*l2=*/0.2F});
  });
}

TEST(TunedKernels, PassNanOn) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    const Matrix logits = b.random(1, 40);
    b.set(logits, 0, 20, std::nanf(""));
    const Matrix state = fresh_softmax_state(b, 1);
    kernels.softmax_tile(logits, 0, b.from<int32_t>({3}, 1, DType::kI32), state, {}, {});
    EXPECT_TRUE(std::isnan(b.read(state)[kOthersSum]));

    for (const float bad : {std::nanf(""), kInfinity}) {
      const Matrix values = b.random(1, 512);
      b.set(values, 0, 300, bad);
      ExactSum sum;
      kernels.sum_squares(values, sum);
      EXPECT_TRUE(std::isnan(sum.value()));
    }
  });
}

// Three steps on one vector, in tiles. Returns the weights, their rounded copy, and the gradient's squared norm.
std::vector<double> update(Bench& b, int64_t tile) {
  constexpr int64_t kSize = 150 * kBlockElements;
  const Matrix weight = b.random(1, kSize);
  const Matrix state = b.from(std::vector<float>(2 * kSize), 2, DType::kF32);
  const Matrix rounded = b.random(1, kSize, DType::kBF16);
  ExactSum squares;
  for (int step = 0; step < 3; ++step) {
    const Matrix grad = b.random(1, kSize, DType::kF32, 1e-3F);
    for (int64_t first = 0; first < kSize; first += tile) {
      const auto part = [&](const Matrix& all) { return all.col_range(first, std::min(tile, kSize - first)); };
      b.kernels.sum_squares(part(grad), squares);
      b.kernels.adamw({part(weight), part(grad), part(state.top(1)), part(state.row_range(1, 1)), part(rounded)},
                      {0.7F, 0.999F, 0.1F, 0.999F, 0.001F, 0.01F, 31.6F, 1e-8F});
    }
  }
  std::vector<double> results = {squares.value()};
  for (const Matrix& matrix : {weight, rounded}) std::ranges::copy(b.read(matrix), std::back_inserter(results));
  return results;
}

TEST(TunedKernels, NormAndAdamWMatchThePortableOnes) {
  const std::unique_ptr<Kernels> portable = make_portable_kernels();
  const std::unique_ptr<Kernels> tuned = make_tuned_kernels();
  Bench reference(*portable);
  Bench bench(*tuned);
  const std::vector<double> want = update(reference, 1 << 20);
  const std::vector<double> got = update(bench, 1 << 20);
  EXPECT_NEAR(got[0], want[0], 1e-14 * want[0]);
  const size_t weights = want.size() / 2;
  for (size_t i = 1; i < want.size(); ++i) {
    ASSERT_NEAR(got[i], want[i], (i <= weights ? 0x1p-22 : 0x1p-7) * (std::abs(want[i]) + 0.01)) << i;
  }
}

TEST(TunedKernels, NormAndAdamWGiveTheSameBitsForAnyTargetThreadsAndTiles) {
  std::vector<double> first;
  for_each_target([&](Kernels& kernels) {
    for (const auto [threads, tile] : {std::array<int64_t, 2>{1, 1 << 20}, {3, 1 << 20}, {2, 7 * kBlockElements}}) {
      set_threads(threads);
      Bench bench(kernels);
      const std::vector<double> results = update(bench, tile);
      if (first.empty()) first = results;
      EXPECT_TRUE(results == first) << threads << " threads, tiles of " << tile;
    }
  });
}

}  // namespace
}  // namespace shardtune::ops
