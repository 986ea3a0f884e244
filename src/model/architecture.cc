#include "model/architecture.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "base/quantity.h"
#include "model/family.h"

namespace shardtune::model {
namespace {

// Gather buffers fit the largest unit, so a block no larger than a layer is free. These bound it for odd shapes.
constexpr int64_t kSmallestBlock = 1 << 20;
constexpr int64_t kLargestBlock = 1 << 25;

int64_t default_block_rows(const Config& config) {
  int64_t layer_elements = 0;
  for (const Layer& layer : config.layers) {
    int64_t elements = 0;
    for (const auto& block : layer.blocks) {
      for (const Module& module : block->modules())
        elements += module.is_linear() ? module.inputs() * module.outputs() * std::max<int64_t>(module.slices, 1) : 0;
    }
    layer_elements = std::max(layer_elements, elements);
  }
  const int64_t rows = std::clamp(layer_elements, kSmallestBlock, kLargestBlock) / config.hidden;
  // Whatever the width, this many rows end on a block boundary of the tensor.
  return std::max<int64_t>(rows / ops::kBlockElements, 1) * ops::kBlockElements;
}

int64_t count_elements(const std::vector<unit::Unit>& units, bool only_trained) {
  int64_t count = 0;
  for (const unit::Unit& unit : units) {
    for (const unit::Parameter& parameter : unit.parameters) {
      if (only_trained ? parameter.trained : !parameter.is_buffer) count += parameter.size();
    }
  }
  return count;
}

// A router is often called `gate`, which is also a part of `gate_proj` and `gate_up_proj`.
std::vector<std::string> with_whole_router_names(const Config& config, std::vector<std::string> patterns) {
  if (patterns.empty()) return patterns;
  for (const Module& module : config.layer_modules()) {
    for (std::string& pattern : patterns) {
      if (module.is_router && module.name.path.ends_with("." + pattern)) pattern = fmt::format("*.{}", pattern);
    }
  }
  return patterns;
}

// Adds units to a model, and decides each parameter's name and whether it is trained.
class Builder {
 public:
  Builder(Architecture& model, bool training, const std::vector<std::string>& freeze)
      : model_(model), config_(model.config), training_(training) {
    for (std::string& path :
         choose_modules(config_, with_whole_router_names(config_, freeze), matches_pattern, "train.freeze"))
      frozen_.insert(std::move(path));
    if (config_.tied && frozen_.contains(kHeadModule)) frozen_.insert(config_.embedding_module());
    if (frozen_.contains(kScoreModule)) throw InputError("train.freeze names the head, which is always trained");
  }

  // Each row that the adapter replaces is a block of its own, so that the rest stay frozen.
  std::vector<VocabularyBlock> add_vocabulary(const std::string& module, int64_t block_rows) {
    const std::optional<Adapter>& adapter = model_.adapter;
    const std::vector<int64_t> replaced =
        adapter && adapter->token_rows.contains(module) ? adapter->token_rows.at(module) : std::vector<int64_t>();
    const bool is_head = module == kHeadModule || (config_.tied && config_.head.outputs == 0);
    std::vector<VocabularyBlock> blocks;
    for (int64_t first = 0; first < config_.vocabulary; first += blocks.back().ids) {
      unit::Parameter rows = of_module({.name = {module}}, module + ".weight", {config_.vocabulary, config_.hidden});
      rows.first_row = first;
      rows.rows = std::min(block_rows - first % block_rows, config_.vocabulary - first);
      for (const int64_t id : replaced) {
        if (id > first) rows.rows = std::min(rows.rows, id - first);
      }
      if (const auto own = std::ranges::find(replaced, first); own != replaced.end()) {
        rows = parameter(kPeftPrefix + module + kTokenRows, {std::ssize(replaced), config_.hidden}, may_train(module));
        rows.first_row = own - replaced.begin();
        rows.rows = 1;
      }
      if (is_head) rows.factor = unit::Factor::kOutputsByInputs;
      blocks.push_back({static_cast<int>(model_.units.size()), first, rows.rows, rows.trained});
      model_.units.push_back({fmt::format("{}.weight[{}:{}]", module, first, first + rows.rows), {rows}});
    }
    return blocks;
  }

