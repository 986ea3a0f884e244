#pragma once

#include "recipe/key_builder.h"

// The schema table, in the parts that keys.cc joins and sorts by section. A new key is a member of an options struct,
// which gives its default, and one entry in one of them.
namespace shardtune::recipe {

std::vector<Key> data_keys();
std::vector<Key> task_keys();
std::vector<Key> reward_keys();
std::vector<Key> model_keys();
std::vector<Key> report_keys();
std::vector<Key> fault_tolerance_keys();

template <typename T>
Field<T> in(T Recipe::* member) {
  return field(member);
}
template <typename T>
Field<T> in(T data::DataOptions::* member) {
  return field(&Recipe::data, member);
}
template <typename T>
Field<T> in(T TrainOptions::* member) {
  return field(&Recipe::train, member);
}
template <typename T>
Field<T> in(T optim::OptimizerOptions::* member) {
  return field(&Recipe::optimizer, member);
}
template <typename T>
Field<T> in(T model::LoraOptions::* member) {
  return field(&Recipe::lora, member);
}
template <typename T>
Field<T> in(T ParallelOptions::* member) {
  return field(&Recipe::parallel, member);
}
template <typename T>
Field<T> in(T CheckpointOptions::* member) {
  return field(&Recipe::checkpoint, member);
}
template <typename T>
Field<T> in(T FaultToleranceOptions::* member) {
  return field(&Recipe::fault_tolerance, member);
}
template <typename T>
Field<T> in(T model::TuningOptions::* member) {
  return field(&Recipe::tuning, member);
}
template <typename T>
Field<T> in(T objective::ObjectiveOptions::* member) {
  return field(&Recipe::objective, member);
}
template <typename T>
Field<T> in(T EvalOptions::* member) {
  return field(&Recipe::eval, member);
}
template <typename T>
Field<T> in(T ReportOptions::* member) {
  return field(&Recipe::report, member);
}

}  // namespace shardtune::recipe
