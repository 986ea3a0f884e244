#include "export/gguf/architecture.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "export/tile_stream.h"
#include "model/architecture.h"
#include "model/family.h"
#include "model/gguf_model.h"

namespace shardtune::exporting::gguf {
namespace {

using Shape = std::vector<int64_t>;

model::Settings settings_for_gguf(const fs::path& file) {
  model::Settings settings(file);
  const std::string type = settings.text("model_type");
  const auto is_written = [](std::string_view name) {
    const model::Family* const family = model::find_family(name);
    return family != nullptr && family->describe_gguf != nullptr;
  };
  if (!is_written(type)) {
    std::vector<std::string_view> written = model::model_types();
    std::erase_if(written, std::not_fn(is_written));
    settings.fail("model_type",
                  fmt::format("is {:?}, but GGUF is written only for {}; export a Hugging Face folder, and "
                              "convert that with llama.cpp's own script",
                              type, fmt::join(written, ", ")));
  }
  settings.add_defaults(Json::parse(model::find_family(type)->defaults));
  return settings;
}

// transformers rotates element j of a head with j + size / 2, and some of llama.cpp's architectures with its neighbour.
std::vector<int64_t> interleaved(int64_t outputs, int64_t head) {
  std::vector<int64_t> order;
  for (int64_t i = 0; i < outputs; ++i) order.push_back(i - i % head + i % 2 * (head / 2) + i % head / 2);
  return order;
}

class Describer {
 public:
  Describer(const ModelPlan& model, Metadata& metadata)
      : file_(model.config_folder / "config.json"), settings_(settings_for_gguf(file_)), metadata_(metadata) {
    for (const TensorPlan& tensor : model.tensors) unused_[tensor.info.name] = &tensor;
  }

  Architecture describe() {
    if (unused_.contains(model::kScoreName)) {
      throw InputError(
          "score.weight would be left out, as GGUF is written only for language models; export a Hugging Face folder");
    }
    const model::Config config = model::Config::from(settings_);
    gguf_ = config.family->describe_gguf(settings_, config);
    metadata_.set_text("general.architecture", gguf_.architecture);
    for (const auto& [name, value] : gguf_.keys) set(name, value);
    if (!gguf_.frequency_divisors.empty()) add_frequency_divisors();
    take_tensors(config);
    result_.layers = std::ssize(config.layers);
    set("vocab_size", result_.vocabulary);
    return std::move(result_);
  }

 private:
  void set(const std::string& name, const model::GgufModel::Value& value) {
    const std::string key = gguf_.architecture + "." + name;
    if (const auto* count = std::get_if<int64_t>(&value)) metadata_.set_count(key, *count);
    if (const auto* number = std::get_if<double>(&value)) metadata_.set_number(key, *number);
    if (const auto* text = std::get_if<std::string>(&value)) metadata_.set_text(key, *text);
  }

  void add_frequency_divisors() {
    const weights::TensorInfo info{"rope_freqs.weight", "F32", {std::ssize(gguf_.frequency_divisors)}};
    const auto read = [divisors = gguf_.frequency_divisors](int64_t first_byte, std::span<std::byte> bytes) {
      std::ranges::copy(std::as_bytes(std::span(divisors)).subspan(first_byte, bytes.size()), bytes.begin());
    };
    result_.inputs.push_back({{info, {info, read}}, 1, info.shape[0], {{result_.tensors.size()}}});
    result_.tensors.push_back({info.name, info.shape});
  }

  void take_tensors(const model::Config& config) {
    const std::string head = model::kHeadName;
    std::string embedding = name_as_stored(unused_, config.embedding_module() + ".weight");
    if (unused_.contains(head) && !unused_.contains(embedding)) embedding = head;
    result_.vocabulary = unused_.contains(embedding) ? unused_.at(embedding)->start.rows() : 0;
    take(embedding, "token_embd.weight", {result_.vocabulary, config.hidden});
    // llama.cpp ties the head wherever it is absent.
    const bool tied = !unused_.contains(head) && config.tied;
    for (const model::Module& module : config.layer_modules()) take_module(module);
    take_module(config.final_norm.as_module());
    if (!tied) take(head, "output.weight", {result_.vocabulary, config.hidden});
    for (const auto& [name, tensor] : unused_) {
      const auto ends_it = [&](const std::string& end) { return name.ends_with(end); };
      if (std::ranges::any_of(config.ignored_tensors, ends_it)) continue;
      throw InputError("{} would be left out, as llama.cpp's {} has no place for it; export a Hugging Face folder",
                       name, gguf_.architecture);
    }
  }

  void take_module(const model::Module& module) {
    const bool interleaves = gguf_.interleaves_heads && module.rotated_head > 0;
    const Shape order = interleaves ? interleaved(module.outputs(), module.rotated_head) : Shape();
    Share& weight = take(module.name.path + ".weight", module.name.gguf + ".weight", module.shape);
    weight.rows = order;
    if (module.kind == model::Module::Kind::kTransposedLinear) {
      weight.transposes = true;
      std::ranges::reverse(result_.tensors.back().shape);
    }
    if (module.has_bias)
      take(module.name.path + ".bias", module.name.gguf + ".bias", {module.outputs()}).columns = order;
  }

  Share& take(const std::string& name, std::string new_name, const Shape& shape) {
    const auto found = unused_.find(name_as_stored(unused_, name));
    const bool fits = found != unused_.end() && found->second->info.shape == shape && shape.front() > 0 &&
                      weights::float_type(found->second->info.type);
    if (!fits) {
      throw InputError(
          "{} calls for {} as floats of the shape {}, which the weights do not have; check that the files belong "
          "together",
          file_.string(), name, shape);
    }
    if (shape.back() > kLongestRow)
      throw InputError("{} has the shape {}, which no real model has; use another copy of the model", name, shape);
    const Tensor& tensor = result_.tensors.emplace_back(std::move(new_name), shape);
    result_.inputs.push_back({*found->second, tensor.rows(), tensor.cols(), {{result_.tensors.size() - 1}}});
    unused_.erase(found);
    return result_.inputs.back().shares.front();
  }

  fs::path file_;
  model::Settings settings_;
  Metadata& metadata_;
  model::GgufModel gguf_;
  std::map<std::string, const TensorPlan*> unused_;
  Architecture result_;
};

}  // namespace

Architecture describe_architecture(const ModelPlan& model, Metadata& metadata) {
  return Describer(model, metadata).describe();
}

}  // namespace shardtune::exporting::gguf
