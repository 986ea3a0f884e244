// Lays bf16 operands out as strips and panels. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_BF16_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_BF16_PACKING_INL_H
#undef SHARDTUNE_BF16_PACKING_INL_H
#else
#define SHARDTUNE_BF16_PACKING_INL_H
#endif

#include "ops/tuned/bf16_tile-inl.h"
#include "ops/tuned/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE::bf16 {

constexpr int64_t steps_for(int64_t depth) { return round_up(ceil_div(depth, 2), kStepsAtOnce); }

// Panels that lie end to end.
inline Panels panels_in(float* memory, int64_t depth) {
  return {memory, steps_for(depth), steps_for(depth) * kPanelCols};
}

HWY_INLINE void store_in_strip(Vec words, float* to) {
  hn::StoreU(kHasDot ? words : first_values(words), kFloats, to);
  if constexpr (!kHasDot) hn::StoreU(second_values(words), kFloats, to + kBandFloats);
}

// Calls store(words, row, first step) for each vector of `source` [rows, depth], and of rows of zeros up to `rows`.
template <typename Store>
HWY_INLINE void read_along_rows(const Matrix source, int64_t rows, const Store& store) {
  constexpr int64_t kRowsAhead = 4;
  const hn::Repartition<uint16_t, Floats> values;
  const int64_t whole = source.cols / (2 * kLanes) * kLanes;
  const int64_t rest = source.cols - 2 * whole;
  for (int64_t row = 0; row < source.rows; ++row) {
    const uint16_t* const from = source.row<uint16_t>(row);
    for (int64_t step = 0; step < whole; step += kLanes) {
      hwy::Prefetch(source.row<uint16_t>(row + kRowsAhead) + 2 * step);
      store(hn::BitCast(kFloats, hn::LoadU(values, from + 2 * step)), row, step);
    }
    if (rest > 0) store(hn::BitCast(kFloats, hn::LoadN(values, from + 2 * whole, rest)), row, whole);
  }
  for (int64_t row = source.rows; row < rows; ++row) {
    for (int64_t step = 0; 2 * step < source.cols; step += kLanes) store(splat(0), row, step);
  }
}

// Calls store(words, group, step) for each step of `source` [depth, columns], and each group of kPitch columns among
// the first `cols`. A vector is read from where its group starts, and so may run on into further columns.
template <int64_t kPitch, typename Store>
HWY_INLINE void read_across_rows(const Matrix source, int64_t cols, const Store& store) {
  constexpr int64_t kRowsAhead = 16;
  const hn::Rebind<uint16_t, Floats> values;
  const hn::RebindToUnsigned<Floats> words;
  const int64_t groups = ceil_div(cols, kPitch);
  const int64_t whole = source.cols < kLanes ? 0 : std::min(groups, (source.cols - kLanes) / kPitch + 1);
  const auto pair = [&](auto first, auto second) HWY_ATTR {
    return hn::BitCast(kFloats, hn::Or(hn::PromoteTo(words, first), hn::ShiftLeft<16>(hn::PromoteTo(words, second))));
  };
  for (int64_t row = 0; row < 2 * steps_for(source.rows); row += 2) {
    const uint16_t* const first = source.row<uint16_t>(row);
    const uint16_t* const second = source.row<uint16_t>(row + 1);
    const uint16_t* const later = source.row<uint16_t>(row + kRowsAhead);
    int64_t group = 0;
    for (int64_t col = 0; row + 1 < source.rows && group < whole; ++group, col += kPitch) {
      hwy::Prefetch(later + col + group % 2 * source.stride);
      store(pair(hn::LoadU(values, first + col), hn::LoadU(values, second + col)), group, row / 2);
    }
    for (; group < groups; ++group) {
      const auto load = [&](int64_t own) HWY_ATTR {
        if (own >= source.rows) return hn::Zero(values);
        return hn::LoadN(values, source.row<uint16_t>(own) + group * kPitch, source.cols - group * kPitch);
      };
      store(pair(load(row), load(row + 1)), group, row / 2);
    }
  }
}

// One strip RowByRow, from `source` [at most kTileRows, depth].
inline void pack_strip(const Matrix& source, float* strip) {
  read_along_rows(source, kTileRows, [strip](Vec words, int64_t row, int64_t step) HWY_ATTR {
    store_in_strip(words, strip + row * RowByRow::kRowPitch + step);
  });
}

// Strips StepByStep, from the first `rows` of the columns of `source` [depth, at least those].
inline void pack_band(const Matrix& source, int64_t rows, float* band) {
  // Where a vector is narrower than a strip, two make one.
  constexpr int64_t kParts = kLanes < kTileRows ? 2 : 1;
  read_across_rows<kTileRows / kParts>(source, rows, [band](Vec words, int64_t part, int64_t step) HWY_ATTR {
    store_in_strip(words, band + part / kParts * kStripFloats + step * StepByStep::kStepPitch +
                              part % kParts * (kTileRows / kParts));
  });
}

// The part of an operand's memory that holds its [rows, cols].
inline Matrix stored_part(const Operand& operand, Span rows, Span cols) {
  if (operand.transposed) std::swap(rows, cols);
  return operand.matrix.row_range(rows.first, rows.count).col_range(cols.first, cols.count);
}

// Lays b[depth, cols] out as panels. `room` is scratch memory for kLanes rows RowByRow.
inline void pack_pair_panels(const Operand& b, Span depth, Span cols, float* room, Panels panels) {
  const Matrix source = stored_part(b, depth, cols);
  const auto place_of = [=](int64_t vector, int64_t step) {
    return panels.first + vector / kPanelVectors * panels.pitch + step * kPanelCols + vector % kPanelVectors * kLanes;
  };
  if (!b.transposed) {
    return read_across_rows<kLanes>(source, cols.count, [&](Vec words, int64_t vector, int64_t step) HWY_ATTR {
      hn::Store(words, kFloats, place_of(vector, step));
    });
  }
  // A weight's rows often lie a power of two apart, and would evict each other if they were transposed in place.
  for (int64_t col = 0; col < cols.count; col += kLanes) {
    read_along_rows(source.row_range(col, std::min(kLanes, cols.count - col)), kLanes,
                    [room](Vec words, int64_t row, int64_t step)
                        HWY_ATTR { hn::Store(words, kFloats, room + row * RowByRow::kRowPitch + step); });
    float* const top = place_of(col / kLanes, 0);
    for (int64_t step = 0; step < panels.steps; step += kColumnsPerStep<float>) {
      each_column(room + step, RowByRow::kRowPitch,
                  [&](int index, Vec words) HWY_ATTR { hn::Store(words, kFloats, top + (step + index) * kPanelCols); });
    }
  }
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE::bf16
HWY_AFTER_NAMESPACE();

#endif
