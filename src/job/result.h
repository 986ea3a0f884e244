#pragma once

#include "comm/group.h"
#include "job/engine.h"
#include "job/prepared_run.h"

namespace shardtune::job {

// Reads the settings files that the result will be made from, so that a bad one shows before step 1.
void check_result_can_be_described(const TrainingInputs& inputs);

// Writes the trained weights as a Hugging Face folder or a PEFT folder, with the tokenizer, chat template and stop
// tokens of the training format. Every rank calls it, and rank 0 writes. The folder appears whole or not at all.
void save_result(const PreparedRun& run, Engine& engine, comm::Group& group);

}  // namespace shardtune::job
