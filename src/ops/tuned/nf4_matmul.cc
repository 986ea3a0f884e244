// A few rows times a weight in NF4, which is decoded in registers and so read at 4.5 bits a value.
// How an element is summed depends on the depth alone, and so not on the threads or on the other rows.
#include <bit>

#include "ops/tuned/panel_matmul.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/nf4_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

constexpr int64_t kGroup = group_of(Code::kNf4);
constexpr int64_t kLevels = 16;

// Twelve sums, three weights and an activation fill the registers of AVX2.
constexpr int kTileOutputs = 3;
constexpr int kTileTokens = 4;
// A tile's weights stay in the nearest cache, and the activations in the second while a task's tiles pass by.
constexpr int64_t kPartDepth = 1024;
constexpr int64_t kTaskOutputs = int64_t{16} * kTileOutputs;

// One group of a row of the weight.
struct Group {
  const uint8_t* codes;
  float scale;
};

// The two decoders call take(place, values) for each vector of a group, with the values that `dequantise` would write.
// Those come in an order of the decoder's own, which `element_at` tells.

// Scales the levels, rounds them to T, and looks whole values up: one instruction where a vector holds all 16.
template <typename T>
class LaneDecoder {
 public:
  static constexpr int64_t element_at(int64_t place) {
    const int64_t vector = place / kLanes;
    return 2 * (vector / 2 * kLanes + place % kLanes) + vector % 2;
  }

  template <typename Take>
  HWY_INLINE void decode(const Group& group, const Take& take) const {
    Vec table[kLevels / kLanes];
    HWY_UNROLL(4) for (int64_t i = 0; i < kLevels / kLanes; ++i) {
      table[i] = hn::Mul(hn::LoadU(kFloats, levels_ + i * kLanes), splat(group.scale));
      if constexpr (!std::is_same_v<T, float>)
        table[i] = hn::PromoteTo(kFloats, hn::DemoteTo(hn::Rebind<T, Floats>(), table[i]));
    }
    HWY_UNROLL(8) for (int64_t place = 0; place < kGroup; place += 2 * kLanes) {
      const auto pairs = hn::PromoteTo(kCodes, hn::LoadU(hn::Rebind<uint8_t, Floats>(), group.codes + place / 2));
      take(place, look_up(table, hn::And(pairs, hn::Set(kCodes, kLevels - 1))));
      take(place + kLanes, look_up(table, hn::ShiftRight<4>(pairs)));
    }
  }

 private:
  static constexpr hn::RebindToSigned<Floats> kCodes{};

  template <size_t kVectors, typename Codes>
  static HWY_INLINE Vec look_up(const Vec (&table)[kVectors], Codes codes) {
    if constexpr (kVectors == 1) {
      return hn::TableLookupLanes(table[0], hn::IndicesFromVec(kFloats, codes));
    } else if constexpr (kVectors == 2) {
      return hn::TwoTablesLookupLanes(table[0], table[1], hn::IndicesFromVec(kFloats, codes));
    } else {
      return hn::GatherIndex(kFloats, reinterpret_cast<const float*>(table), codes);
    }
  }

  const float* levels_ = levels_of(Code::kNf4).data();
};

// With AVX2 it is faster to look fp32 levels up a byte at a time, since a byte shuffle has 16 entries.
class ByteDecoder {
 public:
  ByteDecoder() {
    for (size_t byte = 0; byte < sizeof(float); ++byte) {
      HWY_ALIGN uint8_t table[kLevels];
      for (int i = 0; const float level : levels_of(Code::kNf4))
        table[i++] = static_cast<uint8_t>(std::bit_cast<uint32_t>(level) >> 8 * byte);
      tables_[byte] = hn::LoadDup128(kBytes, table);
    }
  }

  static constexpr int64_t element_at(int64_t place) {
    const int64_t lane = place % kLanes;
    const int64_t vector = place / kLanes;
    return 2 * (vector / 8 * 4 * kLanes + lane / 4 * 16 + vector % 4 * 4 + lane % 4) + vector / 4 % 2;
  }

  template <typename Take>
  HWY_INLINE void decode(const Group& group, const Take& take) const {
    HWY_UNROLL(2) for (int64_t place = 0; place < kGroup; place += 8 * kLanes) {
      const ByteVec pairs = hn::LoadU(kBytes, group.codes + place / 2);
      look_up(hn::And(pairs, hn::Set(kBytes, kLevels - 1)), group.scale, place, take);
      look_up(hn::ShiftRight<4>(pairs), group.scale, place + 4 * kLanes, take);
    }
  }

 private:
  using Bytes = hn::Repartition<uint8_t, Floats>;
  using ByteVec = hn::Vec<Bytes>;
  static constexpr Bytes kBytes{};
  static constexpr hn::Repartition<uint16_t, Floats> kHalves{};

