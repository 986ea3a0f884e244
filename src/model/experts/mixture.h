#pragma once

#include <optional>

#include "model/blocks/gated_mlp.h"
#include "model/config.h"

// A mixture of experts. Two blocks at the end of its layer make the experts' input and choose for each token, and then
// each group of experts is a layer of its own, and so a unit. Side values join them. No token is ever dropped.
namespace shardtune::model {

struct MixtureSettings {
  int64_t experts() const { return down.shape.front(); }

  NormModule norm;  // Makes the experts' input from the stream.

  Module router;
  std::optional<NormModule> router_norm;  // Makes the router's input, if that is not the experts'.
  int64_t chosen = 0;                     // How many experts a token takes.
  ops::RoutingRule rule;
  std::optional<Module> choice_bias;
  std::optional<Module> expert_scales;

  Module up;  // Two stacks. An expert's outputs of the first are as in GatedMlpSettings, or else the pairs of `clamp`.
  Module down;
  ops::Gate gate = ops::Gate::kSilu;
  std::optional<ops::ClampedGate> clamp;

  std::optional<GatedMlpSettings> shared;  // An expert that every token takes,
  std::optional<Module> shared_gate;       // times the sigmoid of this one's only output.

  Side sum;  // If given, it receives the routed experts' result in fp32, in place of the stream.
};

// What passes from the router to the groups.
struct MixtureSides {
  Side input;    // [tokens, hidden]
  Side chosen;   // [tokens, k]
  Side weights;  // Likewise.
  Side raised;   // [tokens * k, the outputs of `up`], sorted by expert.
  Side sum;
};

// Completes the config's last layer with the mixture.
void add_mixture(const MixtureSettings& settings, Config& config);

}  // namespace shardtune::model
