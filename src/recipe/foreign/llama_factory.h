#pragma once

#include "recipe/foreign/translation.h"

namespace shardtune::recipe::foreign {

enum class FactoryStage { kText, kChats, kPairs, kUnpaired };

// Adds what dataset_info.json says of the data sets that the recipe names, as dataset_info.NAME.KEY.
void load_dataset_info(Settings& settings);

void translate_llama_factory(Translation& keys, int ranks);

// Its data sets, template and tokenizer. Returns whether any rows are kept for validation.
bool translate_llama_factory_data(Translation& keys, FactoryStage stage);

// The items of a list, or of a text with commas.
Texts listed_names(const Entry& entry);

}  // namespace shardtune::recipe::foreign
