#include "model/family.h"

#include <gmock/gmock.h>

#include <set>

#include "model/architecture.h"

namespace shardtune::model {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::ThrowsMessage;

Config small_config(std::string_view model_type, const Json& changes = Json::object()) {
  Json json = {{"model_type", model_type},
               {"vocab_size", 50},
               {"hidden_size", 32},
               {"intermediate_size", 48},
               {"num_hidden_layers", 12},
               {"num_attention_heads", 4},
               {"num_key_value_heads", 2},
               {"n_embd", 32},
               {"n_head", 4}};
  json.update(changes);
  return Config::from({json, "config.json"});
}

TEST(Families, EachNamesEveryTensorOnceAndForGgufToo) {
  EXPECT_THAT(model_types(), IsSupersetOf({"llama", "gpt2"}));
  for (const std::string_view type : model_types()) {
    // A wrapper has its text model's modules. Each family ignores the keys that are another's.
    if (!find_family(type)->text_types.empty()) continue;
    const Config config = small_config(type, {{"mlp", "written out"},
                                              {"num_key_value_heads", 4},
                                              {"num_experts_per_tok", 2},
                                              {"moe_intermediate_size", 8},
                                              {"n_routed_experts", 8},
                                              {"n_group", 1},
                                              {"topk_group", 1},
                                              {"moe_shared_expert_intermediate_size", 8},
                                              {"hybrid_override_pattern", "M-*EM-*EM-*E"}});
    std::set<std::string> paths;
    std::set<std::string> gguf_names;
    for (const Module& module : config.layer_modules()) {
      EXPECT_TRUE(paths.insert(module.name.path).second) << type << ": " << module.name.path;
      if (config.family->describe_gguf == nullptr) continue;
      EXPECT_TRUE(!module.name.gguf.ends_with('.') && gguf_names.insert(module.name.gguf).second)
          << type << ": " << module.name.path;
    }
  }
}

TEST(Families, AnUnknownOneIsRefusedWithThoseThatAreKnown) {
  EXPECT_THAT([] { small_config("bert"); }, ThrowsMessage<InputError>(HasSubstr("gpt2, gpt_oss, granite")));
}

TEST(Families, MoreLayersThanAnyModelHasAreRefusedBeforeTheyAreBuilt) {
  EXPECT_THAT([] { small_config("llama", {{"num_hidden_layers", 16'000'000}}); },
              ThrowsMessage<InputError>(HasSubstr("`num_hidden_layers` is 16000000")));
}

TEST(Architecture, AClassifierThatTransformersCouldNotLoadIsRefused) {
  Config config = small_config("granite");
  config.head.outputs = 2;
  EXPECT_THAT([&] { Architecture(config, {}, /*training=*/true); },
              ThrowsMessage<InputError>(HasSubstr("no classifier of the type granite")));
}

TEST(Architecture, TheBackwardPassStopsAtTheLowestTrainedLayer) {
  const Architecture model(
      small_config("llama"), {}, /*training=*/true, 0,
      {.freeze = {"embed_tokens", "layers.0", "layers.1", "layers.2.self_attn", "layers.2.input_layernorm"}});
  EXPECT_EQ(model.lowest_trained_layer, 2);
  EXPECT_FALSE(model.layers[2].blocks[0].trained);
  EXPECT_TRUE(model.layers[2].blocks[1].trained);
  EXPECT_TRUE(model.layers[10].blocks[0].trained);
}

TEST(Architecture, AnAdapterOnTransposedWeightsHasPeftsShapes) {
  const Config config = small_config("gpt2");
  const Adapter adapter = Adapter::from_options({.rank = 2, .alpha = 4}, config);
  EXPECT_THAT(adapter.targets(config), ElementsAre("c_attn", "c_proj", "c_fc"));
  std::map<std::string, std::vector<int64_t>> shapes;
  const Architecture model(config, adapter, /*training=*/true);
  for (const unit::Parameter& parameter : model.units[model.layers[1].unit].parameters)
    shapes[parameter.name] = parameter.shape;
  EXPECT_THAT(shapes["transformer.h.0.mlp.c_fc.weight"], ElementsAre(32, 128));
  EXPECT_THAT(shapes["base_model.model.transformer.h.0.mlp.c_fc.lora_A.weight"], ElementsAre(2, 32));
  EXPECT_THAT(shapes["base_model.model.transformer.h.0.mlp.c_fc.lora_B.weight"], ElementsAre(128, 2));
}

}  // namespace
}  // namespace shardtune::model
