#include <bit>
#include <cmath>
#include <limits>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/sampling.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

constexpr float kWidestGap = std::numeric_limits<float>::max();

// race::uniform for a vector of ids.
HWY_INLINE Vec race_uniform(uint64_t key, int64_t first_id) {
  const hn::RebindToUnsigned<Floats> words;
  const auto mixed = [&](auto x, uint32_t with) HWY_ATTR {
    x = hn::Xor(x, hn::Set(words, with));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(words, noise::kFirstFactor));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(words, noise::kSecondFactor));
    return hn::Xor(x, hn::ShiftRight<15>(x));
  };
  const auto spread = hn::Mul(hn::Iota(words, static_cast<uint32_t>(first_id)), hn::Set(words, noise::kColumnStride));
  const auto bits = hn::ShiftRight<1>(mixed(mixed(spread, static_cast<uint32_t>(key)), key >> 32));
  const Vec whole = hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<Floats>(), bits));
  return hn::Min(hn::Mul(hn::Add(whole, splat(0.5F)), splat(0x1p-31F)), splat(race::kLargestUniform));
}

// A row's softmax. A token's gap is how far its logit lies below the largest.
class SampledRow {
 public:
  SampledRow(const RowSampling& how, int64_t ids, float* scratch)
      : how_(how), ids_(ids), gaps_(scratch), weights_(scratch + ids) {}

  void sample(const float* logits, float* out) {
    if (!find_gaps(logits)) {
      std::fill_n(out, kSampledSize, -1.0F);
      return;
    }
    const double sum = sum_of([&](auto at) HWY_ATTR {
      const Vec weight = exp(hn::Neg(cost_of(at.load(gaps_))));
      at.store(weight, weights_);
      return weight;
    });
    const double cost = sum_of([&](auto at) HWY_ATTR { return hn::Mul(at.load(weights_), cost_of(at.load(gaps_))); });
    const int64_t id = how_.is_greedy ? likeliest_ : winner(widest_kept());
    out[kSampledId] = static_cast<float>(id);
    out[kSampledLogProb] = static_cast<float>(-gaps_[id] * how_.inverse_temperature - std::log(sum));
    out[kSampledEntropy] = static_cast<float>(cost / sum + std::log(sum));
  }

 private:
  HWY_INLINE Vec cost_of(Vec gap) const {
    return hn::Min(hn::Mul(gap, splat(how_.inverse_temperature)), splat(kWidestGap));
  }

  // In short runs, since an fp32 sum that holds the likeliest token would drop the unlikely ones.
  template <typename Term>
  HWY_INLINE double sum_of(const Term& term) const {
    constexpr int64_t kRun = 32 * kLanes;
    double sum = 0;
    for (int64_t first = 0; first < ids_; first += kRun) {
      Vec run = splat(0);
      each_vector(std::min(kRun, ids_ - first), [&](auto at) HWY_ATTR {
        at.offset += first;
        run = hn::Add(run, at.pad_with(term(at), splat(0)));
      });
      sum += hn::ReduceSum(kFloats, run);
    }
    return sum;
  }

  // Returns whether the logits are finite.
  bool find_gaps(const float* logits) {
    const auto copy_and_check = [&](auto at) HWY_ATTR {
      at.store(at.load(logits), gaps_);
      return hn::IfThenZeroElse(hn::IsFinite(at.load(logits)), splat(1));
    };
    if (sum_of(copy_and_check) > 0) return false;
    if (const float penalty = how_.repetition_penalty; penalty != 1) {
      for (const int32_t id : how_.seen)
        gaps_[id] = std::clamp(logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty, -kWidestGap, kWidestGap);
    }
    Vec most = splat(-kWidestGap);
    each_vector(ids_, [&](auto at) HWY_ATTR { most = hn::Max(most, at.pad_with(at.load(gaps_), most)); });
    most = hn::MaxOfLanes(kFloats, most);
    likeliest_ = ids_;
    each_vector(ids_, [&](auto at) HWY_ATTR {
      const Vec gap = hn::Min(hn::Sub(most, at.load(gaps_)), splat(kWidestGap));
      at.store(gap, gaps_);
      if (const intptr_t lane = hn::FindFirstTrue(kFloats, hn::Eq(gap, splat(0))); lane >= 0)
        likeliest_ = std::min(likeliest_, at.offset + lane);
    });
    return true;
  }

  // The least gap up to `widest` that `suffices`. Floats from 0 up are in the order of their bits, so bisecting those
  // takes 31 passes and no sort.
  template <typename Test>
  HWY_INLINE static float least_gap(float widest, const Test& suffices) {
    uint32_t low = 0;
    for (auto high = std::bit_cast<uint32_t>(widest); low < high;) {
      const uint32_t middle = low + (high - low) / 2;
      if (suffices(std::bit_cast<float>(middle))) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return std::bit_cast<float>(low);
  }

  double weight_within(float gap) const {
    return sum_of([&](auto at)
                      HWY_ATTR { return hn::IfThenElseZero(hn::Le(at.load(gaps_), splat(gap)), at.load(weights_)); });
  }

  float widest_kept() const {
    float widest = kWidestGap;
    if (how_.top_k > 0 && how_.top_k < ids_) {
      widest = least_gap(widest, [&](float gap) HWY_ATTR {
        const auto one_within = [&](auto at) HWY_ATTR {
          return hn::IfThenElseZero(hn::Le(at.load(gaps_), splat(gap)), splat(1));
        };
        return sum_of(one_within) >= static_cast<double>(how_.top_k);
      });
    }
    if (how_.top_p >= 1) return widest;
    const double wanted = how_.top_p * weight_within(widest);
    return least_gap(widest, [&](float gap) HWY_ATTR { return weight_within(gap) >= wanted; });
  }

  // A time is at least its uniform number, so few ids need a logarithm to show that they lose.
  int64_t winner(float widest) const {
    const auto speed_of = [&](int64_t id) {
      return weights_[id] / -std::log1p(-race::uniform(how_.key, static_cast<uint32_t>(id)));
    };
    int64_t leader = likeliest_;
    float to_beat = speed_of(leader);
    each_vector(ids_, [&](auto at) HWY_ATTR {
      const Vec weight = hn::IfThenElseZero(hn::Le(at.load(gaps_), splat(widest)), at.load(weights_));
      if (hn::AllFalse(kFloats, hn::Ge(weight, hn::Mul(race_uniform(how_.key, at.offset), splat(to_beat))))) return;
      for (int64_t id = at.offset; id < std::min(at.offset + kLanes, ids_); ++id) {
        if (gaps_[id] > widest || speed_of(id) <= to_beat) continue;
        leader = id;
        to_beat = speed_of(id);
      }
    });
    return leader;
  }

  const RowSampling& how_;
  int64_t ids_;
  float* gaps_;
  float* weights_;  // exp(-gap / temperature)
  int64_t likeliest_ = 0;
};

void sample_row(const Matrix& logits, const RowSampling& how, float* scratch, float* out) {
  SampledRow(how, logits.cols, scratch).sample(logits.row<float>(0), out);
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(sample_row);

void TunedKernels::sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) {
  const int64_t floats = 2 * logits.cols;
  auto* const scratch = per_thread_.get<float>(thread_count() * floats);
  parallel_tasks(logits.rows, [&](int64_t row) {
    float* const own = scratch + thread_index() * floats;
    HWY_DYNAMIC_DISPATCH(sample_row)(logits.row_range(row, 1), rows[row], own, out.row<float>(row));
  });
}

}  // namespace shardtune::ops::tuned
#endif
