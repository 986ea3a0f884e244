// One chunk of a recurrence, in the terms of recurrence.cc. Highway compiles this once per instruction set, so the
// guard toggles.
#if defined(SHARDTUNE_RECURRENCE_CHUNK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_RECURRENCE_CHUNK_INL_H
#undef SHARDTUNE_RECURRENCE_CHUNK_INL_H
#else
#define SHARDTUNE_RECURRENCE_CHUNK_INL_H
#endif

#include <array>
#include <cmath>

#include "ops/tuned/block_matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// The work inside a chunk grows with this, and that on the state does not shrink.
constexpr int64_t kChunk = 32;
using PerToken = std::array<float, kChunk>;

// An aligned fp32 matrix in a thread's scratch memory, padded with zeros as block_matmul needs it.
struct Tile {
  static Tile take(float*& scratch, int64_t rows, int64_t cols) {
    return {tuned::take(scratch, rows * cols), rows, cols, cols};
  }

  int64_t size() const { return rows * cols; }
  float* row(int64_t index) const { return data + index * stride; }
  Tile part(int64_t first, int64_t count) const { return {row(first), count, cols, stride}; }
  Tile top(int64_t count) const { return part(0, count); }
  Tile corner(int64_t side) const { return {data, side, side, stride}; }
  LeftWords plain() const { return {data, stride, 1}; }
  LeftWords turned() const { return {data, 1, stride}; }

  float* data;
  int64_t rows;
  int64_t cols;
  int64_t stride;
};

inline void multiply(LeftWords a, const Tile& b, const Tile& out, Write write) {
  block_matmul<float>(a, {b.data, b.stride}, {out.data, out.stride}, out.rows, out.cols, b.rows, write, Diagonal::kNo);
}

// The transpose, in `memory`. By squares whose rows are one cache line.
inline Tile turn(const Tile& in, float* memory) {
  const Tile out{memory, in.cols, in.rows, in.rows};
  for (int64_t top = 0; top < in.rows; top += kColumnGroup) {
    for (int64_t col = 0; col < in.cols; ++col) {
      HWY_UNROLL(16) for (int64_t row = 0; row < kColumnGroup; ++row) out.row(col)[top + row] = in.row(top + row)[col];
    }
  }
  return out;
}

// These three take whole vectors.
HWY_INLINE void scale(const float* in, float factor, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes)
    hn::Store(hn::Mul(hn::Load(kFloats, in + i), splat(factor)), kFloats, out + i);
}

HWY_INLINE void add_scaled(const float* in, float factor, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes)
    hn::Store(hn::MulAdd(hn::Load(kFloats, in + i), splat(factor), hn::Load(kFloats, out + i)), kFloats, out + i);
}

HWY_INLINE float dot(const float* a, const float* b, int64_t count) {
  Vec sum = splat(0);
  for (int64_t i = 0; i < count; i += kLanes) sum = hn::MulAdd(hn::Load(kFloats, a + i), hn::Load(kFloats, b + i), sum);
  return hn::ReduceSum(kFloats, sum);
}

// A decay that leaves less than this counts as 0, so that no subnormal slows the matmuls.
constexpr float kLeastLogDecay = -40;

struct Chunk {
  Chunk(const Recurrence& of, float*& scratch)
      : call(of),
        q(Tile::take(scratch, kChunk, padded_width(call.key_dim))),
        k(Tile::take(scratch, kChunk, q.cols)),
        spare(Tile::take(scratch, kChunk, q.cols)),
        v(Tile::take(scratch, kChunk, padded_width(call.value_dim()))),
        u(Tile::take(scratch, kChunk, v.cols)),
        decay(Tile::take(scratch, kChunk, kChunk)),
        n(Tile::take(scratch, kChunk, kChunk)),
        minus_m(Tile::take(scratch, kChunk, kChunk)) {}

  int64_t key_head() const { return head / (call.value_heads() / call.key_heads()); }
  float of_head(const Matrix& parameter) const { return parameter.row<float>(0)[head]; }
  float query_length() const { return 1 / std::sqrt(static_cast<float>(call.key_dim)); }
  float until_end(int64_t t) const { return decay.row(rows - 1)[t]; }

  // The chunk's tokens of one head of `all`.
  void read(const Matrix& all, int64_t which, int64_t width, const Tile& out) const {
    if (width < out.cols || count < rows) std::fill_n(out.data, rows * out.stride, 0.0F);
    with_activation_type(all.type, [&]<typename T>(T) HWY_ATTR {
      for (int64_t t = 0; t < count; ++t) {
        const T* from = all.row<T>(first_row + t) + which * width;
        each_vector(width, [&](auto at) HWY_ATTR { at.store(at.load(from), out.row(t)); });
      }
    });
  }

  void write(const float* values, int64_t t, int64_t which, int64_t width, const Matrix& all, Write how) const {
    with_activation_type(all.type, [&]<typename T>(T) HWY_ATTR {
      T* to = all.row<T>(first_row + t) + which * width;
      each_vector(width, [&](auto at) HWY_ATTR { put(at, at.load(values), to, how); });
    });
  }

  // All but U, which needs the state.
  void load(const Segment& segment, int64_t value_head, int64_t first_token, bool with_queries) {
    head = value_head;
    first_row = segment.first_query + first_token;
    count = std::min(kChunk, segment.queries - first_token);
    rows = round_up(count, kColumnGroup);
    load_decays();
    read(call.value, head, call.value_dim(), v);
    load_heads(call.key, 1, k, key_scales);
    const Tile k_turned = turn(k.top(rows), spare.data);
    if (call.is_delta_rule()) score(k, k_turned, -1, minus_m);
    if (!with_queries) return;
    load_heads(call.query, query_length(), q, query_scales);
    score(q, k_turned, 1, n);
  }