  int add_lone(const Module& module) {
    model_.units.emplace_back(module.name.path);
    add_module(module);
    return static_cast<int>(model_.units.size()) - 1;
  }

  LayerPlan add_layer(const Layer& layer) {
    LayerPlan plan{.unit = static_cast<int>(model_.units.size())};
    const std::vector<unit::Parameter>& parameters = model_.units.emplace_back(layer.name.path).parameters;
    int64_t outputs = 0;
    for (const auto& block : layer.blocks) {
      const size_t first_parameter = parameters.size();
      BlockPlan& own = plan.blocks.emplace_back(block);
      std::vector<Module> modules;
      for (const Module& module : block->modules()) {
        modules.push_back(within(layer, module));
        own.modules.push_back(module.is_linear() ? ModuleSlots() : add_module(modules.back()));
      }
      for (const Block::LinearGroup& group : block->linear_groups()) {
        LinearPlan& linear =
            own.linears.emplace_back(add_linear_group(std::span(modules).subspan(group.first_module, group.modules)));
        linear.first_output = std::exchange(outputs, outputs + linear.outputs);
      }
      own.trained = std::ranges::any_of(std::span(parameters).subspan(first_parameter), &unit::Parameter::trained);
    }
    return plan;
  }

 private:
  ModuleSlots add_module(const Module& module) {
    const Slot weight = add(of_module(module, module.weight_name(), module.shape));
    return {weight, add_bias(module)};
  }

  Slot add_bias(const Module& module) {
    return module.has_bias ? add(of_module(module, module.bias_name(), module.bias_shape())) : kAbsent;
  }

  // Like parameters are neighbours in the unit, so that one matmul can serve the whole group.
  LinearPlan add_linear_group(std::span<const Module> modules) {
    LinearPlan plan{
        .inputs = modules.front().inputs(), .is_router = modules.front().is_router, .experts = modules.front().slices};
    for (const Module& module : modules) {
      expect(module.is_linear() && module.inputs() == plan.inputs, "a group of linear modules with one input");
      unit::Parameter weight = of_module(module, module.weight_name(), module.shape);
      if (!module.is_router && !is_of_adapter(weight))
        weight.code = model_.code_for(config_.published && config_.published->covers(module)
                                          ? std::optional(config_.published->code)
                                          : std::nullopt);
      weight.is_hidden_matrix = true;
      const bool transposed = module.kind == Module::Kind::kTransposedLinear;
      if (!module.is_router)
        weight.factor = transposed ? unit::Factor::kInputsByOutputs : unit::Factor::kOutputsByInputs;
      const bool trained = weight.trained;
      plan.projections.push_back({.first_output = plan.outputs,
                                  .outputs = module.outputs(),
                                  .weight = add(std::move(weight)),
                                  .trains_weight = trained,
                                  .transposed = transposed,
                                  .site = ++sites_});
      plan.outputs += module.outputs();
      plan.trained |= trained;
    }
    for (size_t i = 0; i < modules.size(); ++i) plan.projections[i].bias = add_bias(modules[i]);
    if (model_.adapter) add_adapters(*model_.adapter, modules, plan);
    return plan;
  }

  void add_adapters(const Adapter& adapter, std::span<const Module> modules, LinearPlan& plan) {
    using Shape = std::vector<int64_t>;
    const auto add_to_each = [&](Slot Projection::* slot, const char* suffix, const auto& shape_of) {
      for (size_t i = 0; i < modules.size(); ++i) {
        const std::string& path = modules[i].name.path;
        if (!adapter.modules.contains(path)) continue;
        Shape shape = shape_of(modules[i]);
        if (modules[i].is_stack()) shape.insert(shape.begin(), modules[i].shape.front());
        const std::string name = kPeftPrefix + adapter.owner_of_factors(path) + suffix;
        unit::Parameter added = parameter(name, shape, may_train(path));
        added.is_hidden_matrix = slot != &Projection::magnitude;
        plan.projections[i].*slot = add(sliced(modules[i], std::move(added)));
      }
    };
    const int64_t rank = adapter.rank_of(modules.front().name.path);
    add_to_each(&Projection::lora_a, kFactorA, [&](const Module& of) { return Shape{rank, of.inputs()}; });
    add_to_each(&Projection::lora_b, kFactorB, [&](const Module& of) { return Shape{of.outputs(), rank}; });
    if (adapter.dora)
      add_to_each(&Projection::magnitude, kMagnitude, [](const Module& of) { return Shape{of.outputs()}; });
    for (size_t i = 0; i < modules.size(); ++i) {
      if (plan.projections[i].lora_a == kAbsent) continue;
      plan.projections[i].first_rank = std::exchange(plan.ranks, plan.ranks + rank);
      plan.trained |= may_train(modules[i].name.path);
    }
    if (plan.ranks == 0) return;
    plan.lora_scale = adapter.scale_of(modules.front().name.path);
    plan.dropout = training_ ? static_cast<float>(adapter.dropout) : 0;
    plan.dora = adapter.dora;
  }

