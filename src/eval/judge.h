#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "recipe/eval_options.h"

namespace shardtune::eval {

// The texts of one sample, without the white space around them.
struct Answer {
  std::string prompt;
  std::string expected;
  std::string written;
};

struct Verdict {
  std::optional<double> score;
  std::string reply;  // Or why there is none.
};

struct Judgement {
  std::vector<Verdict> verdicts;
  std::string failure;  // Why the judge was given up on, if it was.
};

// A model behind an OpenAI-style endpoint that gives answers a score.
class Judge {
 public:
  // Reads the prompt's file and the key, and sends nothing. Throws InputError.
  explicit Judge(const recipe::EvalOptions& options);

  // Asks about several answers at once, on other threads. Calls `waiting` about ten times a second, and drops the work
  // if that throws. Nothing that the server does makes it throw, and the result never holds the key.
  Judgement judge(std::span<const Answer> answers, const std::function<void(int64_t done)>& waiting) const;

  const std::string& prompt() const { return prompt_; }

 private:
  struct Session;

  std::string url_;
  std::string model_;
  std::string prompt_;
  std::string key_;
  double timeout_seconds_;
};

}  // namespace shardtune::eval
