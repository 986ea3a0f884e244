// Python functions with TRL's signature. Each is called once for a group, by the Python that started this program, or
// by one that is started to import them. python/shardtune/_reward_calls.py has the other side, and the messages.
#include "base/caller.h"
#include "base/environment.h"
#include "reward/program.h"

namespace shardtune::reward {
namespace {

Json request_for(const Slot& slot, const PromptGroup& group) {
  Json texts = Json::array();
  Json ids = Json::array();
  for (const Completion& completion : group.completions) {
    texts.push_back(completion.text);
    ids.push_back(Json(completion.ids));
  }
  const TrainerState& state = group.state;
  return {{"kind", "reward"},
          {"name", slot.entry.name},
          {"where", slot.entry.where},
          {"prompt", group.prompt.prompt},
          {"completions", texts},
          {"completion_ids", ids},
          {"row", group.prompt.row},
          {"state", {{"global_step", state.steps_done}, {"max_steps", state.steps}, {"epoch", state.epochs_done}}}};
}

void take_reply(const Slot& slot, const Json& reply, PromptGroup& group) {
  if (reply.contains("error"))
    group.fail(slot.name, reply.at("error").get<std::string>(), reply.at("fix").get<std::string>());
  for (size_t i = 0; i < group.completions.size(); ++i) {
    const Json& value = reply.at("values").at(i);
    group.set(slot, i, value.is_null() ? std::nullopt : std::optional(value.get<double>()));
    for (const auto& column : reply.at("extra").items()) group.note(i, column.key(), column.value().at(i));
  }
  for (const Json& metric : reply.at("metrics")) group.log(metric.at(0), metric.at(1));
}

class FunctionsSource : public Source {
 public:
  FunctionsSource(std::vector<Slot> slots, const objective::RewardOptions& options)
      : slots_(std::move(slots)), timeout_ms_(options.timeout_ms) {}

  void score(std::span<PromptGroup* const> groups, const std::stop_token& ending) final {
    for (PromptGroup* group : groups) {
      for (const Slot& slot : slots_) {
        if (ending.stop_requested()) return;
        Patience patience(timeout_ms_ * std::ssize(group->completions), ending);
        try {
          take_reply(slot, ask(request_for(slot, *group), patience), *group);
        } catch (const Program::Trouble& trouble) {
          const bool is_slow = trouble.kind == Program::Trouble::Kind::kSilent;
          group->fail(slot.name, is_slow ? trouble.what() : fmt::format("lost its Python, which {}", trouble.what()),
                      is_slow ? "mend the function, or raise objective.reward_timeout" : "mend the function");
        } catch (const Json::exception& error) {
          group->fail(slot.name, fmt::format("gave a malformed reply ({})", json_error_text(error)),
                      "mend the function");
        }
      }
    }
  }

 private:
  // Throws Program::Trouble.
  virtual Json ask(const Json& request, Patience& patience) = 0;

  std::vector<Slot> slots_;
  int64_t timeout_ms_;
};

class PassedFunctions final : public FunctionsSource {
 public:
  using FunctionsSource::FunctionsSource;

 private:
  Json ask(const Json& request, Patience& patience) override {
    const std::optional<Json> reply = Caller::get().ask(request, [&] { return patience.lasts(); });
    if (reply) return *reply;
    if (patience.lasts()) throw Program::Trouble(Program::Trouble::Kind::kEnded, "has left");
    throw Program::Trouble(Program::Trouble::Kind::kSilent, fmt::format("gave no answer in {}s", patience.seconds()));
  }
};

// Python's -c would let any file in the current folder stand in for a module of its library.
constexpr std::string_view kWithoutCurrentFolder = "import sys; sys.path[:] = filter(None, sys.path); ";

std::vector<std::string> server_arguments(const std::vector<Slot>& slots) {
  std::vector<std::string> argv = {environment_variable("SHARDTUNE_PYTHON").value_or("python3"), "-c",
                                   std::string(kWithoutCurrentFolder).append(kFunctionServer)};
  for (const Slot& slot : slots) argv.push_back(slot.entry.where);
  return argv;
}

class ImportedFunctions final : public FunctionsSource {
 public:
  ImportedFunctions(const std::vector<Slot>& slots, const objective::ObjectiveOptions& objective)
      : FunctionsSource(slots, objective.rewards),
        python_(server_arguments(slots), "set SHARDTUNE_PYTHON to the Python that is to run the rewards") {
    // An import may load a model, and so has as long as a group.
    for (const Slot& slot : slots) find(slot, objective.rewards.timeout_ms * objective.completions());
  }

 private:
  void find(const Slot& slot, int64_t timeout_ms) {
    const auto refusal = [&](std::string_view cause, std::string_view fix) {
      return InputError("objective.reward: '{}' {}; {}", slot.entry.name, cause, fix);
    };
    Patience patience(timeout_ms, {});
    try {
      const Json reply = ask({{"kind", "find"}, {"name", slot.entry.name}, {"where", slot.entry.where}}, patience);
      if (reply.contains("error"))
        throw refusal(reply.at("error").get<std::string>(), reply.at("fix").get<std::string>());
    } catch (const Program::Trouble& trouble) {
      const bool is_slow = trouble.kind == Program::Trouble::Kind::kSilent;
      throw refusal(
          fmt::format("could not be imported, as its Python {}", trouble.what()),
          is_slow ? "mend its file, or raise objective.reward_timeout" : "mend its file, or set SHARDTUNE_PYTHON");
    } catch (const Json::exception&) {
      throw refusal("could not be imported, as its Python printed something else than a reply", "set SHARDTUNE_PYTHON");
    }
  }

  Json ask(const Json& request, Patience& patience) override {
    Json reply;
    python_.exchange(json_line(request), patience, [&](std::string_view line) { reply = Json::parse(line); });
    return reply;
  }

  Program python_;
};

}  // namespace

std::unique_ptr<Source> passed_functions_source(std::vector<Slot> slots, const objective::RewardOptions& options) {
  return std::make_unique<PassedFunctions>(std::move(slots), options);
}

std::unique_ptr<Source> imported_functions_source(const std::vector<Slot>& slots,
                                                  const objective::ObjectiveOptions& objective) {
  return std::make_unique<ImportedFunctions>(slots, objective);
}

}  // namespace shardtune::reward
