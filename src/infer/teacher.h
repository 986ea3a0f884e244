#pragma once

#include <memory>

#include "plan/second_model.h"

namespace shardtune::infer {

// The teacher that `recipe` scores its model against on `set`, checked and with its weights open. Throws InputError.
std::shared_ptr<const planning::SecondModel> open_teacher(const recipe::Recipe& recipe,
                                                          const planning::ModelSettings& student,
                                                          const data::ChatFormat& format, const data::Dataset& set);

}  // namespace shardtune::infer
