#pragma once

#include "recipe/foreign/translation.h"

// Keys of other tools that any recipe may have beside its own.
namespace shardtune::recipe::foreign {

// Whether `path` is one of NeMo's and Megatron's keys, bare or under `model.` or `ddp.`, or under `deepspeed`.
bool is_sharding_key(std::string_view path);

void translate_megatron(Translation& keys);

// Replaces `deepspeed: FILE.json` by the file's keys.
void load_deepspeed_file(Settings& settings);
void translate_deepspeed(Translation& keys, int ranks);

}  // namespace shardtune::recipe::foreign
