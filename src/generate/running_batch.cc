#include "generate/running_batch.h"

#include <algorithm>
#include <map>

namespace shardtune::generate {
namespace {

int64_t long_rope_from(const model::Config& config) {
  int64_t length = 0;
  for (const model::Rope* rope : config.ropes()) length = std::max(length, rope->long_from);
  return length;
}

}  // namespace

RunningBatch::RunningBatch(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels,
                           const Room& room, std::optional<Growth> growth)
    : config_(config), decoder_(decoder), kernels_(kernels), growth_(growth), long_from_(long_rope_from(config)) {
  resize(room);
}

void RunningBatch::check(const Request& request) const {
  expect(!request.prompt.empty(), "a prompt");
  if (const int64_t limit = config_.position_limit(); limit > 0 && std::ssize(request.prompt) > limit) {
    throw InputError("a prompt has {} tokens, but the model has learnt positions for only {}; shorten it",
                     request.prompt.size(), limit);
  }
}

void RunningBatch::add(Order order) {
  check(order.request);
  if (order.request.prompt != newest_prompt_) {
    newest_prompt_ = order.request.prompt;
    newest_stem_ = ++stems_;
  }
  most_rows_ = std::max(size() > 0 ? most_rows_ : 0, order.request.cache_rows());
  waiting_.push_back({.order = std::move(order),
                      .tokens = newest_prompt_,
                      .stem = std::ssize(newest_prompt_) - 1,
                      .stem_number = newest_stem_});
}

void RunningBatch::clear() {
  waiting_.clear();
  running_.clear();
  kept_stem_ = 0;
  last_ended_.reset();
}

void RunningBatch::advance() {
  drop_given_up();
  while (!waiting_.empty() && start_next()) waiting_.pop_front();
  share_stems();
  const std::vector<Text*> texts = plan_pass();
  run_pass(texts);
  for (int64_t row = 0; row < std::ssize(texts); ++row) {
    if (texts[row]->uncached() == 0) take_token(*texts[row], row);
  }
  std::erase_if(running_, std::mem_fn(&Text::has_ended));
}

void RunningBatch::drop_given_up() {
  const auto drop = [&](auto& texts) {
    for (Text& text : texts) {
      if (text.order.is_given_up && text.order.is_given_up()) end(text);
    }
    std::erase_if(texts, std::mem_fn(&Text::has_ended));
  };
  drop(running_);
  drop(waiting_);
}

// Returns whether the first text that waits has stopped waiting.
bool RunningBatch::start_next() {
  Text& text = waiting_.front();
  if (text.order.request.max_tokens == 0) {
    end(text);
    return true;
  }
  const int64_t needed = text.order.request.cache_rows();
  try {
    if (!free_place(needed) && !grow_for(needed)) return false;
  } catch (const std::exception&) {
    if (!running_.empty()) {
      stop_growing();
      return false;
    }
    fail(text, std::current_exception());
    return true;
  }
  // Where all may take as many rows as the longest, no gap is ever too small for the next.
  const bool takes_most = most_rows_ * room_.requests <= room_.cache_rows && free_place(most_rows_);
  text.rows = takes_most ? most_rows_ : needed;
  text.place = free_place(text.rows).value_or(Place());
  if (text.stem_number == kept_stem_) {
    memory_->state.copy(kernels_, memory_->state, memory_->kept_prompt, text.place, text.stem);
    text.cached = text.stem;
  } else if (last_ended_ && are_free(last_ended_->place.first_row, text.rows) && reusable_tokens(text) > 0) {
    text.place = last_ended_->place;
    text.cached = reusable_tokens(text);
  }
  last_ended_.reset();
  running_.push_back(std::move(text));
  return true;
}

// How much of the text's stem is cached where the last text ended.
int64_t RunningBatch::reusable_tokens(const Text& text) const {
  if (!last_ended_) return 0;
  const Text& last = *last_ended_;
  if ((std::ssize(last.tokens) < long_from_) != (std::ssize(text.tokens) < long_from_)) return 0;
  const std::span known = std::span(last.tokens).first(last.cached);
  const int64_t common = std::ranges::mismatch(known, std::span(text.tokens).first(text.stem)).in1 - known.begin();
  return memory_->state.can_rewind() || common == last.cached ? common : 0;
}

bool RunningBatch::are_free(int64_t first_row, int64_t rows) const {
  const auto overlaps = [&](const Text& text) {
    return text.place.first_row < first_row + rows && first_row < text.place.first_row + text.rows;
  };
  return first_row + rows <= room_.cache_rows && std::ranges::none_of(running_, overlaps);
}

// The first free slot, and the first gap that is large enough.
std::optional<RunningBatch::Place> RunningBatch::free_place(int64_t rows) const {
  if (std::ssize(running_) == room_.requests) return std::nullopt;
  std::vector<bool> is_taken(room_.requests);
  std::map<int64_t, int64_t> held;
  for (const Text& text : running_) {
    is_taken[text.place.slot] = true;
    held[text.place.first_row] = text.rows;
  }
  Place place{.slot = std::find(is_taken.begin(), is_taken.end(), false) - is_taken.begin()};
  for (const auto& [first_row, count] : held) {
    if (place.first_row + rows <= first_row) break;
    place.first_row = first_row + count;
  }
  return place.first_row + rows <= room_.cache_rows ? std::optional(place) : std::nullopt;
}

// Doubles what is lacking, as far as it may, so that the cache seldom moves. Returns whether one more text now fits.
bool RunningBatch::grow_for(int64_t rows) {
  expect(growth_ || !running_.empty(), "room for each request");
  if (!growth_ || std::ssize(running_) == growth_->requests) return false;
  Room room = room_;
  if (std::ssize(running_) == room.requests)
    room.requests = std::clamp<int64_t>(2 * room.requests, 1, growth_->requests);
  int64_t least_rows = std::max(rows, room.cache_rows);
  for (const Text& text : running_) least_rows = std::max(least_rows, text.place.first_row + text.rows + rows);
  if (least_rows > room.cache_rows)
    room.cache_rows = std::max(least_rows, std::min(2 * room.cache_rows, room.requests * config_.max_positions));
  const auto is_too_large = [&](const Room& any) {
    return any.bytes(config_, decoder_.options().compute) > growth_->bytes;
  };
  // Rows that a lone text once needed cost nothing more to share.
  const bool only_shares = room.cache_rows == room_.cache_rows && is_too_large(room_);
  if (!running_.empty() && !only_shares) {
    while (room.cache_rows > least_rows && is_too_large(room)) room.cache_rows = (room.cache_rows + least_rows) / 2;
    if (is_too_large(room)) return false;
  }
  resize(room);
  return true;
}

// Memory has run out, so texts wait for each other from now on.
void RunningBatch::stop_growing() {
  if (growth_) growth_->bytes = room_.bytes(config_, decoder_.options().compute);
}

// Each text keeps its place.
void RunningBatch::resize(const Room& room) {
  auto memory = std::make_unique<RoomMemory>(config_, room, decoder_.options().compute, ops::Arena(kernels_));
  const auto carry = [&](const Text& text) {
    memory->state.copy(kernels_, memory_->state, text.place, text.place, text.cached);
  };
  std::ranges::for_each(running_, carry);
  if (last_ended_) carry(*last_ended_);
  kernels_.finish();
  memory_ = std::move(memory);
  room_ = room;
  kept_stem_ = 0;
}

// A text whose stem has just gone in hands it on to the next, which has waited for it.
void RunningBatch::share_stems() {
  for (size_t i = 0; i < running_.size(); ++i) {
    const Text& text = running_[i];
    if (text.cached != text.stem || text.stem == 0) continue;
    if (i + 1 == running_.size()) {
      if (!waiting_.empty() && waiting_.front().stem_number == text.stem_number) keep_stem(text);
    } else if (Text& next = running_[i + 1]; next.stem_number == text.stem_number && next.cached < text.stem) {
      memory_->state.copy(kernels_, memory_->state, text.place, next.place, text.stem);
      next.cached = text.stem;
    }
  }
}

void RunningBatch::keep_stem(const Text& text) {
  if (growth_ && room_.prompt_rows < text.stem) {
    const Room larger{room_.requests, room_.cache_rows, std::max(text.stem, 2 * room_.prompt_rows)};
    try {
      if (larger.bytes(config_, decoder_.options().compute) <= growth_->bytes) resize(larger);
    } catch (const std::exception&) {
      stop_growing();
    }
  }
  if (kept_stem_ == text.stem_number || room_.prompt_rows < text.stem) return;
  memory_->state.copy(kernels_, memory_->state, text.place, memory_->kept_prompt, text.stem);
  kept_stem_ = text.stem_number;
}

// Gives a token of the pass to each text that decodes, and the rest to the oldest prompts. Returns those that got any.
std::vector<RunningBatch::Text*> RunningBatch::plan_pass() {
  for (size_t i = 0; i < running_.size(); ++i) {
    Text& text = running_[i];
    const Text* before = i > 0 ? &running_[i - 1] : nullptr;
    const Text* after = i + 1 < running_.size() ? &running_[i + 1] : waiting_.empty() ? nullptr : &waiting_.front();
    const auto is_akin = [&](const Text* other) { return other != nullptr && other->stem_number == text.stem_number; };
    if (text.cached < text.stem && is_akin(before) && before->cached < text.stem) {
      text.chunk = 0;
    } else {
      // A recurrent state can be copied only as it stands, so the pass stops at the end of the stem.
      text.chunk = text.cached < text.stem && is_akin(after) ? text.stem - text.cached : text.uncached();
    }
  }
  std::vector<Text*> texts;
  texts.reserve(running_.size());
  for (Text& text : running_) texts.push_back(&text);
  std::ranges::stable_partition(texts, [](const Text* text) { return text->uncached() == 1; });
  for (int64_t left = decoder_.options().micro_batch_tokens; Text* text : texts) {
    text->chunk = std::min(text->chunk, left);
    left -= text->chunk;
  }
  std::erase_if(texts, [](const Text* text) { return text->chunk == 0; });
  // A CPU's attention wants the texts of a prompt side by side, as they are, and a GPU's tiles want rising rows.
  if (!kernels_.is_on_host()) std::ranges::sort(texts, {}, [](const Text* text) { return text->place.first_row; });
  return texts;
}

// Leaves a row in `host_sampled_` for each text, which is of no use if more of its prompt is to come.
void RunningBatch::run_pass(std::span<Text* const> texts) {
  batch_.clear();
  std::map<int64_t, int64_t> stem_rows;
  std::vector<ops::RowSampling> choices;
  for (Text* text : texts) {
    batch_.add_continuation(std::span(text->tokens).subspan(text->cached, text->chunk), text->place.slot,
                            text->place.first_row, text->cached, std::ssize(text->tokens));
    if (text->cached >= text->stem) {
      batch_.segments.back().first_shared_key =
          stem_rows.try_emplace(text->stem_number, text->place.first_row).first->second;
      batch_.segments.back().shared_keys = text->stem;
    }
    text->cached += text->chunk;
    choices.push_back(
        text->order.sampling.at(text->tokens, text->order.request.lane, std::ssize(text->completion.tokens)));
  }
  const ops::Matrix logits = memory_->logits.top(std::ssize(texts));
  decoder_.predict(batch_, memory_->state, logits);
  if (texts.empty()) return;
  const ops::Matrix sampled = memory_->sampled.top(logits.rows);
  kernels_.sample_tokens(logits, choices, sampled);
  host_sampled_.resize(sampled.size());
  kernels_.copy(sampled.flat(), ops::host_matrix(std::span(host_sampled_)));
}

void RunningBatch::take_token(Text& text, int64_t row) {
  const std::span sampled = std::span(host_sampled_).subspan(row * ops::kSampledSize, ops::kSampledSize);
  auto token = static_cast<int32_t>(sampled[ops::kSampledId]);
  if (token < 0) {
    // Attention in tiles reads rows beside a text's own, and a weight of 0 does not hide a NaN.
    memory_->state.zero_rows(kernels_, text.place.first_row, text.cached);
    return fail(text, std::make_exception_ptr(
                          RunError("the model's output is not finite; check its weights for NaN or infinity")));
  }
  const Order& order = text.order;
  Completion& completion = text.completion;
  if (order.on_logits) {
    host_logits_.resize(config_.vocabulary);
    kernels_.copy(memory_->logits.row_range(row, 1), ops::host_matrix(std::span(host_logits_)));
    order.on_logits(host_logits_);
  }
  if (completion.tokens.size() < order.dictated.size()) {
    token = order.dictated[completion.tokens.size()];
  } else {
    completion.log_probs.push_back(sampled[ops::kSampledLogProb]);
    completion.entropy += sampled[ops::kSampledEntropy];
  }
  if (std::ranges::find(order.stop_tokens, token) != order.stop_tokens.end()) {
    completion.stop_token = token;
    return end(text);
  }
  text.tokens.push_back(token);
  completion.tokens.push_back(token);
  if (std::ssize(text.tokens) == long_from_) {
    // All of it goes through the model again, and its keys are no longer those of the others with its prompt.
    text.cached = 0;
    text.stem_number = ++stems_;
  }
  const bool is_refused = order.on_token && !order.on_token(completion.tokens);
  const int64_t positions = config_.position_limit();
  const bool is_out_of_positions = positions > 0 && std::ssize(text.tokens) > positions;
  if (is_refused || is_out_of_positions || std::ssize(completion.tokens) == order.request.max_tokens) end(text);
}

void RunningBatch::end(Text& text) {
  text.has_ended = true;
  if (text.cached > 0) last_ended_ = Text{.tokens = text.tokens, .place = text.place, .cached = text.cached};
  if (text.order.on_end) text.order.on_end(std::move(text.completion));
}

void RunningBatch::fail(Text& text, const std::exception_ptr& failure) {
  text.has_ended = true;
  if (!text.order.on_failure) std::rethrow_exception(failure);
  text.order.on_failure(failure);
}

}  // namespace shardtune::generate
