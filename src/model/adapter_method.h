#pragma once

#include <algorithm>
#include <array>

#include "model/settings_file.h"

namespace shardtune::model {

inline bool is_set(const Json& value) { return !value.empty() && value != false; }

// PEFT names each variant of LoRA with a key of these forms, so one that is newer than this code is refused too.
inline bool names_other_method(const std::string& key) {
  constexpr std::array kHarmless = {"use_rslora",   "use_dora",       "eva_config",    "corda_config",
                                    "loftq_config", "lora_ga_config", "runtime_config"};
  constexpr std::array kOthers = {"layer_replication", "alora_invocation_tokens"};
  if (std::ranges::count(kHarmless, key) > 0) return false;
  return key.starts_with("use_") || key.ends_with("_config") || std::ranges::count(kOthers, key) > 0;
}

// Throws InputError unless an adapter_config.json is of LoRA, made on top of the base weights as they are stored.
inline void check_lora_on_unchanged_base(const Settings& settings) {
  if (settings.text("peft_type") != "LORA") settings.fail("peft_type", "is not LORA; use a LoRA adapter");
  const Json start = settings.json().value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "mica" && start != "orthogonal") {
    settings.fail("init_lora_weights",
                  fmt::format("is {}, which also changes the base weights; convert the adapter to plain LoRA in PEFT",
                              start.dump()));
  }
}

}  // namespace shardtune::model
