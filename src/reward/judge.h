#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/prompt.h"
#include "recipe/eval_options.h"

namespace shardtune::reward {

// The texts of one sample, without the white space around them.
struct Answer {
  // A chat becomes a paragraph for each message, after its role.
  static Answer to(const data::Prompt& asked, std::string_view completion);

  std::string prompt;
  std::string expected;
  std::string written;
  std::vector<std::string> accepted;  // What counts as right. None if the sample has nothing to compare with.
};

struct Verdict {
  std::optional<double> score;
  std::string reply;  // Or why there is none.
};

struct Judgement {
  std::vector<Verdict> verdicts;
  std::string failure;             // Why the judge was given up on, if it was.
  std::optional<size_t> broke_at;  // The answer at which its server failed, if that was why.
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

  // The usual prompt does without an expected answer where there is none. The user's own cannot.
  bool needs_expected() const;

 private:
  struct Session;

  std::string url_;
  std::string model_;
  std::string prompt_;
  std::string key_;
  double timeout_seconds_;
};

}  // namespace shardtune::reward
