#pragma once

#include <string>
#include <vector>

#include "data/dataset.h"
#include "generate/completion_text.h"
#include "model/decoder.h"

namespace shardtune::eval {

// Both without the white space around them.
struct Prediction {
  bool matches() const { return answer == expected; }

  std::string expected;
  std::string answer;
};

// Has the model write each sample's last answer, greedily, from the tokens before it.
std::vector<Prediction> predict_answers(const data::Dataset& samples, const generate::CompletionText& text,
                                        const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels);

}  // namespace shardtune::eval
