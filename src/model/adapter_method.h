#pragma once

#include "model/settings_file.h"

namespace shardtune::model {

// Throws InputError unless an adapter_config.json is of LoRA, made on top of the base weights as they are stored.
inline void check_lora_on_unchanged_base(const Settings& settings) {
  if (settings.text("peft_type") != "LORA") settings.fail("peft_type", "is not LORA; use a LoRA adapter");
  const Json start = settings.json().value("init_lora_weights", Json(true));
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    settings.fail("init_lora_weights",
                  fmt::format("is {}, which also changes the base weights; convert the adapter to plain LoRA in PEFT",
                              start.dump()));
  }
}

}  // namespace shardtune::model
