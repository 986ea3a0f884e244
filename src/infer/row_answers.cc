// `generate --input`.
#include "infer/row_answers.h"

#include <algorithm>
#include <deque>

#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "data/questions.h"
#include "infer/chat_session.h"
#include "infer/labeller.h"
#include "plan/objective_settings.h"

namespace shardtune::infer {
namespace {

// Prints each row's line as soon as those before it are known.
class Lines {
 public:
  Lines(const data::Questions& questions, const Printer& print)
      : total_(questions.size()), print_(print), progress_("generate", total_) {}

  // Returns the row's index. `cells` are empty, or JSON to print with its answer.
  int64_t add(std::string cells) {
    waiting_.push_back({.cells = std::move(cells)});
    return printed_ + std::ssize(waiting_) - 1;
  }

  void set(int64_t index, Json line) {
    Waiting& row = waiting_[index - printed_];
    if (!row.cells.empty()) line["row"] = Json::parse(row.cells);
    row = {.line = line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"};
    if (waiting_.front().line.empty()) return;
    log::status("");  // The lines may go to the same terminal.
    for (; !waiting_.empty() && !waiting_.front().line.empty(); waiting_.pop_front(), ++printed_)
      print_(waiting_.front().line);
    progress_.update(std::min(printed_, total_), fmt::format("row {}/{}", printed_, total_));
  }

  int64_t printed() const { return printed_; }

 private:
  struct Waiting {
    std::string cells;
    std::string line;  // Empty until the row is answered.
  };

  int64_t total_;
  const Printer& print_;
  Progress progress_;
  std::deque<Waiting> waiting_;  // From the first row that is not printed.
  int64_t printed_ = 0;
};

// `take` gets each question with its row's index, and sets its line then or later. `finish` sets all that are left.
void answer_questions(data::Questions& questions, const std::string& input, const Printer& print,
                      const std::function<void(data::Question, int64_t index, Lines&)>& take,
                      const std::function<void(Lines&)>& finish) {
  {
    Lines lines(questions, print);
    questions.for_each([&](data::QuestionRow row) {
      const int64_t index = lines.add(std::move(row.cells));
      if (!row.fault.empty()) return lines.set(index, {{"answer", nullptr}, {"error", row.fault}});
      take(std::move(row.question), index, lines);
    });
    finish(lines);
    if (lines.printed() != questions.size())
      throw RunError("{} changed while it was read; try again once it is complete", input);
  }
  if (questions.faults() > 0)
    log::warn("{} got no answer; the \"error\" in each such line says why", counted(questions.faults(), "row"));
}

data::QuestionOptions question_options(const ModelInUse& model, const planning::ModelSettings& settings,
                                       const Decoding& decoding, const RowOptions& options) {
  const data::DataOptions trained = planning::task_for(model.recipe, settings).data;
  data::DataOptions bare = model.without_run_columns.value_or(trained);
  bare.task = trained.task;
  bare.classes = trained.classes;
  const bool has_head = settings.config.head.outputs > 0;
  return {.input = options.input,
          .trained = trained,
          .bare = std::move(bare),
          .asking = {decoding.system, options.is_raw, was_trained_on_chats(model)},
          .most_tokens = settings.config.max_positions - (has_head ? 0 : 1),
          .vocabulary = settings.config.vocabulary,
          .keeps_cells = options.with_rows};
}

void label_rows(const ModelInUse& model, const planning::ModelSettings& settings, const Decoding& decoding,
                const RowOptions& options, const Printer& print) {
  warn_of_flags_for_text(model, decoding);
  data::Questions questions(question_options(model, settings, decoding, options),
                            planning::load_format(settings.source, model.recipe));
  with_labeller(model, settings, questions.longest(), [&](const Labeller& label) {
    std::vector<generate::Tokens> texts;
    std::vector<int64_t> indices;
    const auto finish = [&](Lines& lines) {
      if (texts.empty()) return;
      const std::vector<std::span<const int32_t>> views(texts.begin(), texts.end());
      for (size_t i = 0; const Json& line : label(views)) lines.set(indices[i++], line);
      texts.clear();
      indices.clear();
    };
    const auto take = [&](data::Question question, int64_t index, Lines& lines) {
      texts.push_back(std::move(question.tokens));
      indices.push_back(index);
      if (std::ssize(texts) == options.batch) finish(lines);
    };
    answer_questions(questions, options.input, print, take, finish);
  });
}

void write_answers(const ModelInUse& model, const Decoding& decoding, const RowOptions& options, const Printer& print) {
  ChatSession session(model, decoding);
  data::Questions questions(question_options(model, session.settings(), decoding, options), session.format());
  const auto take = [&](data::Question question, int64_t index, Lines& lines) {
    const int64_t max_tokens = std::min(decoding.max_tokens, session.max_positions() - std::ssize(question.tokens));
    const auto on_end = [&lines, index](const ChatSession::Answer& whole) {
      lines.set(index, {{"answer", whole.text}, {"finish_reason", whole.finish_reason()}});
    };
    session.start({{std::move(question.tokens), max_tokens, static_cast<uint64_t>(index)}, question.continues},
                  session.style(), {.on_end = on_end});
    while (session.batch().size() >= options.batch) session.batch().advance();
  };
  const auto finish = [&](Lines& /*lines*/) {
    while (session.batch().size() > 0) session.batch().advance();
  };
  session.with_model({.at_once = options.batch},
                     [&] { answer_questions(questions, options.input, print, take, finish); });
}

}  // namespace

void answer_rows(const ModelInUse& model, const Decoding& decoding, const RowOptions& options, const Printer& print) {
  check_raw_has_no_system(options.is_raw, decoding);
  const planning::ModelSettings settings(model.recipe);
  if (settings.config.head.outputs > 0) return label_rows(model, settings, decoding, options, print);
  write_answers(model, decoding, options, print);
}

}  // namespace shardtune::infer
