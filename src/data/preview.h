#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "data/encode/chat_format.h"
#include "data/store/dataset.h"

// What the `data` verb prints. A failed write is a RunError.
namespace shardtune::data {

struct TextPart {
  std::string text;
  bool is_trained = false;
};

std::vector<TextPart> text_parts(Sample sample, const ChatFormat& format);
std::string label_text(const Dataset& dataset, int64_t index);

// One line of {"input_ids":[…],"labels":[…]} for each sample. A preference adds rejected_input_ids and
// rejected_labels, and a head's sample its label, as a number or a class's index. An unpaired answer's label is 1
// or 0, and a prompt adds prompt, expected and row.
void print_samples_as_json(const Dataset& dataset, std::FILE* out);

// The first `count` samples as text, and a histogram of all lengths. What is trained is green if `out` is a terminal,
// and between ⟦ and ⟧ otherwise.
void print_preview(const Dataset& dataset, const ChatFormat& format, std::FILE* out, int64_t count = 3);

}  // namespace shardtune::data
