#include <algorithm>
#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "ops/tuned/bf16_matmul.h"
#include "ops/tuned/panel_matmul.h"
#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"
#include "ops/tuned/winograd_matmul.h"

namespace shardtune::ops::tuned {
namespace {

// A micro-batch of a new size compiles some 40 matmuls, of about a millisecond each. This bounds the code that is
// kept.
constexpr size_t kKeptMatmuls = 384;

// The most rows and columns of a result that one thread computes, where oneDNN may not share out the work itself.
constexpr int64_t kOneThreadTile = 256;

struct Layout {
  Layout(const Operand& operand)
      : type(operand.matrix.type),
        rows(operand.rows()),
        cols(operand.cols()),
        stride(operand.matrix.stride),
        transposed(operand.transposed) {}
  auto operator<=>(const Layout&) const = default;

  dnnl::memory::desc describe() const {
    using Type = dnnl::memory::data_type;
    const Type element = type == DType::kF32 ? Type::f32 : type == DType::kBF16 ? Type::bf16 : Type::f16;
    return {{rows, cols}, element, transposed ? dnnl::memory::dims{1, stride} : dnnl::memory::dims{stride, 1}};
  }

  DType type;
  int64_t rows;
  int64_t cols;
  int64_t stride;
  bool transposed;
};

struct Problem {
  auto operator<=>(const Problem&) const = default;

  Layout a;
  Layout b;
  Layout out;
  Write write;
  bool scaled;
  int threads;
};

struct CompiledMatmul {
  dnnl::matmul primitive;  // Empty if oneDNN has no fast kernel for these types on this CPU.
  std::unordered_map<int, dnnl::memory> arguments;
  int64_t scratch_bytes = 0;
  uint64_t last_use = 0;
};

bool has_fp32_activations(const Matrix& in, const Matrix& out) {
  return in.type == DType::kF32 && out.type == DType::kF32;
}

// False, with nothing done, where oneDNN is the better choice.
bool multiply_in_fp32(const MatmulCall& call, Scratch& per_thread) {
  if (!has_few_rows(call.a, call.b)) return multiply_in_fp32_panels(call, per_thread);
  multiply_few_rows(call, per_thread);
  return true;
}

bool is_faster_widened(const Operand& a, const Operand& b) {
  return has_few_rows(a, b) && a.rows() <= most_widened_rows();
}

bool suits_bf16_panels(const Matrix& in) { return in.type == DType::kBF16 && in.cols > 0 && !bf16_goes_to_onednn(); }

void multiply_in_bf16(const MatmulCall& call, Scratch& per_thread) {
  multiply_in_bf16_panels(std::span(&call, 1), per_thread);
}

}  // namespace

class TunedKernels::MatmulCache {
 public:
  MatmulCache() { dnnl::set_primitive_cache_capacity(0); }

  // False, with nothing done, if the operands must be converted first.
  bool run(const Operand& a, const Operand& b, const Matrix& out, Write write, float scale) {
    scale_ = scale;
    if (libraries_use_one_thread()) return run_in_tiles(a, b, out, write);
    CompiledMatmul& compiled = find({a, b, Operand(out), write, scale != 1, thread_count()});
    if (!compiled.primitive) return false;
    compiled.arguments[DNNL_ARG_SRC].set_data_handle(a.matrix.data);
    compiled.arguments[DNNL_ARG_WEIGHTS].set_data_handle(b.matrix.data);
    compiled.arguments[DNNL_ARG_DST].set_data_handle(out.data);
    compiled.arguments[DNNL_ARG_SCRATCHPAD].set_data_handle(scratch_.get<std::byte>(compiled.scratch_bytes));
    compiled.primitive.execute(stream_, compiled.arguments);
    stream_.wait();
    return true;
  }

 private:
  // Each tile is one thread's, and the tiles follow from the shape alone.
  bool run_in_tiles(const Operand& a, const Operand& b, const Matrix& out, Write write) {
    struct Tile {
      const CompiledMatmul& compiled;  // Tiles have four shapes at most, so none is evicted for another.
      std::array<std::byte*, 3> data;
    };
    std::vector<Tile> tiles;
    int64_t scratch_bytes = 0;
    const int64_t width = round_up(ceil_div(out.cols, ceil_div(out.cols, kOneThreadTile)), 64);
    for (int64_t col = 0; col < out.cols; col += width) {
      for (int64_t row = 0; row < out.rows; row += kOneThreadTile) {
        const int64_t rows = std::min(kOneThreadTile, out.rows - row);
        const int64_t cols = std::min(width, out.cols - col);
        const Operand left{a.transposed ? a.matrix.col_range(row, rows) : a.matrix.row_range(row, rows), a.transposed};
        const Operand right{b.transposed ? b.matrix.row_range(col, cols) : b.matrix.col_range(col, cols), b.transposed};
        const Matrix result = out.row_range(row, rows).col_range(col, cols);
        const CompiledMatmul& compiled = find({left, right, Operand(result), write, scale_ != 1, 1});
        if (!compiled.primitive) return false;
        tiles.push_back({compiled, {left.matrix.data, right.matrix.data, result.data}});
        scratch_bytes = std::max(scratch_bytes, round_up(compiled.scratch_bytes, kAlignment));
      }
    }
    auto* const scratch = scratch_.get<std::byte>(thread_count() * scratch_bytes);
    parallel_tasks(std::ssize(tiles), [&](int64_t task) {
      const auto& [compiled, data] = tiles[task];
      std::unordered_map<int, dnnl::memory> arguments = compiled.arguments;
      for (const auto& [argument, memory] : {std::pair{DNNL_ARG_SRC, data[0]},
                                             {DNNL_ARG_WEIGHTS, data[1]},
                                             {DNNL_ARG_DST, data[2]},
                                             {DNNL_ARG_SCRATCHPAD, scratch + thread_index() * scratch_bytes}})
        arguments[argument] = {arguments[argument].get_desc(), engine_, memory};
      dnnl::stream stream(engine_);
      compiled.primitive.execute(stream, arguments);
      stream.wait();
    });
    return true;
  }