  bool may_train(const std::string& module) const { return training_ && !frozen_.contains(module); }

  unit::Parameter of_module(const Module& module, const std::string& name, std::vector<int64_t> shape) const {
    const std::optional<Adapter>& adapter = model_.adapter;
    const std::string& path = module.name.path;
    const bool is_buffer = module.holder == Module::Holder::kBuffer;
    const bool is_whole = adapter && adapter->whole.contains(path);
    const bool trained = !is_buffer && may_train(path) && (!adapter || (is_whole && adapter->whole.at(path)));
    unit::Parameter result = parameter((is_whole ? kPeftPrefix : "") + name, std::move(shape), trained);
    result.keeps_fp32 = module.keeps_fp32;
    result.is_buffer = is_buffer;
    result.is_stack = module.is_stack() && result.shape.size() == 3;
    return sliced(module, std::move(result));
  }

  static unit::Parameter sliced(const Module& module, unit::Parameter whole) {
    if (module.slices == 0) return whole;
    const int64_t height = whole.rows / whole.shape.front();
    whole.first_row = module.first_slice * height;
    whole.rows = module.slices * height;
    return whole;
  }

  unit::Parameter parameter(std::string name, std::vector<int64_t> shape, bool trained) const {
    const int64_t rows = std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
    unit::Parameter result{.name = std::move(name), .shape = std::move(shape), .rows = rows, .trained = trained};
    result.stored = is_lora(result) ? ops::DType::kF32 : config_.stored;
    return result;
  }

  // To the newest unit.
  Slot add(unit::Parameter added) {
    std::vector<unit::Parameter>& parameters = model_.units.back().parameters;
    parameters.push_back(std::move(added));
    return static_cast<Slot>(parameters.size() - 1);
  }

