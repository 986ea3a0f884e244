#include "model/architecture.h"

#include <algorithm>

#include "base/quantity.h"

namespace shardtune::model {
namespace {

// Gather buffers fit the largest unit, so a block no larger than a layer is free. These bound it for odd shapes.
constexpr int64_t kSmallestBlock = 1 << 20;
constexpr int64_t kLargestBlock = 1 << 25;

Slot add_parameter(unit::Unit& unit, std::string name, std::vector<int64_t> shape, bool trained) {
  const int64_t rows = shape.size() == 1 ? 1 : shape[0];
  unit.parameters.push_back({.name = std::move(name), .shape = std::move(shape), .rows = rows, .trained = trained});
  return static_cast<Slot>(unit.parameters.size() - 1);
}

// Like parameters are neighbours in the unit, so that one product can serve the whole group.
LinearPlan add_linear_group(unit::Unit& unit, const std::vector<LinearModule>& modules, const Architecture& model,
                            bool training) {
  LinearPlan plan{.trained = model.trains_base};
  for (int64_t first_output = 0; const LinearModule& module : modules) {
    const Slot weight =
        add_parameter(unit, module.path + ".weight", {module.outputs, module.inputs}, model.trains_base);
    plan.projections.push_back({.first_output = first_output, .outputs = module.outputs, .weight = weight});
    first_output += module.outputs;
  }
  for (size_t i = 0; i < modules.size(); ++i) {
    if (!modules[i].has_bias) continue;
    plan.projections[i].bias = add_parameter(unit, modules[i].path + ".bias", {modules[i].outputs}, model.trains_base);
  }
  if (!model.adapter) return plan;

  const Adapter& adapter = *model.adapter;
  plan.lora_scale = adapter.scale();
  for (size_t i = 0; i < modules.size(); ++i) {
    if (!adapter.modules.contains(modules[i].path)) continue;
    plan.projections[i].lora_a =
        add_parameter(unit, Adapter::tensor_name(modules[i].path, 'A'), {adapter.rank, modules[i].inputs}, training);
    plan.projections[i].first_rank = plan.ranks;
    plan.ranks += adapter.rank;
    plan.trained = training;
  }
  for (size_t i = 0; i < modules.size(); ++i) {
    if (plan.projections[i].lora_a == kAbsent) continue;
    plan.projections[i].lora_b =
        add_parameter(unit, Adapter::tensor_name(modules[i].path, 'B'), {modules[i].outputs, adapter.rank}, training);
  }
  return plan;
}

LayerPlan add_layer(Architecture& model, int64_t layer, bool training) {
  const std::string path = layer_path(layer);
  LayerPlan plan{.unit = static_cast<int>(model.units.size())};
  unit::Unit unit{.name = path};
  plan.attention_norm = add_parameter(unit, path + ".input_layernorm.weight", {model.config.hidden}, model.trains_base);
  plan.mlp_norm =
      add_parameter(unit, path + ".post_attention_layernorm.weight", {model.config.hidden}, model.trains_base);
  for (int group = 0; group < kLinearGroups; ++group) {
    std::vector<LinearModule> modules = linear_modules(model.config, layer);
    std::erase_if(modules, [&](const LinearModule& module) { return module.group != group; });
    plan.linears[group] = add_linear_group(unit, modules, model, training);
  }
  model.units.push_back(std::move(unit));
  return plan;
}

int64_t default_block_rows(const Config& config) {
  int64_t layer_elements = 0;
  for (const LinearModule& module : linear_modules(config, 0)) layer_elements += module.inputs * module.outputs;
  const int64_t rows = std::clamp(layer_elements, kSmallestBlock, kLargestBlock) / config.hidden;
  // Whatever the width, this many rows end on a block boundary of the tensor.
  return std::max<int64_t>(rows / ops::kBlockElements, 1) * ops::kBlockElements;
}

std::vector<VocabularyBlock> add_vocabulary(Architecture& model, const std::string& name, int64_t block_rows) {
  const Config& config = model.config;
  std::vector<VocabularyBlock> blocks;
  for (int64_t first = 0; first < config.vocabulary; first += block_rows) {
    const int64_t rows = std::min(block_rows, config.vocabulary - first);
    blocks.push_back({static_cast<int>(model.units.size()), first, rows});
    model.units.push_back({fmt::format("{}[{}:{}]", name, first, first + rows),
                           {{name, {config.vocabulary, config.hidden}, first, rows, model.trains_base}}});
  }
  return blocks;
}

int64_t count_elements(const std::vector<unit::Unit>& units, bool only_trained) {
  int64_t count = 0;
  for (const unit::Unit& unit : units) {
    for (const unit::Parameter& parameter : unit.parameters) {
      if (parameter.trained || !only_trained) count += parameter.size();
    }
  }
  return count;
}

}  // namespace

Architecture::Architecture(Config model_config, std::optional<Adapter> model_adapter, bool training, int64_t block_rows)
    : config(std::move(model_config)), adapter(std::move(model_adapter)), trains_base(training && !adapter) {
  if (block_rows == 0) block_rows = default_block_rows(config);
  embedding = add_vocabulary(*this, kEmbeddingName, block_rows);
  for (int64_t layer = 0; layer < config.layers; ++layer) layers.push_back(add_layer(*this, layer, training));
  final_norm_unit = static_cast<int>(units.size());
  add_parameter(units.emplace_back("model.norm"), "model.norm.weight", {config.hidden}, trains_base);
  head = config.tied ? embedding : add_vocabulary(*this, kHeadName, block_rows);

  for (unit::Unit& unit : units) {
    for (unit::Parameter& parameter : unit.parameters)
      parameter.stored = is_lora(parameter) ? ops::DType::kF32 : config.stored;
  }

  const auto is_trained = [](const LayerPlan& layer) {
    return std::ranges::any_of(layer.linears, &LinearPlan::trained);
  };
  lowest_trained_layer = std::ranges::find_if(layers, is_trained) - layers.begin();
}

int64_t Architecture::parameter_count() const { return count_elements(units, /*only_trained=*/false); }
int64_t Architecture::trained_parameter_count() const { return count_elements(units, /*only_trained=*/true); }

}  // namespace shardtune::model
