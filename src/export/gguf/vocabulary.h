#pragma once

#include "export/gguf/metadata.h"
#include "export/gguf/prompting.h"
#include "export/model_plan.h"

namespace shardtune::exporting::gguf {

// Describes the tokenizer, padded to `rows` tokens, with its chat template and stop tokens, and names the model.
// Throws InputError for one whose rules llama.cpp does not have.
void describe_vocabulary(const ModelPlan& model, const Prompting& prompting, int64_t rows, Metadata& metadata);

}  // namespace shardtune::exporting::gguf
