#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/json_fwd.h"
#include "infer/decoding.h"
#include "infer/inference.h"

// A model with a head for classes or numbers.
namespace shardtune::infer {

// Gives an object for each text, as in eval's predictions: its `answer`, which is a class, a number or a list of
// either, and for classes their `probabilities`.
using Labeller = std::function<std::vector<Json>(std::span<const std::span<const int32_t>> texts)>;

// Reads the weights, and then runs `work`. `longest` is the most tokens in a text.
void with_labeller(const ModelInUse& model, const planning::ModelSettings& settings, int64_t longest,
                   const std::function<void(const Labeller&)>& work);

// The `answer` of one of those objects, with commas between several.
std::string label_as_text(const Json& label);

bool was_trained_on_chats(const ModelInUse& model);

void warn_of_flags_for_text(const ModelInUse& model, Decoding decoding);

}  // namespace shardtune::infer
