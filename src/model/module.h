#pragma once

#include <cstdint>
#include <string>
#include <vector>

// A model's parameters, as a family describes them.
namespace shardtune::model {

// What a module is called, from its layer on: {"self_attn.q_proj", "attn_q"}.
struct Name {
  std::string path;  // In transformers, once it has loaded the model.
  std::string gguf;  // In llama.cpp, if the family is written as GGUF.
};

// A torch.nn.Module that has a `weight`, and perhaps a `bias` with an element for each output; or else a lone tensor.
struct Module {
  enum class Kind : uint8_t {
    kOther,
    kLinear,           // [outputs, inputs]. Only linear modules are adapted and quantised.
    kTransposedLinear  // [inputs, outputs], as transformers' Conv1D stores it.
  };
  enum class Holder : uint8_t {
    kModule,
    kOwnClass,   // It has a `weight` but is no torch.nn.Linear, so PEFT reaches it through `target_parameters`.
    kParameter,  // The path is that of the tensor itself,
    kBuffer,     // which here is never trained.
  };

  static Module linear(Name name, int64_t inputs, int64_t outputs, bool has_bias = false) {
    return {std::move(name), {outputs, inputs}, has_bias, Kind::kLinear};
  }

  // A linear weight for each expert, in one tensor. Files may instead have, for each expert, the modules `apart`.
  static Module stack(Name name, int64_t experts, int64_t inputs, int64_t outputs, std::vector<std::string> apart) {
    return {.name = std::move(name),
            .shape = {experts, outputs, inputs},
            .kind = Kind::kLinear,
            .holder = Holder::kParameter,
            .stored_apart = std::move(apart)};
  }

  // A few numbers, which stay in fp32.
  static Module vector(Name name, int64_t size, float start, Holder holder = Holder::kParameter) {
    return {.name = std::move(name),
            .shape = {size},
            .start_mean = start,
            .start_spread = 0,
            .holder = holder,
            .keeps_fp32 = true};
  }

  bool is_linear() const { return kind != Kind::kOther; }
  bool is_stack() const { return is_linear() && shape.size() == 3; }
  bool is_lone_tensor() const { return holder == Holder::kParameter || holder == Holder::kBuffer; }
  int64_t outputs() const { return kind == Kind::kTransposedLinear ? shape.back() : shape[is_stack() ? 1 : 0]; }
  int64_t inputs() const { return kind == Kind::kTransposedLinear ? shape[is_stack() ? 1 : 0] : shape.back(); }
  std::string weight_name() const { return is_lone_tensor() ? name.path : name.path + ".weight"; }
  std::string bias_name() const { return name.path + (is_lone_tensor() ? "_bias" : ".bias"); }
  std::vector<int64_t> bias_shape() const {
    return is_stack() ? std::vector{shape[0], outputs()} : std::vector{outputs()};
  }

  Name name;
  std::vector<int64_t> shape;  // Of the weight as transformers has it, with any number of dimensions.
  bool has_bias = false;
  Kind kind = Kind::kOther;
  // From scratch, a weight is start_mean + start_spread * initializer_range * a normal number.
  float start_mean = 0;
  float start_spread = 1;
  int64_t rotated_head = 0;  // If its outputs are heads that RoPE rotates, their size.
  Holder holder = Holder::kModule;
  bool keeps_fp32 = false;
  bool is_router = false;        // Rounding would change its choices, so it is never quantised.
  bool is_usual_target = true;   // Whether `all-linear` adapts it.
  bool takes_adapter = true;     // In PEFT.
  bool has_padding_row = false;  // A table with a row for each token, of which the padding token's starts at zero.
  std::vector<std::string> stored_apart;
  bool may_be_turned = false;  // Whether files may have a stack as [experts, inputs, outputs].
  // A tensor that is too large for one unit is shared among blocks, along its first dimension. A count of 0 is all.
  int64_t first_slice = 0;
  int64_t slices = 0;
};

inline int64_t outputs_of(const std::vector<Module>& group) {
  int64_t outputs = 0;
  for (const Module& module : group) outputs += module.outputs();
  return outputs;
}

struct NormModule {
  enum class Kind : uint8_t {
    kRms,
    kRmsFromOne,       // With the gains 1 + weight.
    kRmsWithoutGains,  // And so with no name.
    kLayerNorm,        // With a bias.
  };

  Module as_module() const {
    return {.name = name,
            .shape = {width},
            .has_bias = kind == Kind::kLayerNorm,
            .start_mean = kind == Kind::kRmsFromOne ? 0.0F : 1.0F,
            .start_spread = 0,
            .holder = holder};
  }

  Name name;
  int64_t width = 0;
  float eps = 0;
  Kind kind = Kind::kRms;
  Module::Holder holder = Module::Holder::kModule;
};

}  // namespace shardtune::model
