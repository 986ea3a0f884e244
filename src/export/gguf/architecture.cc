#include "export/gguf/architecture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "export/tile_stream.h"
#include "model/config.h"
#include "model/settings_file.h"

namespace shardtune::exporting::gguf {
namespace {

using Shape = std::vector<int64_t>;

struct Family {
  std::string_view model_type;
  std::string_view name;  // In llama.cpp.
  bool interleaves_heads;
  bool normalises_heads;
};
constexpr std::array<Family, 4> kFamilies = {{
    {"llama", "llama", true, false},
    {"mistral", "llama", true, false},
    {"qwen2", "qwen2", false, false},
    {"qwen3", "qwen3", false, true},
}};

const Family& family_of(const model::Settings& config) {
  const std::string type = config.text("model_type");
  const auto* found = std::ranges::find(kFamilies, type, &Family::model_type);
  if (found != kFamilies.end()) return *found;
  config.fail("model_type", fmt::format("is {:?}, but GGUF is written only for llama, mistral, qwen2 and qwen3; export "
                                        "a Hugging Face folder, and convert that with llama.cpp's own script",
                                        type));
}

class Describer {
 public:
  Describer(const ModelPlan& model, Metadata& metadata)
      : file_(model.config_folder / "config.json"), config_(file_), family_(family_of(config_)), metadata_(metadata) {
    for (const TensorPlan& tensor : model.tensors) unused_[tensor.info.name] = &tensor;
  }

  Architecture describe() {
    if (unused_.contains("score.weight")) {
      throw InputError(
          "score.weight would be left out, as GGUF is written only for "
          "language models; export a Hugging Face folder");
    }
    if (config_.text("hidden_act", "silu") != "silu") config_.fail("hidden_act", "is not silu, as llama.cpp needs it");
    if (config_.flag("use_sliding_window", false))
      config_.fail("use_sliding_window", "is set, which llama.cpp ignores");
    if (config_.json().value("layer_types", Json()).dump().find("sliding_attention") != std::string::npos)
      config_.fail("layer_types", "has layers with a sliding window, which llama.cpp ignores in this architecture");
    if (head_ % 2 != 0 || heads_ % key_heads_ != 0 || std::max({hidden_, inner_, heads_ * head_}) > kLongestRow) {
      config_.fail("num_attention_heads", "does not go with the model's other sizes; use another copy of the model");
    }
    // llama.cpp's Llama has no sliding window, and is exact up to its length.
    int64_t context = config_.size("max_position_embeddings", 2048);
    if (family_.model_type == "mistral") {
      const int64_t usual = config_.json().contains("sliding_window") ? context : 4096;
      context = std::min(context, config_.size("sliding_window", usual));
    }

    metadata_.set_text("general.architecture", std::string(family_.name));
    for (const auto& [name, count] :
         std::initializer_list<std::pair<const char*, int64_t>>{{"block_count", layers_},
                                                                {"context_length", context},
                                                                {"embedding_length", hidden_},
                                                                {"feed_forward_length", inner_},
                                                                {"attention.head_count", heads_},
                                                                {"attention.head_count_kv", key_heads_},
                                                                {"attention.key_length", head_},
                                                                {"attention.value_length", head_},
                                                                {"rope.dimension_count", head_}}) {
      metadata_.set_count(key(name), count);
    }
    metadata_.set_number(key("attention.layer_norm_rms_epsilon"), config_.number("rms_norm_eps", 1e-6));
    describe_rope();
    take_tensors();
    metadata_.set_count(key("vocab_size"), result_.vocabulary);
    return std::move(result_);
  }

 private:
  std::string key(std::string_view name) const { return fmt::format("{}.{}", family_.name, name); }

  void describe_rope() {
    const model::Settings rope =
        config_.section(config_.section("rope_scaling").json().empty() ? "rope_parameters" : "rope_scaling");
    const char* type_key = rope.has("rope_type") ? "rope_type" : "type";
    const std::string type = rope.text(type_key, "default");
    const double theta = rope.positive("rope_theta", config_.positive("rope_theta", 10000));
    if (rope.number("partial_rotary_factor", config_.number("partial_rotary_factor", 1)) != 1) {
      config_.fail("partial_rotary_factor", "is not 1; convert a Hugging Face folder with llama.cpp's own script");
    }
    metadata_.set_number(key("rope.freq_base"), theta);
    if (type == "linear") {
      metadata_.set_text(key("rope.scaling.type"), "linear");
      metadata_.set_number(key("rope.scaling.factor"), rope.positive("factor"));
    } else if (type == "llama3" && family_.model_type == "llama") {
      add_frequency_divisors(theta);
    } else if (type != "default") {
      rope.fail(type_key,
                fmt::format("is {:?}, but GGUF is written only for the RoPE types default, linear and llama3; "
                            "convert a Hugging Face folder with llama.cpp's own script",
                            type));
    }
  }

