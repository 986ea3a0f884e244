#pragma once

#include <vector>

#include "recipe/foreign/translation.h"

// Other tools' logger keys, as keys of `report`. None is ever refused, since a run can do without its tracker.
namespace shardtune::recipe::foreign {

// Axolotl's and LLaMA-Factory's.
void translate_trainer_trackers(Translation& keys);

// `logger` is metric_logger's class, without its module.
void translate_torchtune_tracker(Translation& keys, const std::string& logger);

void translate_h2o_tracker(Translation& keys);
void translate_deepspeed_tracker(Translation& keys);

}  // namespace shardtune::recipe::foreign
