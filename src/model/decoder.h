#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "model/blocks/embedding.h"
#include "model/decoding_state.h"
#include "model/expert_load.h"
#include "model/heads/divergence_head.h"
#include "model/heads/score_layer.h"
#include "model/heads/tiled_head.h"
#include "model/layer_runner.h"
#include "model/saved_inputs.h"
#include "unit/packed_batch.h"

// The model: families/ turns a config.json into layers of blocks/, Architecture gives their parameters units, and the
// Decoder runs passes over those. It sees weights and gradients only as views, and knows nothing of ranks.
namespace shardtune::model {

struct DecoderOptions {
  ops::DType compute = ops::DType::kF32;
  int64_t micro_batch_tokens = 0;
  int64_t pass_tokens = 0;     // A pass visits each unit once for all its micro-batches.
  int64_t trained_tokens = 0;  // The most in a pass that goes backward, or 0 if none does.
  bool recompute = false;      // Keep only each layer's input, and run the layer again before its backward pass.
  int64_t kept_ids = 0;        // How much of the softmax to keep for the head's own gradient.
  bool int8 = false;           // For the matmuls with the base's matrices.
  HeadTile head_tile;
  int64_t dora_tile = 1 << 21;   // How many of a module's weights DoRA measures at a time.
  double router_weight = 0;      // Of the experts' balancing loss, for which every token must reach every router.
  float temperature = 1;         // Divides the logits of all but `predict`.
  bool shares_prefixes = false;  // Micro-batches may have branches, which model/prefix_sharing.h must allow.
  int64_t recomputed_layers = INT64_MAX;  // With `recompute`, only so many of the lowest `recomputable_layers`.
  int64_t tile_tokens = INT64_MAX;        // Work that mixes no tokens takes at most so many at a time.
  InputOffload input_offload;

  bool training() const { return trained_tokens > 0; }
};

// Those that go backward, counted as transformers does: a layer's groups of experts are part of it.
int64_t recomputable_layers(const Architecture& model);

// The first of `model.layers` that keeps its activations for the backward pass, or past the last if none does.
int64_t lowest_kept_layer(const Architecture& model, const DecoderOptions& options);

class Decoder;

struct Teacher {
  Decoder& decoder;  // With as much room as its student's.
  TeacherHead head;
};

// The whole model, run as passes over a store's units. Takes all its memory when it is made.
class Decoder {
 public:
  using Batches = std::span<const unit::PackedBatch>;

  Decoder(const Architecture& model, const DecoderOptions& options, ops::Kernels& kernels, ops::Arena& arena,
          unit::UnitStore& store, const std::optional<Teacher>& teacher = {});

  // For each scored row, batch after batch, the log-probability of its target, or all the outputs of a score head.
  // With a teacher it is minus the row's loss. Valid until the next pass. Without `adapters`, a model that
  // `keeps_base` gives its base's.
  std::span<const float> score(Batches batches, bool adapters = true);

  // The same with dropout and noise, as the first half of a pass that `backward` must finish while `batches` is still
  // alive.
  std::span<const float> forward(Batches batches);

  // `forward` without waiting for the device, on which it leaves the values.
  ops::Matrix start_forward(Batches batches);

  // Within `work`, `score` gives log-probabilities even if there is a teacher.
  bool has_teacher() const { return teacher_ != nullptr; }
  void without_teacher(const std::function<void()>& work);

  // The layers alone, as `forward` runs them, for what that adds to `expert_load`.
  void route(Batches batches);

  // Gives the store the gradient of the sum of -token_weights * those values.
  void backward(std::span<const float> token_weights);

  // Runs a batch of continuations, adding them to the state, and writes fp32 `logits` [scored rows, vocabulary].
  void predict(const unit::PackedBatch& batch, const DecodingState& state, const ops::Matrix& logits);

  // The store's round of sampling, within which only `predict` may be called.
  void begin_round();
  void end_round();
  bool holds_round() const { return store_.holds_round(); }