  Architecture& model_;
  const Config& config_;
  bool training_;
  std::set<std::string> frozen_;
  uint32_t sites_ = 0;
};

// In the order of the decoder's visits.
void number_backward_turns(Architecture& model) {
  int turn = 0;
  const auto visit = [&](int unit) { model.units[unit].backward_turn = turn++; };
  if (model.score_unit) visit(*model.score_unit);
  visit(model.final_norm_unit);
  for (int64_t layer = std::ssize(model.layers) - 1; layer >= 0; --layer) visit(model.layers[layer].unit);
  for (const VocabularyBlock& block : model.head) visit(block.unit);
  if (model.has_tied_head()) return;
  for (const VocabularyBlock& block : model.embedding) visit(block.unit);
}

}  // namespace

Architecture::Architecture(Config model_config, std::optional<Adapter> model_adapter, bool training, int64_t block_rows,
                           const TuningOptions& tuning)
    : config(std::move(model_config)),
      adapter(std::move(model_adapter)),
      trains_base(training && !adapter),
      is_training(training),
      neftune(training ? static_cast<float>(tuning.neftune) : 0) {
  if (adapter && config.head.outputs > 0) {
    adapter->whole.erase(kHeadModule);
    adapter->token_rows.erase(kHeadModule);
    adapter->whole[kScoreModule] = true;
  }
  if (adapter && !adapter->keeps_tie) config.tied = false;
  if (block_rows == 0) block_rows = default_block_rows(config);

  Builder builder(*this, training, tuning.freeze);
  embedding = builder.add_vocabulary(config.embedding_module(), block_rows);
  for (const Layer& layer : config.layers) layers.push_back(builder.add_layer(layer));
  final_norm_unit = builder.add_lone(config.final_norm.as_module());
  if (config.head.outputs > 0) {
    if (config.family->classifier_class.empty()) {
      throw InputError(
          "transformers has no classifier of the type {}, and so could not load the result; choose a model of another "
          "type",
          config.family->model_type);
    }
    score_unit = builder.add_lone({{kScoreModule}, {config.head.outputs, config.hidden}});
  } else {
    head = config.tied ? embedding : builder.add_vocabulary(kHeadModule, block_rows);
  }

  const auto is_trained = [&](const LayerPlan& layer) {
    return std::ranges::any_of(layer.blocks, &BlockPlan::trained);
  };
  trains_embedding = std::ranges::any_of(embedding, &VocabularyBlock::trained);
  trains_head = std::ranges::any_of(head, &VocabularyBlock::trained);
  lowest_trained_layer = trains_embedding ? 0 : std::ranges::find_if(layers, is_trained) - layers.begin();
  if (training && trained_parameter_count() == 0) throw InputError("train.freeze leaves nothing to train; name less");
  if (training && !tuning.added_tokens.empty() && !trains_embedding) {
    throw InputError("train.freeze names the embedding, where data.added_tokens must be learnt; leave it out");
  }
  number_backward_turns(*this);
}

std::vector<const LinearPlan*> Architecture::linears() const {
  std::vector<const LinearPlan*> all;
  for (const LayerPlan& layer : layers) {
    for (const BlockPlan& block : layer.blocks) {
      for (const LinearPlan& linear : block.linears) all.push_back(&linear);
    }
  }
  return all;
}

Cost Architecture::cost(int64_t tokens, int64_t tile_tokens) const {
  const bool drops_attention = is_training && config.attention_dropout > 0;
  Cost most;
  for (const LayerPlan& layer : layers) {
    for (const BlockPlan& plan : layer.blocks) {
      const Cost own = plan.block->cost(plan.block->mixes_tokens() ? tokens : std::min(tokens, tile_tokens));
      most.cpu_scratch = std::max(most.cpu_scratch, own.cpu_scratch);
      most.cpu_scratch_per_thread = std::max(most.cpu_scratch_per_thread, own.cpu_scratch_per_thread);
      if (drops_attention)
        most.cpu_scratch_with_dropout = std::max(most.cpu_scratch_with_dropout, own.cpu_scratch_with_dropout);
      most.gpu_scratch = std::max(most.gpu_scratch, own.gpu_scratch);
      most.gpu_scratch_without_flash =
          std::max({most.gpu_scratch_without_flash, own.gpu_scratch_without_flash, own.gpu_scratch});
      most.gpu_scratch_for_branches = std::max(most.gpu_scratch_for_branches, own.gpu_scratch_for_branches);
      most.autograd = std::max(most.autograd, own.autograd);
    }
  }
  if (drops_attention) most.gpu_scratch = most.gpu_scratch_without_flash;
  return most;
}

// NF4 would only lose from MXFP4, which is smaller. A weight that is trained, or saved beside those, is decoded.
std::optional<ops::Code> Architecture::code_for(std::optional<ops::Code> published) const {
  if (adapter && adapter->quantised_base && published != ops::Code::kMxfp4) return ops::Code::kNf4;
  return trains_base ? std::nullopt : published;
}

ops::DType Architecture::stored_type() const {
  if (config.published) return config.stored;
  for (const LayerPlan& layer : layers) {
    for (const BlockPlan& block : layer.blocks | std::views::reverse) {
      if (!block.linears.empty() && !block.linears.front().is_router)
        return units[layer.unit].parameters[block.linears.front().projections.front().weight].stored;
    }
  }
  return config.stored;
}

int64_t Architecture::parameter_count() const { return count_elements(units, /*only_trained=*/false); }
double Architecture::active_parameter_count() const {
  int64_t routed = 0;
  for (const LinearPlan* linear : linears())
    routed += linear->experts * (linear->inputs * linear->outputs + linear->ranks * (linear->inputs + linear->outputs));
  return static_cast<double>(parameter_count()) - (1 - config.routed_share) * static_cast<double>(routed);
}

int64_t Architecture::trained_parameter_count() const { return count_elements(units, /*only_trained=*/true); }

}  // namespace shardtune::model
