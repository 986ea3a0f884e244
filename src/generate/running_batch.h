#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "generate/request.h"
#include "generate/room.h"
#include "model/decoder.h"

namespace shardtune::generate {

// While it lives no weight changes, and so the store may hold them all for decoding. Every rank makes it.
class Round {
 public:
  explicit Round(model::Decoder& decoder) : decoder_(decoder) { decoder_.begin_round(); }
  ~Round() { decoder_.end_round(); }
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;

 private:
  model::Decoder& decoder_;
};

// How far a Room may grow by itself. A lone text may take more bytes.
struct Growth {
  int64_t requests = 0;
  int64_t bytes = 0;
};

// Continuous batching on one rank. Texts advance together, so that one reading of the weights serves them all. They
// start in the order of their arrival, each as soon as a slot and cache rows are free, and their prompts go in by
// chunks beside the texts that decode. Adjacent orders with one prompt get copies of what the first computes of it.
class RunningBatch {
 public:
  RunningBatch(const model::Config& config, model::Decoder& decoder, ops::Kernels& kernels, const Room& room,
               std::optional<Growth> growth = std::nullopt);

  // Throws InputError for a prompt beyond the model's learnt positions.
  void check(const Request& request) const;
  void add(Order order);

  // One pass, and a token for each text whose prompt is in. With no texts it still makes the pass, for the other ranks'
  // sake. Listeners must not call this batch. Throws RunError if the model's output is not finite.
  void advance();

  // Drops every order unheard, and all that is cached, as it must once the weights change or `advance` has thrown.
  void clear();

  // The orders that run or wait.
  int64_t size() const { return std::ssize(running_) + std::ssize(waiting_); }
  const Room& room() const { return room_; }

 private:
  using Place = model::DecodingState::Place;

  struct Text {
    int64_t uncached() const { return std::ssize(tokens) - cached; }

    Order order;
    Tokens tokens;  // The prompt, and the completion so far.
    // All of the prompt but the last token, which each text runs itself for its logits, is the stem. Texts have one
    // number if they have one stem.
    int64_t stem = 0;
    int64_t stem_number = 0;
    Completion completion;
    Place place;
    int64_t rows = 0;    // That it holds in the cache.
    int64_t cached = 0;  // How many of the tokens have been through the model.
    int64_t chunk = 0;   // How many go through it in this pass.
    bool has_ended = false;
  };

  void drop_given_up();
  bool start_next();
  int64_t reusable_tokens(const Text& text) const;
  bool are_free(int64_t first_row, int64_t rows) const;
  std::optional<Place> free_place(int64_t rows) const;
  bool grow_for(int64_t rows);
  void stop_growing();
  void resize(const Room& room);
  void share_stems();
  void keep_stem(const Text& text);
  std::vector<Text*> plan_pass();
  void run_pass(std::span<Text* const> texts);
  void take_token(Text& text, int64_t row);
  void end(Text& text);
  static void fail(Text& text, const std::exception_ptr& failure);

  const model::Config& config_;
  model::Decoder& decoder_;
  ops::Kernels& kernels_;
  Room room_;
  std::optional<Growth> growth_;
  int64_t long_from_;  // The length at which LongRoPE changes every key, or 0.
  std::unique_ptr<RoomMemory> memory_;

  std::deque<Text> waiting_;
  std::vector<Text> running_;  // In the order of their arrival.
  Tokens newest_prompt_;
  int64_t newest_stem_ = 0;  // The number of that prompt's stem.
  int64_t stems_ = 0;
  int64_t kept_stem_ = 0;           // The number of the one at `kept_prompt`, or 0.
  int64_t most_rows_ = 0;           // That an order has needed since the batch was last empty.
  std::optional<Text> last_ended_;  // While its place is untouched: a chat's next turn begins with the same tokens.

  unit::PackedBatch batch_;
  std::vector<float> host_sampled_;
  std::vector<float> host_logits_;
};

}  // namespace shardtune::generate
