#pragma once

#include "comm/group.h"
#include "job/engine.h"
#include "job/training_plan.h"

namespace shardtune::job {

// Writes the trained weights as a Hugging Face folder or a PEFT folder, with the tokenizer, chat template and stop
// tokens of the training format. Every rank calls it, and rank 0 writes. The folder appears whole or not at all.
void save_result(const TrainingPlan& plan, const model::Architecture& model, Engine& engine, comm::Group& group,
                 const fs::path& folder);

}  // namespace shardtune::job
