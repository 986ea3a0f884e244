#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "comparison/findings.h"
#include "infer/scoring.h"
#include "unit/owned_sequence.h"

namespace shardtune::comparison {

// A run's model and its rival, on some rows of a set.
struct Contest {
  struct Setting {
    const infer::ModelInUse& tuned;
    const planning::ModelSettings& settings;  // Of `tuned`, like the next.
    const data::ChatFormat& format;
    const infer::ScoredSet& scored;
    const data::Dataset* training = nullptr;  // The run's samples, if they can still be read.
    const recipe::Recipe& trained_with;       // The run's lora.quantize and parallel.offload.
    std::optional<int64_t> rows;
  };

  // Loads any teacher, the base and the tuned model in turn. The setting's set must outlive the result.
  static Contest hold(const Setting& setting);

  Rows rows;
  std::list<unit::OwnedSequence> taught;  // The tokens of rows that a teacher has answered.
  std::optional<Rival> rival;
  Attempts tuned;
  std::string expected = "Expected";  // What a row's own answer is called.
  std::vector<std::string> notes;
  bool is_quantised = false;  // Both ran on the base in NF4.
};

}  // namespace shardtune::comparison
