#include "export/expert_plans.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "export/tensor_views.h"
#include "export/tile_merger.h"
#include "export/tile_stream.h"

namespace shardtune::exporting {
namespace {

// One expert's weight as the files have it, with the gate and the up projection together.
struct ExpertShape {
  bool operator==(const ExpertShape&) const = default;
  ExpertShape turned() const { return {cols, rows}; }

  int64_t rows = 0;
  int64_t cols = 0;
};

// Of the change that these make to one of a weight's `modules` matrices, before any transposing.
ExpertShape shape_of_change(const Changes& changes, int64_t modules) {
  if (changes.a && changes.b) return {changes.b.rows() * modules, changes.a.cols()};
  const StoredTensor& stored = changes.whole ? changes.whole : changes.frozen;
  return {stored.rows() * modules, stored.cols()};
}

// An expert's gate and up projection have a pair of factors each, but share the rows of a transposed stack. So they
// become one pair: A with the rows of both, and B with a block for each, which takes in its scale.
void join_factors(const std::vector<TensorPlan>& modules, bool interleaved, const GatheredViews& views,
                  TensorPlan& joined) {
  const int64_t count = std::ssize(modules);
  const int64_t outputs = joined.start.cols() / count;
  int64_t rank = 0;
  for (const TensorPlan& module : modules) rank += module.a ? module.a.rows() : 0;
  if (rank == 0) return;
  const auto in_fp32 = [&](int64_t rows, int64_t cols, const auto& fill) {
    const auto gather = [=](int64_t first_row, int64_t /*rows*/, std::span<std::byte> bytes) {
      std::vector<float> values(rows * cols);
      TileMerger reader;
      for (int64_t index = 0, first_rank = 0; index < count; ++index) {
        if (!modules[index].a) continue;
        fill(reader, modules[index], index, first_rank, std::span(values));
        first_rank += modules[index].a.rows();
      }
      std::ranges::copy(std::as_bytes(std::span(values).subspan(first_row * cols)).first(bytes.size()), bytes.begin());
    };
    return views.view({joined.info.name, weights::type_name(ops::DType::kF32), {rows, cols}}, gather);
  };
  joined.transposed = true;
  joined.a = in_fp32(
      rank, joined.start.rows(),
      [](TileMerger& reader, const TensorPlan& module, int64_t /*index*/, int64_t first_rank, std::span<float> a) {
        reader.read_floats(module.a, 0, a.subspan(first_rank * module.a.cols(), module.a.info.elements()));
      });
  joined.b =
      in_fp32(count * outputs, rank,
              [=](TileMerger& reader, const TensorPlan& module, int64_t index, int64_t first_rank, std::span<float> b) {
                std::vector<float> own(module.b.info.elements());
                reader.read_floats(module.b, 0, own);
                const int64_t own_rank = module.b.cols();
                for (int64_t output = 0; output < outputs; ++output) {
                  const int64_t row = interleaved ? output * count + index : index * outputs + output;
                  for (int64_t i = 0; i < own_rank; ++i)
                    b[row * rank + first_rank + i] = module.scale * own[output * own_rank + i];
                }
              });
}

class StackPlanner {
 public:
  StackPlanner(const BaseNames& names, const std::string& adapter, const ApplyChanges& apply,
               std::map<std::string, TensorPlan>& plans)
      : names_(names), adapter_(adapter), apply_(apply), plans_(plans) {}

  void plan(const std::map<std::string, StackChanges>& stacks) {
    for (const auto& [name, stack] : stacks) {
      const ExpertShape shape = shape_of(stack.stored);
      if (stack.joint.a && stack.joint.b && shape != shape.turned())
        others_are_transposed_ = shape_of_change(stack.joint, 1) != shape;
    }
    for (const auto& [name, stack] : stacks) stack.apart.empty() ? plan_joint(stack) : plan_apart(stack);
  }

