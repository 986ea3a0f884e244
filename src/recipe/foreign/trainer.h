#pragma once

#include <vector>

#include "recipe/foreign/mix.h"

// The arguments of transformers' Trainer, on which TRL, Axolotl and LLaMA-Factory build.
namespace shardtune::recipe::foreign {

// The keys that they name differently, each with its tool's default.
struct TrainerKeys {
  Value& batch;  // Of one rank.
  Value& epochs;
  Value& optimizer;
  Value& schedule;
  Value& warmup_ratio;
  int ranks;  // Those that have samples of their own.
  bool has_adapter;
  bool validates;
  Value* generations = nullptr;  // For GRPO, whose batch counts that many completions for each prompt.
};

void translate_trainer(Translation& keys, const TrainerKeys& own);

// train.batch for a step of that many sequences, which with `generations` are completions.
std::string samples_in_step(Translation& keys, int64_t sequences, Value* generations);

// Some of TRL's trainers turn every dropout off.
void translate_lora_dropout(Value& share, bool drops_out);

// For the key that asks for KTO.
void note_kto_estimate(Value& method);

// `rate` is the learning rate of the tensors in `names`.
void translate_second_rate(Value& value, double rate, const Texts& names);
void translate_lora_plus(Translation& keys);

// `size` is a fraction or a number of rows. Returns whether it is above 0.
bool hold_out(Value& size, std::vector<Source>& train);

// For a key that names a chat template which only the other tool has.
void use_own_template(Value& name);

}  // namespace shardtune::recipe::foreign
