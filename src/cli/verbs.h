#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "infer/decoding.h"
#include "launch/launch.h"
#include "quorum/lighthouse_options.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

// Each verb calls the library and prints its result.
namespace shardtune::cli {

struct Arguments {
  std::string model;
  std::vector<std::string> words;  // A recipe file, where the verb takes one, and key=value overrides.
  std::string tune_recipe;         // What `run` names.
  launch::LaunchFlags launch;
  quorum::LighthouseOptions lighthouse;
  bool profile = false;
  bool json = false;
  bool report = false;
  int64_t offset = 0;
  bool exact_match = false;
  int64_t show = 0;
  std::string predictions;
  std::string reference;
  std::string prompt;
  infer::Decoding decoding;
  bool raw = false;
};

constexpr const char* kModelHelp = "A run, a checkpoint, a model or adapter folder, or a Hub id or address";

CLI::App& add_verb(CLI::App& app, const char* name, const char* description, void (*verb)(const Arguments&),
                   Arguments& arguments);
void add_words(CLI::App& verb, const char* name, const char* description, Arguments& arguments);

void print(std::string_view text);

void train(const Arguments& arguments);
void plan(const Arguments& arguments);
void convert(const Arguments& arguments);
void data(const Arguments& arguments);
void eval(const Arguments& arguments);
void lighthouse(const Arguments& arguments);

// `generate`, `chat` and `serve`.
void add_generation_verbs(CLI::App& app, Arguments& arguments);

// `merge`, `export`, `push` and `download`.
void add_publish_verbs(CLI::App& app);

// `run`, `ls`, `cat`, `cp` and `validate`, with the arguments of torchtune's `tune`.
void add_tune_verbs(CLI::App& app);

void add_report_verb(CLI::App& app);
void add_studio_verb(CLI::App& app);
void add_sample_verb(CLI::App& app);

// The verb `completion`. Its scripts know nothing of shardtune: at each Tab they ask the program, which answers from
// `app` and the recipe's schema.
void add_completion_verb(CLI::App& app);

}  // namespace shardtune::cli