  template <typename Take>
  HWY_INLINE void look_up(ByteVec codes, float scale, int64_t place, const Take& take) const {
    const auto join = [&](ByteVec lows, ByteVec highs, int64_t at) HWY_ATTR {
      const auto low = hn::BitCast(kHalves, lows);
      const auto high = hn::BitCast(kHalves, highs);
      take(at, hn::Mul(hn::BitCast(kFloats, hn::InterleaveLower(kHalves, low, high)), splat(scale)));
      take(at + kLanes, hn::Mul(hn::BitCast(kFloats, hn::InterleaveUpper(kHalves, low, high)), splat(scale)));
    };
    ByteVec bytes[sizeof(float)];
    HWY_UNROLL(4) for (size_t i = 0; i < sizeof(float); ++i) bytes[i] = hn::TableLookupBytes(tables_[i], codes);
    join(hn::InterleaveLower(kBytes, bytes[0], bytes[1]), hn::InterleaveLower(kBytes, bytes[2], bytes[3]), place);
    join(hn::InterleaveUpper(kBytes, bytes[0], bytes[1]), hn::InterleaveUpper(kBytes, bytes[2], bytes[3]),
         place + 2 * kLanes);
  }

  ByteVec tables_[sizeof(float)];  // Of the levels' lowest bytes, and so on.
};

template <typename T>
using DecoderFor = std::conditional_t<std::is_same_v<T, float> && kLanes == 8, ByteDecoder, LaneDecoder<T>>;

// One row of the weight. It need not start with a block.
class CodeRow {
 public:
  CodeRow(const Matrix& words, int64_t inputs, int64_t row)
      : words_(words.row<float>(0)), first_group_(row * inputs / kGroup), ahead_((kTileOutputs + 1) * inputs) {}

  HWY_INLINE Group group_at(int64_t k) const {
    constexpr uint64_t kGroupsInBlock = kBlockElements / kGroup;
    const uint64_t group = first_group_ + static_cast<uint64_t>(k) / kGroup;
    const float* const block = words_ + group / kGroupsInBlock * block_words(Code::kNf4);
    const uint8_t* const codes = reinterpret_cast<const uint8_t*>(block) + group % kGroupsInBlock * (kGroup / 2);
    // A tile's rows are too short, and too close together, for the hardware to follow.
    hwy::Prefetch(codes + ahead_);
    return {codes, block[code_words(Code::kNf4) + group % kGroupsInBlock]};
  }

 private:
  const float* words_;
  uint64_t first_group_;
  int64_t ahead_;  // In bytes: some two tiles.
};

// Up to kTileOutputs columns of the result, over a part of the depth.
struct CodeTile {
  // Those past the end repeat the last.
  CodeRow weights_of(int64_t output) const {
    return {words, in.cols, outputs.first + std::min(output, outputs.count - 1)};
  }

  HWY_INLINE void store(int64_t token, const Vec (&sums)[kTileOutputs]) const {
    float* const to = out.row<float>(token) + outputs.first;
    HWY_UNROLL(3) for (int i = 0; i < kTileOutputs; ++i) {
      if (i < outputs.count) to[i] = hn::ReduceSum(kFloats, sums[i]) + (write == Write::kAdd ? to[i] : 0);
    }
  }

  const Matrix& in;  // In fp32, with each group in the decoder's order.
  const Matrix& words;
  const Matrix& out;
  Span outputs;
  Span depth;
  Write write;
};

template <typename Decoder>
HWY_NOINLINE HWY_FLATTEN void multiply_one_token(const Decoder& shared, const CodeTile& tile) {
  const Decoder decoder = shared;  // So that it stays in registers.
  const float* const in = tile.in.row<float>(0);
  const CodeRow rows[kTileOutputs] = {tile.weights_of(0), tile.weights_of(1), tile.weights_of(2)};
  Vec sums[kTileOutputs] = {splat(0), splat(0), splat(0)};
  for (int64_t k = tile.depth.first; k < tile.depth.end(); k += kGroup) {
    HWY_UNROLL(3) for (int i = 0; i < kTileOutputs; ++i) {
      decoder.decode(rows[i].group_at(k), [&](int64_t place, Vec weights) HWY_ATTR {
        sums[i] = hn::MulAdd(weights, hn::Load(kFloats, in + k + place), sums[i]);
      });
    }
  }
  tile.store(0, sums);
}

