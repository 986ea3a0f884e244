#pragma once

#include "model/experts/mixture.h"
#include "model/families/llama.h"

// What the families with experts share. All throw InputError.
namespace shardtune::model::experts {

struct Layout {
  std::string path = "mlp";  // Of the module that has the router and the `experts`.
  std::string router = "gate";
  std::vector<std::string> gate_up = {"gate_proj", "up_proj"};  // An expert's own modules, in files that have those.
  std::string down = "down_proj";
  const char* count_key = "num_experts";  // transformers also takes it as num_local_experts.
  const char* inner_key = "moe_intermediate_size";
  const char* chosen_key = "num_experts_per_tok";
};

// With a softmax router that renormalises, and the norm and activation of `dense`.
MixtureSettings read_mixture(const Settings& settings, const GatedMlpSettings& dense, const Layout& layout);

// Experts that are chosen from the best few groups: `n_group` and `topk_group`.
void read_groups(const Settings& settings, int64_t group_leaders, MixtureSettings& mixture);

// DeepSeek-V3's router: sigmoid scores, and a bias and groups for the choice.
void read_biased_sigmoid_router(const Settings& settings, MixtureSettings& mixture);

// Qwen's rule: all but `mlp_only_layers` have experts, if their number is a multiple of `decoder_sparse_step`.
bool is_sparse_in_qwen(const Settings& settings, int64_t layer);

// The next layer: `mixer`, and then the mixture, or if that is null the dense MLP.
void add_layer(std::shared_ptr<const Block> mixer, const MixtureSettings* mixture, const GatedMlpSettings& dense,
               Config& config);

// In place of `dense`, where a mixture is read again only for its sizes and its rule.
GatedMlpSettings outline_of_mlp(const Config& config);

// Adds the keys for the experts and their router, and takes their gates and ups apart.
void describe_in_gguf(const MixtureSettings& mixture, GgufModel& model);

// For the architectures of llama.cpp's whose router always renormalises.
void require_renormalising_in_gguf(const Settings& settings, const MixtureSettings& mixture);

// For those of Qwen's, which have experts in every layer.
void refuse_dense_layers_in_gguf(const Settings& settings, const Config& config);

// For those that read the router's rule from keys, as DeepSeek's does.
void describe_router_in_gguf(const MixtureSettings& mixture, GgufModel& model);

}  // namespace shardtune::model::experts