 private:
  ExpertShape shape_of(const StoredStack& stack) const {
    const weights::TensorInfo& first = plans_.at(stack.names.front()).start.info;
    for (const std::string& name : stack.names) {
      const weights::TensorInfo& info = plans_.at(name).start.info;
      if (!weights::float_type(info.type)) refuse_type(info);
      if (info.shape == first.shape && info.elements() > 0 && (stack.is_fused() || info.shape.size() == 2)) continue;
      throw InputError("{} has the shape {}, but the experts must be matrices of one shape; use another copy", name,
                       info.shape);
    }
    if (stack.is_fused()) return {first.shape[1], first.shape[2]};
    return {first.shape[0] * stack.modules, first.shape[1]};
  }

  // Whether the files have [inputs, outputs], where the adapter's B A is [outputs, inputs]. Besides gpt-oss, that is so
  // for Qwen3-VL as it was published, and for every stack in an adapter from a PEFT that took all to be like those.
  bool is_transposed(const StackChanges& stack, ExpertShape change, const StoredTensor& blamed) const {
    const ExpertShape shape = shape_of(stack.stored);
    if (change != shape && change != shape.turned()) refuse_shape(blamed, stack.stored);
    if (shape != shape.turned()) return change != shape;
    // The shapes do not tell for a square.
    const model::Module* const module = names_.stack_module(stack.parameter);
    if (module != nullptr && module->may_be_turned) return false;
    if (others_are_transposed_) return *others_are_transposed_;
    if (module != nullptr) return module->kind == model::Module::Kind::kTransposedLinear;
    constexpr std::array kOtherTransposedTypes = {"ergo", "openai_privacy_filter"};
    return std::ranges::count(kOtherTransposedTypes, names_.model_type()) > 0;
  }

  // The plans of the stack's matrices, in order. A fused one is cut into `modules` for each expert.
  std::vector<TensorPlan*> matrices_of(const StoredStack& stack, int64_t modules) {
    std::vector<TensorPlan*> matrices;
    if (!stack.is_fused()) {
      for (const std::string& name : stack.names) matrices.push_back(&plans_.at(name));
      return matrices;
    }
    const ExpertShape shape = shape_of(stack);
    TensorPlan& whole = plans_.at(stack.names.front());
    whole.parts.resize(stack.experts * modules);
    for (int64_t index = 0; TensorPlan& part : whole.parts) {
      part.start = matrix_in(whole.start, index, shape.rows / modules, shape.cols);
      part.info = {fmt::format("{}[{}]", whole.info.name, index++), whole.info.type, part.start.info.shape};
      matrices.push_back(&part);
    }
    return matrices;
  }

  // PEFT has A as [experts, rank, inputs] and B as [outputs, rank, experts], each flattened to a matrix.
  void plan_joint(const StackChanges& stack) {
    const Changes& joint = stack.joint;
    const int64_t experts = stack.stored.experts;
    const int64_t modules = std::max<int64_t>(stack.stored.modules, 1);
    const std::vector<TensorPlan*> matrices = matrices_of(stack.stored, modules);
    std::vector<Changes> changes(matrices.size(), Changes{.module = joint.module, .is_parameter = true});
    for (const auto slot : {&Changes::whole, &Changes::frozen}) {
      if (joint.*slot) cut_weights(joint.*slot, stack.stored, slot, changes);
    }
    if (joint.a && joint.b) {
      const bool transposed = is_transposed(stack, shape_of_change(joint, 1), joint.a);
      const int64_t rank = joint.a.rows() / experts;
      const int64_t inputs = joint.a.cols();
      const int64_t outputs = joint.b.rows();
      if (rank == 0 || joint.a.rows() != rank * experts) refuse_shape(joint.a, stack.stored);
      if (joint.b.cols() != rank * experts || outputs * rank > kLargestHeldFactor) refuse_shape(joint.b, stack.stored);
      const StoredTensor b_by_expert = views_.transposed(matrix_in(joint.b, 0, outputs * rank, experts));
      for (int64_t index = 0; Changes& own : changes) {
        const int64_t expert = index / modules;
        own.transposed = transposed;
        own.a = matrix_in(joint.a, expert, rank, inputs);
        own.b = transposed ? matrix_in(b_by_expert, expert, outputs, rank)
                           : matrix_in(b_by_expert, index, outputs / modules, rank);
        if (transposed && modules > 1)
          own.a = views_.columns(own.a, index % modules * (inputs / modules), inputs / modules);
        ++index;
      }
    } else {
      changes.front().a = joint.a;  // A lone factor is refused like any other.
      changes.front().b = joint.b;
    }
    for (size_t i = 0; i < matrices.size(); ++i) apply_(changes[i], *matrices[i]);
  }

