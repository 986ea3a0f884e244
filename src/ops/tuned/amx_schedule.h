#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "ops/tuned/amx.h"

// The order of AMX's instructions. `Unit` runs them: the CPU's, or a test's model of it.
namespace shardtune::ops::tuned::amx {

constexpr int64_t kSide = 16;

// Four tiles of sums lie side by side in the result. They share a tile of the left operand, and three more take turns
// for the right one, since a tile cannot be loaded while an earlier instruction still reads it.
constexpr int kSumTiles = 4;
constexpr int kLeftTile = kSumTiles;
constexpr int right_tile_for(int sums) { return kLeftTile + 1 + sums % 3; }

// As `ldtilecfg` reads it.
struct alignas(64) Shapes {
  Shapes(int64_t tile_rows, int64_t tile_steps) {
    for (int tile = 0; tile < 8; ++tile) {
      rows[tile] = static_cast<uint8_t>(tile > kLeftTile ? tile_steps : tile_rows);
      row_bytes[tile] = static_cast<uint16_t>(4 * (tile == kLeftTile ? tile_steps : kSide));
    }
  }

  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{};
  std::array<uint8_t, 16> rows{};
};

// Calls body(tile, its first column) for the tiles of sums that `cols` columns need, with `tile` a constant.
template <typename Body>
void for_each_sum_tile(int64_t cols, const Body& body) {
  [&]<int... kTile>(std::integer_sequence<int, kTile...>) {
    ((kTile * kSide < cols ? body(std::integral_constant<int, kTile>(), kTile * kSide) : void()), ...);
  }(std::make_integer_sequence<int, kSumTiles>());
}

// The rows and the steps are each a multiple of kSide, or else fewer than that, so that all tiles have one shape.
template <typename Unit>
void multiply_evenly(Unit& unit, const TileMatmul& call) {
  unit.configure(Shapes(std::min(call.rows, kSide), std::min(call.steps, kSide)));
  for (int64_t row = 0; row < call.rows; row += kSide) {
    for (int64_t col = 0; col < call.cols; col += kSumTiles * kSide) {
      float* const out = call.out + row * call.out_stride + col;
      for_each_sum_tile(call.cols - col, [&](auto tile, int64_t first) {
        call.write == Write::kAdd ? unit.template load<tile>(out + first, call.out_stride) : unit.template zero<tile>();
      });
      for (int64_t step = 0; step < call.steps; step += kSide) {
        unit.template load<kLeftTile>(call.left + row * call.left_stride + step, call.left_stride);
        for_each_sum_tile(call.cols - col, [&](auto tile, int64_t first) {
          constexpr int kRightTile = right_tile_for(tile);
          unit.template load<kRightTile>(call.right + step * call.right_stride + col + first, call.right_stride);
          unit.template add_product<tile, kLeftTile, kRightTile>();
        });
      }
      for_each_sum_tile(call.cols - col,
                        [&](auto tile, int64_t first) { unit.template store<tile>(out + first, call.out_stride); });
    }
  }
}

template <typename Unit>
void multiply(Unit& unit, const TileMatmul& call) {
  const auto even_part = [](int64_t count) { return count < kSide ? count : count / kSide * kSide; };
  TileMatmul part = call;
  for (int64_t row = 0; row < call.rows; row += part.rows) {
    part.rows = even_part(call.rows - row);
    part.out = call.out + row * call.out_stride;
    for (int64_t step = 0; step < call.steps; step += part.steps) {
      part.steps = even_part(call.steps - step);
      part.left = call.left + row * call.left_stride + step;
      part.right = call.right + step * call.right_stride;
      part.write = step == 0 ? call.write : Write::kAdd;
      multiply_evenly(unit, part);
    }
  }
  unit.release();
}

}  // namespace shardtune::ops::tuned::amx
