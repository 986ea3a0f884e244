#include "export/gguf/architecture.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "export/gguf/rearrangement.h"
#include "export/tile_stream.h"
#include "model/architecture.h"
#include "model/family.h"
#include "model/stored_form.h"

namespace shardtune::exporting::gguf {
namespace {

using model::GgufModel;
using model::GgufPiece;
using model::Module;

void check_is_written(const model::Settings& settings) {
  const auto is_written = [](std::string_view name) {
    const model::Family* family = model::find_family(name);
    if (family != nullptr && !family->text_types.empty()) family = model::find_family(family->text_types.front());
    return family != nullptr && family->describe_gguf != nullptr;
  };
  const std::string type = settings.text("model_type");
  if (is_written(type)) return;
  std::vector<std::string_view> written = model::model_types();
  std::erase_if(written, std::not_fn(is_written));
  settings.fail("model_type", fmt::format("is {:?}, but GGUF is written only for {}; export a Hugging Face folder, and "
                                          "convert that with llama.cpp's own script",
                                          type, fmt::join(written, ", ")));
}

std::vector<int64_t> interleaved(int64_t outputs, int64_t head) {
  std::vector<int64_t> order(outputs);
  for (int64_t i = 0; i < outputs; ++i) order[i] = i - i % head + i % 2 * (head / 2) + i % head / 2;
  return order;
}

class Describer {
 public:
  Describer(const ModelPlan& model, Metadata& metadata)
      : file_(model.config_folder / "config.json"), metadata_(metadata) {
    for (const TensorPlan& tensor : model.tensors) unused_[tensor.info.name] = &tensor;
  }

  Architecture describe() {
    model::Settings settings(file_);
    check_is_written(settings);
    if (unused_.contains(model::kScoreName)) {
      throw InputError(
          "score.weight would be left out, as GGUF is written only for language models; export a Hugging Face folder");
    }
    config_ = model::Config::from(settings);
    settings.add_defaults(Json::parse(config_.family->defaults));
    gguf_ = config_.text_family->describe_gguf(model::text_model_of(settings, *config_.family).first, config_);

    for (const auto& [name, values] : gguf_.constants) add_constant(name, values);
    take_embedding_and_head();
    for (const Module& module : config_.layer_modules()) take_module(module);
    take_module(config_.final_norm.as_module());
    check_rest();

    metadata_.set_text("general.architecture", gguf_.architecture);
    gguf_.keys["vocab_size"] = result_.vocabulary;
    for (const auto& [name, value] : gguf_.keys) set(fmt::format("{}.{}", gguf_.architecture, name), value);
    result_.layers = config_.depth;
    result_.experts = gguf_.keys.contains("expert_count") ? std::get<int64_t>(gguf_.keys.at("expert_count")) : 0;
    result_.counts_as_70b = gguf_.counts_as_70b;
    return std::move(result_);
  }

 private:
  void set(const std::string& key, const GgufModel::Value& value) {
    if (const auto* count = std::get_if<int64_t>(&value)) metadata_.set_count(key, *count);
    if (const auto* number = std::get_if<double>(&value)) metadata_.set_number(key, *number);
    if (const auto* flag = std::get_if<bool>(&value)) metadata_.set_flag(key, *flag);
    if (const auto* text = std::get_if<std::string>(&value)) metadata_.set_text(key, *text);
    if (const auto* counts = std::get_if<std::vector<int32_t>>(&value)) metadata_.set_list(key, *counts);
    if (const auto* flags = std::get_if<std::vector<bool>>(&value)) metadata_.set_flags(key, *flags);
  }

  void add_constant(const std::string& name, const std::vector<float>& values) {
    const weights::TensorInfo info{name, "F32", {std::ssize(values)}};
    const auto read = [values](int64_t first_byte, std::span<std::byte> bytes) {
      std::ranges::copy(std::as_bytes(std::span(values)).subspan(first_byte, bytes.size()), bytes.begin());
    };
    rearrange({.plans = {{info, {info, read}}}, .outputs = std::ssize(values)}, {{name}}, result_);
  }

  void take_embedding_and_head() {
    std::optional<model::StoredForm> embedding = find(config_.embedding_module() + ".weight");
    std::optional<model::StoredForm> head = find(model::kHeadName);
    if (!embedding) embedding = std::exchange(head, std::nullopt);
    const std::string name = embedding ? embedding->names.front() : config_.embedding_module() + ".weight";
    const std::vector<int64_t> stored = embedding ? stored_as(name).info.shape : std::vector<int64_t>();
    result_.vocabulary = stored.empty() ? 0 : stored.front();
    const Module table = Module::linear({}, config_.hidden, result_.vocabulary);
    const StoredModule rows = take_weight(name, table);

    const bool is_tied = !head && config_.tied;
    std::vector<GgufPiece> pieces = {{"token_embd.weight"}};
    if (is_tied && gguf_.head == GgufModel::Head::kNeverTied) pieces.push_back({"output.weight"});
    rearrange(rows, pieces, result_);
    if (is_tied) return;
    const StoredModule own = take_weight(model::kHeadName, table);
    if (gguf_.head != GgufModel::Head::kAlwaysTied) return rearrange(own, {{"output.weight"}}, result_);
    const TensorPlan& first = rows.plans.front();
    const TensorPlan& second = own.plans.front();
    if (first.is_changed() || second.is_changed() || !same_values(first.start, second.start))
      refuse_to_leave_out(model::kHeadName);
  }

