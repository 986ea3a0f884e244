// Toy families that compute what Llama does in other ways, and so must train as it does.
#include <ATen/ops/silu.h>
#include <gmock/gmock.h>

#include "model/blocks/autograd_block.h"
#include "model/families/llama.h"
#include "model/families/rope_settings.h"
#include "step/tiny_run.h"

namespace shardtune::model {
namespace {

using testing::TinySettings;

// Llama's MLP and the norm before it, as a forward pass alone. The norm's weight has three dimensions.
class ForwardOnlyMlp final : public AutogradBlock {
 public:
  ForwardOnlyMlp(const GatedMlpSettings& settings, const NormModule& norm)
      : AutogradBlock(norm.width, {}),
        eps_(norm.eps),
        gains_(declare_weight(Module{norm.name, {1, 1, norm.width}})),
        gate_up_(declare_linear(settings.gate_up)),
        down_(declare_linear({settings.down})) {}

 private:
  at::Tensor compute(Modules& modules, const at::Tensor& x) const override {
    const at::Tensor normed = x.mul(x.square().mean(1, /*keepdim=*/true).add(eps_).rsqrt());
    const std::vector<at::Tensor> halves = modules.linear(gate_up_, normed.mul(modules.weight(gains_)[0])).chunk(2, 1);
    return modules.linear(down_, at::silu(halves[0]).mul(halves[1]));
  }

  float eps_;
  WeightId gains_;
  LinearId gate_up_;
  LinearId down_;
};

class InPlaceMlp final : public AutogradBlock {
 public:
  explicit InPlaceMlp(int64_t hidden)
      : AutogradBlock(hidden, {}), only_(declare_linear({Module::linear({"only"}, hidden, hidden)})) {}

 private:
  at::Tensor compute(Modules& modules, const at::Tensor& x) const override { return modules.linear(only_, x).relu_(); }

  LinearId only_;
};

void build_toy(const Settings& settings, Config& config) {
  llama::LayerSettings layer = llama::read_layer(settings, config);
  layer.attention.rope = read_rope(settings, config, layer.attention.head_dim);
  layer.set_mlp_biases(settings.flag("mlp_bias", false));
  const std::string kind = settings.text("mlp");
  std::shared_ptr<const Block> mlp = std::make_shared<GatedMlp>(layer.mlp);
  if (kind == "forward only")
    mlp = std::make_shared<ForwardOnlyMlp>(layer.mlp, layer.norm({"post_attention_layernorm"}, config.hidden));
  if (kind == "in place") mlp = std::make_shared<InPlaceMlp>(config.hidden);
  for (int64_t index = 0; index < layer.depth; ++index) llama::add_layer(layer, config, mlp);
  if (!settings.flag("a_unit_for_each_block", false)) return;
  for (const Layer& whole : std::exchange(config.layers, {})) {
    for (const auto& block : whole.blocks) config.layers.push_back({whole.name, {block}});
  }
}

const bool kToyAdded = add_family({.model_type = "toy", .language_model_class = "ToyForCausalLM", .build = build_toy});

TinySettings as_toy(TinySettings settings, const Json& config) {
  settings.config.update(config);
  settings.config["model_type"] = "toy";
  return settings;
}

class Blocks : public ::testing::TestWithParam<bool> {
 protected:
  TinySettings llama_{.lora = GetParam(), .config = {{"mlp_bias", true}}};
  testing::Trained reference_ = testing::train(llama_, 1);
};

TEST_P(Blocks, AForwardPassAloneTrainsAsTheWrittenOutBlockInAnyLayout) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const TinySettings settings =
        testing::with_random_controls(as_toy(llama_, {{"mlp", "forward only"}}), RandomStream(seed));
    const int ranks = settings.store.replicas * (1 + static_cast<int>(seed % 2));
    EXPECT_TRUE(testing::equals(testing::train(settings, ranks), reference_)) << "seed " << seed;
  }
}

// The last layer then has no block that mixes tokens, and is given only the rows that are scored.
TEST_P(Blocks, LayersMayBeUnlikeAndHaveOneBlock) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    const Json config = {{"mlp", seed % 2 == 0 ? "written out" : "forward only"}, {"a_unit_for_each_block", true}};
    TinySettings settings = testing::with_random_controls(as_toy(llama_, config), RandomStream(seed));
    settings.recompute = seed >= 2;
    EXPECT_TRUE(testing::equals(testing::train(settings, settings.store.replicas), reference_)) << "seed " << seed;
  }
}

TEST_P(Blocks, RecomputingAForwardPassAloneChangesNoBit) {
  TinySettings settings = as_toy(llama_, {{"mlp", "forward only"}});
  const testing::Trained kept = testing::train(settings, 1);
  settings.recompute = true;
  EXPECT_EQ(testing::train(settings, 1).end, kept.end);
}

INSTANTIATE_TEST_SUITE_P(FullAndLora, Blocks, ::testing::Bool());

TEST(AutogradBlock, CostsWhatItsOperationsMakeForEachToken) {
  const Architecture model = testing::TinyModel::describe(as_toy({}, {{"mlp", "forward only"}}));
  const int64_t per_token = (model.cost(2000).autograd - model.cost(1000).autograd) / 1000;
  constexpr int64_t kHidden = 24;
  constexpr int64_t kInner = 40;
  // At least the input, its square, two products and the output; gate and up, the activation and their product.
  constexpr int64_t kMade = (5 * kHidden + 4 * kInner) * bytes_of(ops::DType::kF32);
  EXPECT_GE(per_token, kMade);
  EXPECT_LE(per_token, 2 * kMade);
  EXPECT_EQ(testing::TinyModel::describe({}).cost(1000).autograd, 0);
}

TEST(AutogradBlock, RefusesToOverwriteALinearsSavedOutput) {
  comm::Alone alone;
  testing::TinyModel tiny(as_toy({}, {{"mlp", "in place"}}), alone);
  const std::vector<int32_t> ids = testing::random_ids(0, 9, 300);
  const std::vector<unit::Sample> samples = {{{ids, ids}}};
  EXPECT_THAT([&] { tiny.stepper.compute(samples); },
              ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr("no change in place")));
}

}  // namespace
}  // namespace shardtune::model
