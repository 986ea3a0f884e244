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

// Fewer rows are answered at once where their keys and values would take more than this.
constexpr int64_t kMostBatchBytes = int64_t{1} << 30;

// Prints each row's line as soon as those before it are known.
class Lines {
 public:
  Lines(const data::Questions& questions, const Printer& print)
      : total_(questions.size()), print_(print), progress_("generate", total_) {}

  // Returns the row's index.
  int64_t add() {
    waiting_.emplace_back();
    return printed_ + std::ssize(waiting_) - 1;
  }

  void set(int64_t index, const Json& line) {
    waiting_[index - printed_] = line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
    if (waiting_.front().empty()) return;
    log::status("");  // The lines may go to the same terminal.
    for (; !waiting_.empty() && !waiting_.front().empty(); waiting_.pop_front(), ++printed_) print_(waiting_.front());
    progress_.update(std::min(printed_, total_), fmt::format("row {}/{}", printed_, total_));
  }

  int64_t printed() const { return printed_; }

 private:
  int64_t total_;
  const Printer& print_;
  Progress progress_;
  std::deque<std::string> waiting_;  // From the first row that is not printed. Empty until the row is answered.
  int64_t printed_ = 0;
};

struct Batch {
  std::vector<data::Question> questions;
  std::vector<int64_t> indices;
};

// `has_room` tells whether the batch may take that question too, and `answer` sets the lines of all that it holds.
void answer_in_batches(data::Questions& questions, const std::string& input, const Printer& print,
                       const std::function<bool(const Batch&, const data::Question&)>& has_room,
                       const std::function<void(const Batch&, Lines&)>& answer) {
  {
    Lines lines(questions, print);
    Batch batch;
    questions.for_each([&](data::QuestionRow row) {
      if (!row.fault.empty()) return lines.set(lines.add(), {{"answer", nullptr}, {"error", row.fault}});
      if (!batch.questions.empty() && !has_room(batch, row.question)) answer(std::exchange(batch, {}), lines);
      batch.questions.push_back(std::move(row.question));
      batch.indices.push_back(lines.add());
    });
    if (!batch.questions.empty()) answer(batch, lines);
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
          .vocabulary = settings.config.vocabulary};
}

void label_rows(const ModelInUse& model, const planning::ModelSettings& settings, const Decoding& decoding,
                const RowOptions& options, const Printer& print) {
  warn_of_flags_for_text(model, decoding);
  data::Questions questions(question_options(model, settings, decoding, options),
                            planning::load_format(settings.source, model.recipe));
  const auto has_room = [&](const Batch& batch, const data::Question& /*next*/) {
    return std::ssize(batch.questions) < options.batch;
  };
  with_labeller(model, settings, questions.longest(), [&](const Labeller& label) {
    answer_in_batches(questions, options.input, print, has_room, [&](const Batch& batch, Lines& lines) {
      std::vector<std::span<const int32_t>> texts;
      texts.reserve(batch.questions.size());
      for (const data::Question& question : batch.questions) texts.emplace_back(question.tokens);
      for (size_t i = 0; const Json& line : label(texts)) lines.set(batch.indices[i++], line);
    });
  });
}

void write_answers(const ModelInUse& model, const Decoding& decoding, const RowOptions& options, const Printer& print) {
  ChatSession session(model, decoding);
  data::Questions questions(question_options(model, session.settings(), decoding, options), session.format());
  const auto cache_rows = [&](const data::Question& question) {
    return std::min(std::ssize(question.tokens) + decoding.max_tokens, session.max_positions());
  };
  const auto has_room = [&](const Batch& batch, const data::Question& next) {
    generate::Room room{std::ssize(batch.questions) + 1, cache_rows(next)};
    for (const data::Question& question : batch.questions) room.cache_rows += cache_rows(question);
    return room.requests <= options.batch && room.bytes(session.settings().config, ops::DType::kF32) <= kMostBatchBytes;
  };
  const auto answer = [&](const Batch& batch, Lines& lines) {
    std::vector<ChatSession::Prompt> prompts;
    for (size_t i = 0; const data::Question& question : batch.questions) {
      const int64_t max_tokens = cache_rows(question) - std::ssize(question.tokens);
      prompts.push_back({{question.tokens, max_tokens, static_cast<uint64_t>(batch.indices[i++])}, question.continues});
    }
    session.answer_each(prompts, [&](size_t i, const ChatSession::Answer& whole) {
      lines.set(batch.indices[i], {{"answer", whole.text}, {"finish_reason", whole.finish_reason()}});
    });
  };
  session.with_model([&] { answer_in_batches(questions, options.input, print, has_room, answer); });
}

}  // namespace

void answer_rows(const ModelInUse& model, const Decoding& decoding, const RowOptions& options, const Printer& print) {
  check_raw_has_no_system(options.is_raw, decoding);
  const planning::ModelSettings settings(model.recipe);
  if (settings.config.head.outputs > 0) return label_rows(model, settings, decoding, options, print);
  write_answers(model, decoding, options, print);
}

}  // namespace shardtune::infer
