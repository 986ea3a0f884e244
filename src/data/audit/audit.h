#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/load.h"

// Finds the rows that train without an error and yet do harm. It compares the stored samples, so it needs no second
// reading of the files, and sees the rows as the model will. Its memory does not grow with their number.
namespace shardtune::data {

struct Finding {
  // Rows that say the same.
  struct Version {
    std::string answer;  // Or their label. May be empty.
    std::string note;    // What else tells them apart, as in "held out".
    int64_t count = 0;
    std::vector<std::string> places;  // Of the first few, as in "line 7". With the file's name, if there are several.
  };

  struct Example {
    std::string prompt;  // Or the text. Like the answers, it is cut if it is long.
    std::vector<Version> versions;
  };

  std::string kind;   // contradiction, shared, duplicate, long or short.
  int64_t count = 0;  // Of rows. Of duplicates, the first is not counted.
  std::string text;
  std::string advice;
  std::vector<Example> examples;  // The worst few, worst first.
};

// The kinds that occur, the most harmful first.
std::vector<Finding> audit(const LoadedData& data);

// The validation samples that open as some training sample does: with its prompt, or for a text with all of it.
int64_t count_shared(const LoadedData& data);

// For a terminal, with fewer examples.
std::string findings_as_text(const std::vector<Finding>& findings);

}  // namespace shardtune::data
