#include "publish/export_inputs.h"

#include "base/log.h"
#include "comparison/summary.h"
#include "export/model_card.h"
#include "export/model_folder.h"
#include "hub/names.h"
#include "run/model_digest.h"
#include "run/past_run.h"
#include "run/run_folder.h"
#include "weights/model_index.h"
#include "weights/pickle.h"

namespace shardtune::publish {
namespace {

using exporting::ModelInputs;
using exporting::SavedTypes;
using exporting::Source;

constexpr const char* kCard = "README.md";

hub::ModelSource locate(const std::string& name, const std::string& revision = "main") {
  std::error_code unreadable;
  if (weights::has_pickle_extension(name) && fs::is_regular_file(name, unreadable)) weights::refuse_pickle(name);
  if (fs::exists(fs::path(name) / exporting::kUnfinishedFile, unreadable)) {
    throw InputError("{} is unfinished; repeat the command that began it", name);
  }
  return hub::ModelSource(name, revision);
}

// What a cached model can be exported without.
void fetch_extras(const hub::ModelSource& source, bool (*wanted)(const std::string&)) {
  try {
    source.fetch_matching(wanted);
  } catch (const std::runtime_error& error) {
    log::warn("going on without the licence and other extras of {}: {}", source.name(), error.what());
  }
}

void fetch_model(const hub::ModelSource& source, bool with_weights) {
  source.fetch_settings();
  if (with_weights) source.fetch_weights();
  fetch_extras(source, [](const std::string& file) { return file == kCard || exporting::is_companion(file); });
}

Source named(Source opened, const hub::ModelSource& source) {
  opened.name = source.name();
  opened.on_hub = !source.commit().empty();
  return opened;
}

// Some trainers leave a config.json beside an adapter, and some the adapter beside its merged model.
bool holds_adapter(const hub::ModelSource& source) {
  const fs::path& folder = source.folder();
  bool has_weights = fs::exists(folder / weights::kSingleFile) || fs::exists(folder / weights::kIndexFile);
  source.fetch_matching([&](const std::string& file) {
    has_weights |= weights::is_model_file(file);
    return file == model::kAdapterConfigFile;
  });
  return fs::exists(folder / model::kAdapterConfigFile) && !has_weights;
}

Source open_model(const hub::ModelSource& source) {
  if (source.commit().empty() && holds_adapter(source)) {
    throw InputError("{} holds an adapter, not a model; the order is BASE ADAPTER OUT", source.name());
  }
  fetch_model(source, /*with_weights=*/true);
  return named(Source::open_model(source.folder()), source);
}

Source open_adapter(const hub::ModelSource& source) {
  source.fetch_matching([](const std::string& file) {
    return file == model::kAdapterConfigFile || file == model::kAdapterWeightsFile || exporting::is_companion(file);
  });
  return named(Source::open_adapter(source.folder()), source);
}

// The base that was given, or else the recorded one. A folder that is gone is not looked for on the Hub.
hub::ModelSource locate_base(const std::string& given, const model::AdapterBase& recorded, bool may_be_on_hub,
                             const std::string& owner) {
  const bool is_recorded = given.empty() || given == recorded.name;
  if (given.empty() && !may_be_on_hub && !fs::is_directory(recorded.name)) {
    throw InputError("the base model of {} is not at \"{}\"; say where it is with --base", owner, recorded.name);
  }
  return locate(is_recorded ? recorded.name : given,
                is_recorded && !recorded.revision.empty() ? recorded.revision : "main");
}

ModelInputs open_peft_folder(const hub::ModelSource& source, const std::string& base) {
  Source adapter = open_adapter(source);
  const model::AdapterBase recorded = model::AdapterBase::read(adapter.folder);
  const hub::ModelSource found = locate_base(base, recorded, hub::is_repo_id(recorded.name), adapter.name);
  Source opened = open_model(found);
  run::check_adapter_base(adapter.folder, found.folder(), found.name());
  // Other trainers record only the base's name, and a copy may go by any.
  const bool is_its_base = fs::exists(adapter.folder / model::kBaseDigestFile);
  if (!is_its_base && !recorded.name.empty() &&
      exporting::short_name(recorded.name) != exporting::short_name(found.name())) {
    log::warn("{} was made for {:?}; make sure that {} is the same model", adapter.name, recorded.name, found.name());
  }
  const std::string evaluation = is_its_base ? comparison::card_section(adapter.folder) : "";
  return {.base = std::move(opened), .adapter = std::move(adapter), .evaluation = evaluation};
}

ops::DType saved_type(const recipe::Recipe& recipe) {
  if (recipe.train.save_dtype == recipe::SaveType::kBf16) return ops::DType::kBF16;
  return recipe.train.save_dtype == recipe::SaveType::kFp16 ? ops::DType::kF16 : ops::DType::kF32;
}

// A finished model needs no base, so of that only what is at hand is used.
exporting::Origin origin_of(const run::PastRun& run) {
  const recipe::Recipe& recipe = run.recipe();
  if (!run.base_is_on_hub()) return {recipe.model, false, recipe.model};
  try {
    const hub::ModelSource source(recipe.model, recipe.revision);
    fetch_extras(source, [](const std::string& file) { return file == kCard || exporting::is_licence(file); });
    return {recipe.model, true, source.folder()};
  } catch (const std::runtime_error&) {
    return {recipe.model, true};
  }
}

[[noreturn]] void refuse_base(const std::string& name) {
  throw InputError("{} is a whole model, which takes no base; leave out --base", name);
}

ModelInputs open_run(const run::PastRun& run, const std::string& name, const std::string& base) {
  const recipe::Recipe& recipe = run.recipe();
  const std::optional<fs::path>& result = run.result();
  ModelInputs inputs{.facts = {{"Training", run.summary()}}};
  if (result) {
    inputs.default_system = run.fingerprint().system_text_to_add;
    inputs.evaluation = comparison::card_section(*result);
  }
  if (result && !run.trained_adapter()) {
    if (!base.empty()) refuse_base(name);
    inputs.base = run.open_result();
    inputs.saved_types = SavedTypes::like(Source::open_model(*result), saved_type(recipe));
    inputs.origin = origin_of(run);
    return inputs;
  }

  model::AdapterBase recorded{recipe.model, recipe.revision};
  // A result has its base's whole path, which still holds after the run has been moved.
  if (result && !run.base_is_on_hub() && !fs::is_directory(recorded.name)) recorded = model::AdapterBase::read(*result);
  const hub::ModelSource found = locate_base(base, recorded, run.base_is_on_hub(), name);
  if (run.trained_adapter()) {
    inputs.base = open_model(found);
    run.check_base(found.folder());
    inputs.adapter = result ? Source::open_adapter(*result) : run.open_checkpoint(found);
    return inputs;
  }
  fetch_model(found, /*with_weights=*/!recipe.train.from_scratch);
  run.check_base(found.folder());
  inputs.base = run.open_checkpoint(found);
  inputs.origin = {found.name(), !found.commit().empty(), found.folder()};
  inputs.saved_types = SavedTypes::like(recipe.train.from_scratch ? inputs.base : Source::open_model(found.folder()),
                                        saved_type(recipe));
  return inputs;
}

}  // namespace

ModelInputs open_for_export(const std::string& name, const std::string& base) {
  if (const fs::path run = run::furthest_local_replica(name); run::PastRun::is_at(run))
    return open_run(run::PastRun(run), name, base);
  const hub::ModelSource source = locate(name);
  if (holds_adapter(source)) return open_peft_folder(source, base);
  if (!base.empty()) refuse_base(name);
  return {.base = open_model(source), .evaluation = comparison::card_section(source.folder())};
}

ModelInputs open_for_merge(const std::string& adapter, const std::string& base) {
  if (base.empty()) throw InputError("the base's name is empty; name a model folder or a Hub id");
  const fs::path folder = run::furthest_local_replica(adapter);
  if (!run::PastRun::is_at(folder)) return open_peft_folder(locate(adapter), base);
  const run::PastRun run(folder);
  if (!run.trained_adapter()) {
    throw InputError("{} trained all weights, so there is nothing to merge; use `shardtune export`", adapter);
  }
  return open_run(run, adapter, base);
}

Source open_adapter_of_run(const std::string& name, const std::string& base) {
  const fs::path folder = run::furthest_local_replica(name);
  if (!run::PastRun::is_at(folder)) throw InputError("{} is no run or checkpoint, which --format peft takes", name);
  const run::PastRun run(folder);
  if (!run.trained_adapter()) {
    throw InputError("{} trained all weights, so it has no adapter; leave out --format peft", name);
  }
  if (!run.result()) return open_run(run, name, base).adapter.value_or(Source());
  if (!base.empty()) throw InputError("the adapter of {} is saved, and needs no base; leave out --base", name);
  return Source::open_adapter(run.result().value_or(""));
}

}  // namespace shardtune::publish