// `weights` is [kTileOutputs, kPartDepth].
template <int kTokens = kTileTokens>
HWY_NOINLINE void multiply_decoded(const float* weights, const CodeTile& tile, int64_t first_token) {
  if constexpr (kTokens > 1) {
    if (tile.in.rows - first_token < kTokens) return multiply_decoded<kTokens - 1>(weights, tile, first_token);
  }
  const float* const in = tile.in.row<float>(first_token) + tile.depth.first;
  const int64_t stride = tile.in.stride;
  const int64_t depth = tile.depth.count;
  Vec sums[kTokens][kTileOutputs];
  HWY_UNROLL(4) for (auto& of_token : sums) of_token[0] = of_token[1] = of_token[2] = splat(0);
  HWY_UNROLL(2) for (int64_t k = 0; k < depth; k += kLanes) {
    Vec of_output[kTileOutputs];
    HWY_UNROLL(3) for (int i = 0; i < kTileOutputs; ++i) of_output[i] = hn::Load(kFloats, weights + i * kPartDepth + k);
    HWY_UNROLL(4) for (int token = 0; token < kTokens; ++token) {
      const Vec values = hn::Load(kFloats, in + token * stride + k);
      HWY_UNROLL(3) for (int i = 0; i < kTileOutputs; ++i) {
        sums[token][i] = hn::MulAdd(of_output[i], values, sums[token][i]);
      }
    }
  }
  HWY_UNROLL(4) for (int token = 0; token < kTokens; ++token) tile.store(first_token + token, sums[token]);
}

template <typename Decoder>
HWY_NOINLINE HWY_FLATTEN void multiply_tokens(const Decoder& shared, const CodeTile& tile) {
  const Decoder decoder = shared;  // So that it stays in registers.
  const Span depth = tile.depth;
  alignas(kLineBytes) float weights[kTileOutputs * kPartDepth];
  for (int i = 0; i < kTileOutputs; ++i) {
    const CodeRow row = tile.weights_of(i);
    for (int64_t k = depth.first; k < depth.end(); k += kGroup) {
      decoder.decode(row.group_at(k), [&](int64_t place, Vec values) HWY_ATTR {
        hn::Store(values, kFloats, weights + i * kPartDepth + (k - depth.first) + place);
      });
    }
  }
  for (int64_t token = 0; token < tile.in.rows; token += kTileTokens) multiply_decoded(weights, tile, token);
}

template <typename T>
Matrix in_decoded_order(const Matrix& in, Scratch& scratch) {
  const Matrix ordered = host_matrix(std::span(scratch.get<float>(in.size()), in.size()), in.rows);
  for (int64_t token = 0; token < in.rows; ++token) {
    const T* from = in.row<T>(token);
    float* to = ordered.row<float>(token);
    for (int64_t k = 0; k < in.cols; k += kGroup, from += kGroup) {
      HWY_UNROLL(64) for (int64_t place = 0; place < kGroup; ++place) {
        *to++ = hwy::ConvertScalarTo<float>(from[DecoderFor<T>::element_at(place)]);
      }
    }
  }
  return ordered;
}

// `out` is fp32.
void multiply_by_nf4(const Matrix& in, const Matrix& words, const Matrix& out, Write write, Scratch& scratch) {
  const int64_t parts = ceil_div(in.cols, kPartDepth);
  with_activation_type(in.type, [&]<typename T>(T) HWY_ATTR {
    const Matrix ordered = in_decoded_order<T>(in, scratch);
    parallel_ranges(out.cols, kTaskOutputs, [&](int64_t begin, int64_t end) HWY_ATTR {
      const DecoderFor<T> decoder;
      for (int64_t part = 0; part < parts; ++part) {
        const Span depth = part_of(in.cols, kGroup, parts, part);
        for (int64_t first = begin; first < end; first += kTileOutputs) {
          const Span outputs{first, std::min<int64_t>(kTileOutputs, end - first)};
          const CodeTile tile{ordered, words, out, outputs, depth, part == 0 ? write : Write::kAdd};
          in.rows == 1 ? multiply_one_token(decoder, tile) : multiply_tokens(decoder, tile);
        }
      }
    });
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply_by_nf4);

void TunedKernels::multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight) {
  const Matrix& out = call.out;
  if (out.size() == 0) return;
  if (out.rows > kMostRowsOnCodes || !can_read_nf4(call, weight)) return Kernels::multiply_by_codes(call, weight);
  if (out.type == DType::kF32) {
    HWY_DYNAMIC_DISPATCH(multiply_by_nf4)(call.in, weight.words, out, call.write, conversions_[0]);
  } else {
    const Matrix wide = host_matrix(std::span(partial_sums_.get<float>(out.size()), out.size()), out.rows);
    HWY_DYNAMIC_DISPATCH(multiply_by_nf4)(call.in, weight.words, wide, Write::kOverwrite, conversions_[0]);
    copy(wide, out, call.write);
  }
  for (const ThinMatmul& thin : call.additions) matmul(thin.a, thin.b, thin.part_of(out), Write::kAdd, thin.scale);
}

}  // namespace shardtune::ops::tuned
#endif