  // llama.cpp has no keys for Llama 3's scaling, and takes what it divides each frequency by as a tensor.
  void add_frequency_divisors(double theta) {
    std::vector<float> divisors = model::Config::read(file_).rope.frequencies;
    for (size_t j = 0; j < divisors.size(); ++j) {
      divisors[j] = static_cast<float>(std::pow(theta, -2.0 * j / head_) / divisors[j]);
    }
    const weights::TensorInfo info{"rope_freqs.weight", "F32", {std::ssize(divisors)}};
    const auto read = [divisors](int64_t first_byte, std::span<std::byte> bytes) {
      std::ranges::copy(std::as_bytes(std::span(divisors)).subspan(first_byte, bytes.size()), bytes.begin());
    };
    result_.tensors.push_back({{info, {info, read}}, info.name});
  }

  void take_tensors() {
    const std::string head = "lm_head.weight";
    const std::string embedding =
        unused_.contains(head) && !unused_.contains("model.embed_tokens.weight") ? head : "model.embed_tokens.weight";
    result_.vocabulary = unused_.contains(embedding) ? unused_.at(embedding)->start.rows() : 0;
    take(embedding, "token_embd.weight", {result_.vocabulary, hidden_});
    // llama.cpp ties the head wherever it is absent.
    const bool tied = !unused_.contains(head) && config_.flag("tie_word_embeddings", false);
    result_.tensors.back().is_head = tied;
    for (int64_t layer = 0; layer < layers_; ++layer) take_layer(layer);
    take("model.norm.weight", "output_norm.weight", {hidden_});
    if (!tied) take(head, "output.weight", {result_.vocabulary, hidden_}).is_head = true;
    for (const auto& [name, tensor] : unused_) {
      if (name.ends_with(".inv_freq")) continue;
      throw InputError("{} would be left out, as llama.cpp's {} has no place for it; export a Hugging Face folder",
                       name, family_.name);
    }
  }

  void take_layer(int64_t layer) {
    const auto module = [&](std::string_view from, std::string_view to, const Shape& shape, bool rotated = false) {
      for (const bool bias : {false, true}) {
        const char* parameter = bias ? "bias" : "weight";
        const std::string name = fmt::format("model.layers.{}.{}.{}", layer, from, parameter);
        if (bias && (shape.size() == 1 || !unused_.contains(name))) continue;
        take(name, fmt::format("blk.{}.{}.{}", layer, to, parameter), bias ? Shape{shape.front()} : shape)
            .interleaved_head = rotated && family_.interleaves_heads ? head_ : 0;
      }
    };
    module("input_layernorm", "attn_norm", {hidden_});
    module("self_attn.q_proj", "attn_q", {heads_ * head_, hidden_}, /*rotated=*/true);
    module("self_attn.k_proj", "attn_k", {key_heads_ * head_, hidden_}, /*rotated=*/true);
    module("self_attn.v_proj", "attn_v", {key_heads_ * head_, hidden_});
    module("self_attn.o_proj", "attn_output", {hidden_, heads_ * head_});
    if (family_.normalises_heads) {
      module("self_attn.q_norm", "attn_q_norm", {head_});
      module("self_attn.k_norm", "attn_k_norm", {head_});
    }
    module("post_attention_layernorm", "ffn_norm", {hidden_});
    module("mlp.gate_proj", "ffn_gate", {inner_, hidden_});
    module("mlp.up_proj", "ffn_up", {inner_, hidden_});
    module("mlp.down_proj", "ffn_down", {hidden_, inner_});
  }

  Tensor& take(const std::string& name, std::string new_name, const Shape& shape) {
    const auto found = unused_.find(name);
    if (found == unused_.end() || found->second->info.shape != shape || shape.front() == 0 ||
        !weights::float_type(found->second->info.type)) {
      throw InputError(
          "{} calls for {} as floats of the shape {}, which the weights do not have; check that the files "
          "belong together",
          file_.string(), name, shape);
    }
    Tensor& tensor = result_.tensors.emplace_back(*found->second);
    tensor.name = std::move(new_name);
    unused_.erase(found);
    return tensor;
  }

  fs::path file_;
  model::Settings config_;
  const Family& family_;
  Metadata& metadata_;
  int64_t layers_ = config_.size("num_hidden_layers");
  int64_t hidden_ = config_.size("hidden_size");
  int64_t inner_ = config_.size("intermediate_size");
  int64_t heads_ = config_.size("num_attention_heads");
  int64_t key_heads_ = config_.size("num_key_value_heads", heads_);
  int64_t head_ = config_.size("head_dim", family_.normalises_heads ? 128 : hidden_ / heads_);
  std::map<std::string, const TensorPlan*> unused_;
  Architecture result_;
};

}  // namespace

Architecture describe_architecture(const ModelPlan& model, Metadata& metadata) {
  return Describer(model, metadata).describe();
}

}  // namespace shardtune::exporting::gguf