  ExpertLoad& expert_load() { return expert_load_; }
  const DecoderOptions& options() const { return options_; }
  const SavedInputs* saved_inputs() const { return saved_inputs_.get(); }  // Null unless they are offloaded.
  std::span<const unit::Visit> training_visits() const { return training_visits_; }
  std::span<const unit::Visit> scoring_visits() const { return forward_visits_; }
  std::span<const unit::Visit> teaching_visits() const { return teaching_visits_; }

 private:
  enum class Pass : uint8_t { kTraining, kRouting, kScoring, kScoringBase, kScoringAgainstTeacher, kTeaching };
  struct BatchRows;

  bool draws_noise() const { return pass_ == Pass::kTraining || pass_ == Pass::kRouting; }
  bool is_taught(Pass pass) const {
    return has_teacher() && (pass == Pass::kTraining || pass == Pass::kScoringAgainstTeacher);
  }
  void plan_streams(ops::Arena& arena);
  void plan_visits();
  bool keeps_input(int64_t layer) const;
  ops::Matrix input_of(int64_t layer) const;
  const ops::Matrix& stream_before(int64_t layer) const;
  std::span<const unit::Visit> visits_of(Pass pass) const;
  ops::Matrix teach(Batches batches);
  void begin_pass(Pass pass, Batches batches);
  void load_noise_keys();
  void run_layers(const DecodingState* state = nullptr);
  ops::Matrix run_to_head(const DecodingState* state = nullptr);
  const ops::Matrix& scored_stream() const { return stream_before(std::ssize(model_.layers) + 1); }
  ops::Matrix run_head(const ops::Matrix& hidden);
  std::span<const float> on_host(const ops::Matrix& values);
  ops::Matrix head_backward(std::span<const float> token_weights);
  void layers_backward(const ops::Matrix& grad);
  void vocabulary_backward(const ops::Matrix& grad);
  Norm final_norm(const unit::UnitView& view) const;
  template <typename Body>
  void for_each_call(int64_t layer, const unit::UnitView& view, const Body& body);

  const Architecture& model_;
  DecoderOptions options_;
  ops::Kernels& kernels_;
  unit::UnitStore& store_;
  LayerRunner layers_;
  ExpertLoad expert_load_;
  Embedding embedding_;
  ScoreLayer score_layer_;  // Of these two, the one that the model lacks has no room.
  TiledHead head_;
  Decoder* teacher_;
  std::optional<DivergenceHead> divergence_;  // Takes the place of `head_`, but for log-probabilities.
  bool is_teacher_aside_ = false;

  std::vector<unit::Visit> routing_visits_;
  std::vector<unit::Visit> teaching_visits_;
  std::vector<unit::Visit> forward_visits_;
  std::vector<unit::Visit> taught_visits_;
  std::vector<unit::Visit> training_visits_;

  // All [pass tokens, hidden]. The residual stream before each layer, after the last, and then its scored rows. It
  // stays where it is unless it is narrowed, or must be kept for the backward pass. If what is kept is offloaded, two
  // matrices take turns: one travels while the model works in the other.
  std::vector<ops::Matrix> training_streams_;
  std::vector<ops::Matrix> scoring_streams_;
  ops::Matrix grad_stream_;
  std::vector<int64_t> keeping_layers_;        // Those whose input is kept, rising,
  std::unique_ptr<SavedInputs> saved_inputs_;  // and a slot for each.
  ops::Matrix noise_keys_;                     // [pass tokens, 1], only if training draws anything.
  // The rest have a row for each token that is scored.
  ops::Matrix scored_noise_keys_;
  ops::Matrix scored_rows_;    // Which token of the pass each is.
  ops::Matrix scored_normed_;  // The final norm's output,
  ops::Matrix grad_scored_;    // and the gradient of its input.

  bool in_round_ = false;
  bool has_rounds_dora_ = false;  // DoRA's scales are those of this round's weights.

  // The pass under way.
  Pass pass_ = Pass::kScoring;
  Batches batches_;
  ops::Matrix teacher_hidden_;
  int64_t tokens_ = 0;
  bool begins_a_text_ = false;
  std::vector<int32_t> host_scored_rows_;
  std::vector<int32_t> targets_;
  std::vector<int32_t> host_noise_keys_;
  std::vector<float> host_values_;
};

}  // namespace shardtune::model