  void cut_weights(const StoredTensor& weights, const StoredStack& stack, StoredTensor Changes::* slot,
                   std::vector<Changes>& changes) const {
    const auto [rows, cols] = shape_of(stack);
    const bool fits = weights.info.shape == std::vector{stack.experts, rows, cols};
    if (!fits && (!stack.is_fused() || weights.info.shape != std::vector{stack.experts, cols, rows}))
      refuse_shape(weights, stack);
    for (int64_t index = 0; Changes& own : changes) {
      own.*slot = fits ? matrix_in(weights, index, rows * stack.experts / std::ssize(changes), cols)
                       : views_.transposed(matrix_in(weights, index, cols, rows));
      ++index;
    }
  }

  // The adapter has modules for each expert, and the files have one tensor.
  void plan_apart(const StackChanges& stack) {
    const Changes& first = stack.apart.begin()->second;
    const bool is_complete = (first.a && first.b) || first.whole || first.frozen;
    const bool transposed = is_complete && is_transposed(stack, shape_of_change(first, stack.modules),
                                                         first.a       ? first.a
                                                         : first.whole ? first.whole
                                                                       : first.frozen);
    const bool shares_rows = transposed && stack.modules > 1;
    const std::vector<TensorPlan*> matrices = matrices_of(stack.stored, transposed ? 1 : stack.modules);
    std::map<int64_t, std::vector<TensorPlan>> sharers;  // By expert.
    for (auto [index, changes] : stack.apart) {
      changes.transposed = transposed;
      if (shares_rows && (changes.magnitude || changes.whole || changes.frozen)) {
        throw InputError(
            "{}: {} has more than LoRA factors, but shares the rows of {} with another module; use a copy of the base "
            "that has a tensor for each expert",
            adapter_, changes.module, stack.stored.names.front());
      }
      if (!shares_rows) {
        for (StoredTensor* stored : {&changes.whole, &changes.frozen}) {
          if (transposed && *stored) *stored = views_.transposed(*stored);
        }
        apply_(changes, *matrices[index]);
        continue;
      }
      const TensorPlan& expert = *matrices[index / stack.modules];
      std::vector<TensorPlan>& modules = sharers[index / stack.modules];
      modules.resize(stack.modules);
      // Only its shape is looked at.
      const StoredTensor share = matrix_in(expert.start, 0, expert.start.rows(), expert.start.cols() / stack.modules);
      apply_(changes, modules[index % stack.modules] = {share.info, share});
    }
    for (const auto& [expert, modules] : sharers)
      join_factors(modules, /*interleaved=*/names_.model_type() == "gpt_oss", views_, *matrices[expert]);
  }

  [[noreturn]] void refuse_shape(const StoredTensor& tensor, const StoredStack& stack) const {
    const auto [rows, cols] = shape_of(stack);
    throw InputError(
        "{}: {} has the shape {}, which does not fit the {} experts of [{}, {}] that begin with {}; check that this is "
        "the adapter's base model",
        adapter_, tensor.info.name, tensor.info.shape, stack.experts, rows, cols, stack.names.front());
  }

  const BaseNames& names_;
  const std::string& adapter_;
  const ApplyChanges& apply_;
  std::map<std::string, TensorPlan>& plans_;
  GatheredViews views_;
  std::optional<bool> others_are_transposed_;  // As the adapter's stacks that are not square show.
};

}  // namespace

void plan_experts(const std::map<std::string, StackChanges>& stacks, const BaseNames& names, const std::string& adapter,
                  const ApplyChanges& apply, std::map<std::string, TensorPlan>& plans) {
  StackPlanner(names, adapter, apply, plans).plan(stacks);
}

}  // namespace shardtune::exporting