  CompiledMatmul& find(const Problem& problem) {
    auto found = compiled_.find(problem);
    if (found == compiled_.end()) {
      if (compiled_.size() == kKeptMatmuls) {
        compiled_.erase(std::ranges::min_element(compiled_, {}, [](const auto& kept) { return kept.second.last_use; }));
      }
      found = compiled_.emplace(problem, compile(problem)).first;
    }
    found->second.last_use = ++uses_;
    return found->second;
  }

  CompiledMatmul compile(const Problem& problem) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    if (problem.scaled) attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 0);
    if (problem.write == Write::kAdd) {
      dnnl::post_ops sum;
      sum.append_sum();
      attributes.set_post_ops(sum);
    }
    const bool all_fp32 =
        problem.a.type == DType::kF32 && problem.b.type == DType::kF32 && problem.out.type == DType::kF32;
    const dnnl::matmul::primitive_desc plan(engine_, problem.a.describe(), problem.b.describe(), problem.out.describe(),
                                            attributes, /*allow_empty=*/!all_fp32);
    // The reference kernels take any types, at a hundredth of the speed.
    if (!all_fp32 && (!plan || std::string_view(plan.impl_info_str()).starts_with("ref"))) return {};

    CompiledMatmul compiled{.primitive = dnnl::matmul(plan),
                            .scratch_bytes = int64_t(plan.scratchpad_desc().get_size())};
    for (const int argument : {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_SCRATCHPAD}) {
      compiled.arguments[argument] = {plan.query_md(dnnl::query::exec_arg_md, argument), engine_, DNNL_MEMORY_NONE};
    }
    if (problem.scaled) {
      const dnnl::memory::desc one_float({1}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::a);
      compiled.arguments[DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS] = {one_float, engine_, &scale_};
    }
    return compiled;
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::map<Problem, CompiledMatmul> compiled_;
  Scratch scratch_;
  float scale_ = 1;
  uint64_t uses_ = 0;
};

void TunedKernels::matmul(Operand a, Operand b, Matrix out, Write write, float scale) {
  expect(a.rows() == out.rows && a.cols() == b.rows() && b.cols() == out.cols, "shapes that can be multiplied");
  if (out.size() == 0 || a.cols() == 0) {
    if (write == Write::kOverwrite) zero(out);
    return;
  }
  if (has_fp32_activations(a.matrix, out) && multiply_in_fp32({a, b, out, write, scale}, per_thread_)) return;

  if (a.matrix.type != DType::kF32) b.matrix = converted(b.matrix, a.matrix.type, 2);
  const bool in_place = is_faster_widened(a, b);
  if (!in_place && suits_bf16_panels(a.matrix)) return multiply_in_bf16({a, b, out, write, scale}, per_thread_);
  if (!in_place && !compiled_) compiled_ = std::make_shared<MatmulCache>();
  if (!in_place && compiled_->run(a, b, out, write, scale)) return;

  // Widening is exact, so this is the same matmul on a CPU that lacks the narrow type.
  a.matrix = converted(a.matrix, DType::kF32, 0);
  const auto multiply_wide = [&](const Matrix& result, Write result_write) {
    if (in_place) return multiply_few_rows({a, b, result, result_write, scale}, per_thread_);
    compiled_->run(a, {converted(b.matrix, DType::kF32, 1), b.transposed}, result, result_write, scale);
  };
  if (out.type == DType::kF32) return multiply_wide(out, write);
  const Matrix wide = host_matrix(std::span(partial_sums_.get<float>(out.size()), out.size()), out.rows);
  multiply_wide(wide, Write::kOverwrite);
  copy(wide, out, write);
}

void TunedKernels::multiply_by_weight(const WeightMatmul& call) {
  const Matrix& out = call.out;
  expect(call.in.rows == out.rows && call.in.cols == call.weight.rows() && call.weight.cols() == out.cols,
         "shapes that can be multiplied");
  if (out.size() == 0) return;
  const bool in_panels = has_fp32_activations(call.in, out) && call.in.cols > 0;
  expect(in_panels || !call.int8, "fp32 activations to round to 8 bits");
  MatmulCall panels{call.in, call.weight, out, call.write, 1, fusable_additions(call)};
  if (call.int8) {
    multiply_in_int8_panels(panels, partial_sums_, per_thread_);
  } else if (in_panels && !call.is_decoding && gains_by_winograd(panels)) {
    multiply_by_winograd(panels, per_thread_);
  } else if (suits_bf16_panels(call.in) && !(call.is_decoding && is_faster_widened(call.in, call.weight))) {
    panels.b.matrix = converted(call.weight.matrix, DType::kBF16, 2);
    panels.additions = call.additions.first(can_fuse_in_bf16(call.additions) ? call.additions.size() : 0);
    if (out.rows <= kMostRowsOnPacked) panels.panels = call.panels;
    multiply_in_bf16(panels, per_thread_);
  } else if (!in_panels || !multiply_in_fp32(panels, per_thread_)) {
    matmul(call.in, call.weight, out, call.write, 1);
    panels.additions = {};
  }
  for (const ThinMatmul& thin : call.additions.subspan(panels.additions.size())) {
    matmul(thin.a, thin.b, thin.part_of(out), Write::kAdd, thin.scale);
  }
}

}  // namespace shardtune::ops::tuned
