#include "model/families/rope_settings.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/log.h"

namespace shardtune::model {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

const char* type_key(const Settings& rope) { return rope.has("rope_type") ? "rope_type" : "type"; }

// The frequencies for one object of RoPE settings. They are fp32 from the start, as when the model was trained.
class RopeReader {
 public:
  RopeReader(const Settings& model, const Settings& rope, const Config& config, int64_t head_dim, double default_theta,
             const RopeVariants& variants = {})
      : rope_(rope),
        config_(config),
        head_dim_(head_dim),
        variants_(variants),
        theta_(static_cast<float>(rope.positive("rope_theta", default_theta))) {
    const std::string key = "original_max_position_embeddings";
    original_positions_ = model.size(key, rope.size(key, config.max_positions));
    const bool is_proportional = rope.text(type_key(rope), "default") == "proportional";
    const int64_t width = is_proportional ? head_dim : rotated_width(model);
    for (int64_t j = 0; j < width; j += 2) {
      result_.frequencies.push_back(1 / std::pow(theta_, static_cast<float>(j) / static_cast<float>(width)));
    }
  }

  std::shared_ptr<const Rope> read() && {
    const char* key = type_key(rope_);
    const std::string type = rope_.text(key, "default");
    if (type == "linear") {
      for (float& frequency : result_.frequencies) frequency /= static_cast<float>(rope_.positive("factor"));
    } else if (type == "llama3") {
      scale_as_llama3();
    } else if (type == "longrope" || (variants_.old_names_of_longrope && (type == "su" || type == "yarn"))) {
      scale_as_longrope();
    } else if (type == "yarn") {
      scale_as_yarn();
    } else if (type == "proportional") {
      scale_as_proportional();
    } else if (type != "default" && !(type == "mrope" && variants_.multimodal)) {
      rope_.fail(
          key, fmt::format(
                   "is \"{}\"; use a model whose RoPE type is default, linear, llama3, yarn, longrope or proportional",
                   type));
    }
    return std::make_shared<const Rope>(std::move(result_));
  }

 private:
  int64_t rotated_width(const Settings& model) const {
    const char* key = "partial_rotary_factor";
    const Settings& place = rope_.has(key) ? rope_ : model;
    const double share = place.number(key, 1);
    if (share != 1 && !variants_.partial) place.fail(key, "is not 1; use a model that rotates whole heads");
    const auto width = static_cast<int64_t>(static_cast<double>(head_dim_) * std::min(share, 1.0));
    if (share > 1 || width == 0 || width % 2 != 0) {
      place.fail(key, fmt::format("must leave an even number of a head's {} elements to rotate", head_dim_));
    }
    return width;
  }

  double stretch() const {
    return rope_.positive("factor",
                          static_cast<double>(config_.max_positions) / static_cast<double>(original_positions_));
  }

  // Long wavelengths are stretched by the factor, short ones are kept, and those between are blended.
  void scale_as_llama3() {
    const double low = rope_.positive("low_freq_factor");
    const double high = rope_.positive("high_freq_factor");
    if (high < low) rope_.fail("high_freq_factor", "must not be below `low_freq_factor`");
    for (float& frequency : result_.frequencies) {
      const double turns = static_cast<double>(original_positions_) * frequency / kTurn;
      const double kept = turns >= high ? 1 : std::max(0.0, (turns - low) / (high - low));
      frequency = static_cast<float>(kept * frequency + (1 - kept) * frequency / rope_.positive("factor"));
    }
  }

