// An MLP's gates, and experts of the shape of Granite 3.1 1B-A400M.
#include "trial.h"

namespace shardtune::ops {
namespace {

void add_gates() {
  const auto both = [](Trial& t) { return t.activations(kTokens, 2 * kIntermediate); };
  const auto gating = [=](Trial& t) { return Gating::of_halves(both(t), kIntermediate); };
  const auto one = [](Trial& t) { return t.activations(kTokens, kIntermediate); };
  add_in_each_type(
      "gate", [=](Trial& t) { t.time([&, in = gating(t), out = one(t)] { t.kernels.gate(in, out, Gate::kSilu); }); });
  add_in_each_type("gate_backward", [=](Trial& t) {
    t.time(
        [&, in = gating(t), grad = one(t), out = gating(t)] { t.kernels.gate_backward(in, grad, out, Gate::kSilu); });
  });
  constexpr ClampedGate kClamped{1.702F, 7};
  add_in_each_type("clamped_gate", [=](Trial& t) {
    t.time([&, in = both(t), out = one(t)] { t.kernels.clamped_gate(in, out, kClamped); });
  });
  add_in_each_type("clamped_gate_backward", [=](Trial& t) {
    t.time(
        [&, in = both(t), grad = one(t), out = both(t)] { t.kernels.clamped_gate_backward(in, grad, out, kClamped); });
  });
}

constexpr int64_t kExperts = 32;
constexpr int64_t kChosen = 8;
constexpr int64_t kExpertWidth = 1024;  // Both the hidden width, and that of the gate with its value.
constexpr int64_t kExpertRows = kTokens * kChosen;

// The experts' loads rise evenly, from nearly nothing to twice the mean.
std::vector<int64_t> expert_starts() {
  std::vector<int64_t> starts(kExperts + 1);
  for (int64_t i = 0; i <= kExperts; ++i) starts[i] = kExpertRows * i * i / (kExperts * kExperts);
  return starts;
}

// With an adapter's second factor.
void time_grouped_matmul(Trial& t, bool forward, bool int8) {
  const std::vector<int64_t> starts = expert_starts();
  const Matrix factors =
      forward ? t.activations(kExperts * kExpertWidth, kRank) : t.activations(kExperts * kRank, kExpertWidth);
  const GroupedMatmul call{.groups = {starts},
                           .in = t.activations(kExpertRows, kExpertWidth),
                           .weights = {t.random(kExperts * kExpertWidth, kExpertWidth, DType::kBF16), forward},
                           .out = t.activations(kExpertRows, kExpertWidth),
                           .int8 = int8,
                           .thin = t.activations(kExpertRows, kRank),
                           .thin_weights = {factors, forward}};
  t.time([&] { t.kernels.grouped_matmul(call); }, 2 * call.out.size() * (kExpertWidth + kRank));
}

Routing routing_call(Trial& t) {
  return {.logits = t.floats(kTokens, kExperts),
          .chosen = t.words(kTokens, kChosen),
          .weights = t.floats(kTokens, kChosen)};
}

void add_experts() {
  for (const bool forward : {true, false}) {
    const std::string name = forward ? "grouped_matmul/forward" : "grouped_matmul/input_gradient";
    add_in_each_type(name, [=](Trial& t) { time_grouped_matmul(t, forward, /*int8=*/false); });
    add(name + "/int8", [=](Trial& t) { time_grouped_matmul(t, forward, /*int8=*/true); });
  }
  for (const auto& [name, shape] : {std::pair{"lora_a", std::array{kRank, kExpertWidth}},
                                    {"lora_b", {kExpertWidth, kRank}},
                                    {"weight", {kExpertWidth, kExpertWidth}}}) {
    add_in_each_type(std::string("grouped_outer_product/") + name, [rows = shape[0], cols = shape[1]](Trial& t) {
      const std::vector<int64_t> starts = expert_starts();
      t.time([&, a = t.activations(kExpertRows, rows), b = t.activations(kExpertRows, cols),
              out = t.floats(kExperts * rows,
                             cols)] { t.kernels.grouped_outer_product({starts}, a, b, out, Write::kOverwrite, 1); },
             2 * kExpertRows * rows * cols);
    });
  }
  add("route", [](Trial& t) { t.time([&, call = routing_call(t)] { t.kernels.route(call); }); });
  add("route_backward", [](Trial& t) {
    const Routing call = routing_call(t);
    const RoutingGradients grads{.weights = t.floats(kTokens, kChosen), .logits = t.floats(kTokens, kExperts)};
    t.kernels.route(call);
    t.time([&] { t.kernels.route_backward(call, grads); });
  });
}

}  // namespace

void add_mlps() {
  add_gates();
  add_experts();
}

}  // namespace shardtune::ops
