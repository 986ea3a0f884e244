#pragma once

#include <string>

#include "infer/conversation.h"

namespace shardtune::infer {

struct RowOptions {
  std::string input;  // A data file, as data.train would name it.
  bool is_raw = false;
  bool with_rows = false;  // Each line also has its row's cells.
  int64_t batch = 32;      // The most rows that are answered at once.
};

// Prints a line of JSON for each row, in order, as docs/evaluation.md describes it. Every row is checked before the
// weights are read.
void answer_rows(const ModelInUse& model, const Decoding& decoding, const RowOptions& options, const Printer& print);

}  // namespace shardtune::infer
