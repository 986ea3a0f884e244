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

// Keeps a sample from sending commands to the terminal.
std::string printable(std::string_view text);

// The ids themselves, where the tokenizer is missing or does not know them.
std::string decoded(std::span<const TokenId> ids, const ChatFormat& format, bool skips_special);

std::vector<TextPart> text_parts(Sample sample, const ChatFormat& format);
std::string label_text(const Dataset& dataset, int64_t index);

// One line of {"input_ids":[…],"labels":[…]} for each sample. A preference adds rejected_input_ids and
// rejected_labels, and a head's sample its label, as a number or a class's index. An unpaired answer's label is 1
// or 0, and a prompt adds prompt, expected and row.
void print_samples_as_json(const Dataset& dataset, std::FILE* out);

// The first samples as text, a histogram of all lengths, and `ending`. What is trained is green if `out` is a terminal,
// and between ⟦ and ⟧ otherwise.
void print_preview(const Dataset& dataset, const ChatFormat& format, std::string_view ending, std::FILE* out);

}  // namespace shardtune::data