  void take_module(const Module& module) {
    // "blk.3.attn_q" is "attn_q" in the layer 3.
    const std::string& whole = module.name.gguf;
    const size_t start = whole.starts_with("blk.") ? whole.find('.', 4) + 1 : 0;
    const std::string name = whole.substr(start);
    std::vector<GgufPiece> pieces = gguf_.pieces.contains(name) ? gguf_.pieces.at(name) : std::vector<GgufPiece>(1);
    if (gguf_.interleaves_heads && module.rotated_head > 0)
      pieces.front().outputs = interleaved(module.outputs(), module.rotated_head);
    const auto add = [&](const StoredModule& stored, const char* ending) {
      std::vector<GgufPiece> named = pieces;
      for (GgufPiece& piece : named)
        piece.name = fmt::format("{}{}{}", whole.substr(0, start), piece.name.empty() ? name : piece.name, ending);
      const size_t first = result_.tensors.size();
      rearrange(stored, named, result_);
      for (Tensor& tensor : std::span(result_.tensors).subspan(first))
        tensor.layer = start > 0 ? std::stoll(whole.substr(4)) : -1;
    };
    add(take_weight(module.weight_name(), module), module.is_lone_tensor() && !module.is_stack() ? "" : ".weight");
    if (!module.has_bias) return;
    if (!gguf_.biases.contains(name)) refuse_to_leave_out(module.bias_name());
    add({.plans = take(module.bias_name(), module.bias_shape()),
         .experts = module.is_stack() ? module.shape.front() : 0,
         .outputs = module.outputs()},
        ".bias");
  }

  StoredModule take_weight(const std::string& name, const Module& module) {
    StoredModule stored{.experts = module.is_stack() ? module.shape.front() : 0,
                        .outputs = module.outputs(),
                        .inputs = module.shape.size() > 1 ? module.inputs() : 0,
                        .is_transposed = module.kind == Module::Kind::kTransposedLinear};
    std::vector<int64_t> shape = module.shape;
    const std::optional<model::StoredForm> whole = find(name);
    if (module.may_be_turned && whole && stored_as(whole->names.front()).info.shape != shape) {
      std::swap(shape[1], shape[2]);
      stored.is_transposed = true;
    }
    stored.is_apart = !whole;
    stored.plans = take(name, shape, module.is_stack() ? &module : nullptr);
    return stored;
  }

  const TensorPlan& stored_as(const std::string& name) const { return *unused_.at(name_as_stored(unused_, name)); }

  std::optional<model::StoredForm> find(const std::string& name, const std::vector<int64_t>& shape = {},
                                        const Module* stack = nullptr) const {
    const auto is_there = [&](const std::string& own) { return unused_.contains(name_as_stored(unused_, own)); };
    return model::StoredForm::find(config_, name, shape, stack, is_there);
  }

  std::vector<TensorPlan> take(const std::string& name, const std::vector<int64_t>& shape,
                               const Module* stack = nullptr) {
    if (shape.back() > kLongestRow)
      throw InputError("{} has the shape {}, which no real model has; use another copy of the model", name, shape);
    const model::StoredForm form = find(name, shape, stack).value_or(model::StoredForm{{name}, shape});
    std::vector<TensorPlan> plans;
    for (const std::string& own : form.names) {
      const auto found = unused_.find(name_as_stored(unused_, own));
      const bool fits = found != unused_.end() && found->second->info.shape == form.shape && shape.front() > 0 &&
                        weights::float_type(found->second->info.type);
      if (!fits) {
        throw InputError(
            "{} calls for {} as floats of the shape {}, which the weights do not have; check that the files belong "
            "together",
            file_.string(), own, form.shape);
      }
      plans.push_back(*found->second);
      unused_.erase(found);
    }
    return plans;
  }

  // Only what the text model does not compute with may be left.
  void check_rest() const {
    const std::vector<std::string> text_layers = config_.spellings(config_.root() + ".layers.");
    std::vector<std::string> left_out;
    for (const auto& [name, tensor] : unused_) {
      const auto ends_it = [&](const std::string& end) { return name.ends_with(end); };
      const auto starts_it = [&](const std::string& start) { return name.starts_with(start); };
      const auto is_in_it = [&](const std::string& part) { return name.find(part) != name.npos; };
      if (std::ranges::any_of(config_.ignored_tensors, ends_it)) continue;
      const bool is_beside_text = config_.is_wrapped() && std::ranges::none_of(text_layers, starts_it);
      if (!is_beside_text && std::ranges::none_of(config_.other_parts, is_in_it)) refuse_to_leave_out(name);
      left_out.push_back(name);
    }
    if (left_out.empty()) return;
    log::summary("Writing the text model alone, without {} such as {}", counted(std::ssize(left_out), "tensor"),
                 left_out.front());
  }

  [[noreturn]] void refuse_to_leave_out(const std::string& name) const {
    throw InputError("{} would be left out, as llama.cpp's {} has no place for it; export a Hugging Face folder", name,
                     gguf_.architecture);
  }

  fs::path file_;
  Metadata& metadata_;
  model::Config config_;
  GgufModel gguf_;
  std::map<std::string, const TensorPlan*> unused_;
  Architecture result_;
};

}  // namespace

Architecture describe_architecture(const ModelPlan& model, Metadata& metadata) {
  return Describer(model, metadata).describe();
}

}  // namespace shardtune::exporting::gguf