  // Writes W and U, four rows at a time: a matmul with all the earlier rows, and then each in turn.
  void solve(const Tile& state, const Tile& w) const {
    if (call.is_delta_rule()) multiply(k.plain(), state, w.top(rows), Write::kOverwrite);
    for (int64_t first = 0; first < rows; first += kRowGroup) {
      for (int64_t t = first; t < first + kRowGroup; ++t) {
        call.is_delta_rule() ? scale(w.row(t), -since_start[t], w.cols, w.row(t))
                             : void(std::fill_n(w.row(t), w.cols, 0.0F));
        add_scaled(v.row(t), 1, w.cols, w.row(t));
      }
      if (call.is_delta_rule())
        multiply(minus_m.part(first, kRowGroup).plain(), u.top(first), w.part(first, kRowGroup), Write::kAdd);
      for (int64_t t = first; t < first + kRowGroup; ++t) {
        for (int64_t s = first; call.is_delta_rule() && s < t; ++s)
          add_scaled(u.row(s), minus_m.row(t)[s], w.cols, w.row(t));
        scale(w.row(t), strengths[t], w.cols, u.row(t));
      }
    }
  }

  // r * K, until the next `load`.
  Tile lasting_keys() const {
    for (int64_t t = 0; t < rows; ++t) scale(k.row(t), until_end(t), k.cols, spare.row(t));
    return spare.top(rows);
  }

  // `next` may be `state`.
  void advance(const Tile& state, const Tile& next) const {
    scale(state.data, since_start[count - 1], state.size(), next.data);
    multiply(lasting_keys().turned(), u.top(rows), next, Write::kAdd);
  }

  const Recurrence& call;
  Tile q;
  Tile k;
  Tile spare;
  Tile v;
  Tile u;
  Tile decay;    // D, with zeros above its diagonal.
  Tile n;        // N
  Tile minus_m;  // -M, with rubbish on its diagonal.

  int64_t head = 0;
  int64_t first_row = 0;
  int64_t count = 0;
  int64_t rows = 0;  // With the padding, whose tokens neither decay the state nor add to it.
  PerToken rates{};
  PerToken rate_slopes{};
  PerToken strengths{};
  PerToken since_start{};  // e
  PerToken query_scales{};
  PerToken key_scales{};

 private:
  float element(const Matrix& all, int64_t t) const {
    if (all.type == DType::kF32) return all.row<float>(first_row + t)[head];
    return hwy::F32FromBF16(all.row<hwy::bfloat16_t>(first_row + t)[head]);
  }

  void load_decays() {
    constexpr float kLinearSoftplus = 20;
    const auto logistic = [](float x) { return 1 / (1 + std::exp(-x)); };
    const float decay_rate = std::exp(of_head(call.log_decay));
    HWY_ALIGN float log_kept[kChunk] = {};
    float sum = 0;
    for (int64_t t = 0; t < rows; ++t) {
      strengths[t] = 0;
      if (t < count) {
        const float raw = element(call.rate, t) + of_head(call.rate_bias);
        const float soft = raw > kLinearSoftplus ? raw : std::log1p(std::exp(raw));
        rates[t] = std::clamp(soft, call.lowest_rate, call.highest_rate);
        rate_slopes[t] = rates[t] == soft ? logistic(raw) : 0;
        strengths[t] = call.is_delta_rule() ? logistic(element(call.strength, t)) : rates[t];
        sum -= decay_rate * rates[t];
      }
      log_kept[t] = sum;
      since_start[t] = sum < kLeastLogDecay ? 0 : std::exp(sum);
    }
    for (int64_t t = 0; t < rows; ++t) {
      for (int64_t s = 0; s < rows; s += kLanes) {
        const Vec log_decay = hn::Sub(splat(log_kept[t]), hn::Load(kFloats, log_kept + s));
        const auto counts = hn::AndNot(hn::Lt(log_decay, splat(kLeastLogDecay)),
                                       hn::FirstN(kFloats, std::clamp<int64_t>(t + 1 - s, 0, kLanes)));
        hn::Store(hn::IfThenElseZero(counts, exp(hn::IfThenElseZero(counts, log_decay))), kFloats, decay.row(t) + s);
      }
    }
  }

  void load_heads(const Matrix& all, float length, const Tile& out, PerToken& scales) const {
    read(all, key_head(), call.key_dim, out);
    for (int64_t t = 0; call.is_delta_rule() && t < count; ++t) {
      scales[t] = length / std::sqrt(dot(out.row(t), out.row(t), out.cols) + Recurrence::kLengthEps);
      scale(out.row(t), scales[t], out.cols, out.row(t));
    }
  }

  // out = sign * D * heads K^T
  void score(const Tile& heads, const Tile& k_turned, float sign, const Tile& out) const {
    multiply(heads.plain(), k_turned, out.corner(rows), Write::kOverwrite);
    for (int64_t t = 0; t < rows; ++t) {
      for (int64_t s = 0; s < rows; s += kLanes) {
        const Vec factor = hn::Mul(hn::Load(kFloats, decay.row(t) + s), splat(sign));
        hn::Store(hn::Mul(hn::Load(kFloats, out.row(t) + s), factor), kFloats, out.row(t) + s);
      }
    }
  }
};

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