  // The same idea, with the blend linear in the pair's index.
  void scale_as_yarn() {
    if (theta_ <= 1) rope_.fail("rope_theta", "must be above 1 for yarn");
    const double factor = stretch();
    const auto pairs = static_cast<double>(result_.frequencies.size());
    const auto pair_that_turns = [&](const char* key, double usual) {
      const double turns = rope_.number(key, 0) > 0 ? rope_.number(key) : usual;
      return pairs * std::log(static_cast<double>(original_positions_) / (turns * kTurn)) / std::log(double{theta_});
    };
    const bool whole = rope_.flag("truncate", true);
    const double fast = pair_that_turns("beta_fast", 32);
    const double slow = pair_that_turns("beta_slow", 1);
    const double low = std::max(whole ? std::floor(fast) : fast, 0.0);
    const double high = std::min(whole ? std::ceil(slow) : slow, 2 * pairs - 1);
    for (double j = 0; float& frequency : result_.frequencies) {
      const double stretched = std::clamp((j++ - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
      frequency = static_cast<float>((1 - stretched) * frequency + stretched * frequency / factor);
    }

    const auto gain = [&](double weight) { return 1 + 0.1 * weight * std::log(std::max(factor, 1.0)); };
    const double above = rope_.number("mscale", 0);
    const double below = rope_.number("mscale_all_dim", 0);
    set_gain(above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
  }

  // The frequencies are those of a whole head, of which only the highest turn.
  void scale_as_proportional() {
    const double turning = std::floor(rope_.number("partial_rotary_factor", 1) * static_cast<double>(head_dim_) / 2);
    for (double j = 0; float& frequency : result_.frequencies)
      frequency = j++ < turning ? frequency / static_cast<float>(rope_.positive("factor", 1)) : 0;
  }

  void scale_as_longrope() {
    result_.long_frequencies = divided_by("long_factor");
    result_.frequencies = divided_by("short_factor");
    result_.long_from = original_positions_ + 1;
    const double factor = stretch();
    const auto positions = static_cast<double>(std::max<int64_t>(original_positions_, 2));
    set_gain(factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(positions)) : 1);
  }

  std::vector<float> divided_by(const char* key) const {
    std::vector<float> frequencies = result_.frequencies;
    const Json divisors = rope_.json().value(key, Json());
    const auto is_positive = [](const Json& value) { return value.is_number() && value.get<float>() > 0; };
    if (!divisors.is_array() || divisors.size() != frequencies.size() || !std::ranges::all_of(divisors, is_positive)) {
      rope_.fail(key, fmt::format("must be a list of {} numbers above 0", frequencies.size()));
    }
    for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] /= divisors[j].get<float>();
    return frequencies;
  }

  void set_gain(double usual) { result_.gain = static_cast<float>(rope_.positive("attention_factor", usual)); }

  const Settings& rope_;
  const Config& config_;
  int64_t head_dim_;
  RopeVariants variants_;
  float theta_;
  int64_t original_positions_ = 0;
  Rope result_;
};

bool is_keyed_by_layer_type(const Settings& parameters) {
  return parameters.has("full_attention") || parameters.has("sliding_attention");
}

void check_keying(const Settings& settings, const Config& config, bool wanted) {
  const Settings parameters = settings.section("rope_parameters");
  if (parameters.json().empty() || is_keyed_by_layer_type(parameters) == wanted) return;
  settings.fail("rope_parameters", fmt::format("must {}be keyed by layer type in a model of the type {}",
                                               wanted ? "" : "not ", config.family->model_type));
}

// The settings of the layers without a window, and the theta that serves unless they have their own.
std::pair<Settings, double> main_rope(const Settings& settings) {
  const Settings scaling = settings.section("rope_scaling");
  Settings parameters = settings.section("rope_parameters");
  double theta = settings.positive("rope_theta", 10000);
  if (is_keyed_by_layer_type(parameters)) {
    parameters = parameters.section("full_attention");
    theta = parameters.positive("rope_theta", theta);
  }
  return {scaling.json().empty() ? parameters : scaling, theta};
}

int64_t original_length(const Settings& settings, const Settings& rope, const Config& config) {
  const char* const key = "original_max_position_embeddings";
  return settings.size(key, rope.size(key, config.max_positions));
}

// llama.cpp reads only the factor, the original length and a change to the usual gain.
void describe_yarn(const Settings& rope, double gain, GgufModel& model) {
  for (const auto& [key, usual] : {std::pair{"beta_fast", 32.0}, {"beta_slow", 1.0}}) {
    if (rope.number(key, usual) != usual) rope.fail(key, "is not YaRN's usual, which llama.cpp assumes");
  }
  const double factor = rope.positive("factor");
  if (factor < 1) rope.fail("factor", "is below 1, which llama.cpp's YaRN does not expect");
  model.keys["rope.scaling.type"] = "yarn";
  model.keys["rope.scaling.factor"] = factor;
  const double change = gain / (1 + 0.1 * std::log(factor));
  if (std::abs(change - 1) > 1e-6) model.keys["rope.scaling.attn_factor"] = change;
}

}  // namespace

std::shared_ptr<const Rope> read_rope(const Settings& settings, const Config& config, int64_t head_dim,
                                      const RopeVariants& variants) {
  check_keying(settings, config, /*wanted=*/false);
  const auto [rope, theta] = main_rope(settings);
  return RopeReader(settings, rope, config, head_dim, theta, variants).read();
}

RopeByLayerType read_rope_by_layer_type(const Settings& settings, const Config& config, int64_t head_dim,
                                        double sliding_theta) {
  check_keying(settings, config, /*wanted=*/true);
  const auto [full, theta] = main_rope(settings);
  const Settings sliding = settings.section("rope_parameters").section("sliding_attention");
  return {RopeReader(settings, full, config, head_dim, theta).read(),
          RopeReader(settings, sliding, config, head_dim, sliding_theta).read()};
}

Settings rope_section(const Settings& settings) { return main_rope(settings).first; }

std::shared_ptr<const Rope> read_rope_of(const Settings& settings, const Config& config, const std::string& layer_type,
                                         int64_t head_dim) {
  const Settings rope = settings.section("rope_parameters").section(layer_type);
  return RopeReader(settings, rope, config, head_dim, rope.positive("rope_theta")).read();
}

double sliding_theta_in_gguf(const Settings& settings, double usual) {
  const Settings rope = settings.section("rope_parameters").section("sliding_attention");
  if (rope.text(type_key(rope), "default") != "default")
    rope.fail(type_key(rope), "is not default, but llama.cpp never scales the sliding layers");
  return rope.positive("rope_theta", usual);
}

std::vector<float> frequency_divisors(const std::vector<float>& frequencies, double theta) {
  constexpr double kStandstill = 1e30;
  std::vector<float> divisors;
  for (const float frequency : frequencies) {
    const double own = std::pow(theta, -static_cast<double>(divisors.size()) / static_cast<double>(frequencies.size()));
    divisors.push_back(static_cast<float>(frequency > 0 ? own / frequency : kStandstill));
  }
  return divisors;
}

double describe_rope_in_gguf(const Settings& settings, const Config& config, const GgufScalings& scalings,
                             GgufModel& model) {
  const auto [rope, usual_theta] = main_rope(settings);
  const std::string type = rope.text(type_key(rope), "default");
  const double theta = rope.positive("rope_theta", usual_theta);
  // The family has refused the variants that it does not have.
  const RopeVariants variants{.partial = true, .old_names_of_longrope = scalings.longrope, .multimodal = true};
  auto& width = std::get<int64_t>(model.keys.at("rope.dimension_count"));
  const std::shared_ptr<const Rope> own = RopeReader(settings, rope, config, width, theta, variants).read();
  width = 2 * std::ssize(own->frequencies);
  model.keys["rope.freq_base"] = theta;
  if (type == "linear") {
    model.keys["rope.scaling.type"] = "linear";
    model.keys["rope.scaling.factor"] = rope.positive("factor");
  } else if (type == "llama3" && scalings.llama3) {
    model.constants["rope_freqs.weight"] = frequency_divisors(own->frequencies, theta);
  } else if (own->long_from > 0 && scalings.longrope) {
    model.constants["rope_factors_short.weight"] = frequency_divisors(own->frequencies, theta);
    model.constants["rope_factors_long.weight"] = frequency_divisors(own->long_frequencies, theta);
    model.keys["rope.scaling.attn_factor"] = own->gain;
    model.keys["rope.scaling.original_context_length"] = original_length(settings, rope, config);
  } else if (type == "yarn" && scalings.yarn) {
    if (!rope.flag("truncate", true)) {
      if (!scalings.untruncated_yarn) rope.fail("truncate", "is false, which llama.cpp ignores");
      log::warn("llama.cpp ignores YaRN's `truncate: false`, so its answers may differ from those of transformers");
    }
    describe_yarn(rope, own->gain, model);
    model.keys["rope.scaling.original_context_length"] = original_length(settings, rope, config);
  } else if (type != "default" && type != "mrope") {
    rope.fail(type_key(rope), fmt::format("is {:?}, which GGUF is not written with for the type {}; convert a Hugging "
                                          "Face folder with llama.cpp's own script",
                                          type, config.family->model_type));
  }
  return theta;
}

}  // namespace shardtune::model
