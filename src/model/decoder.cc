#include "model/decoder.h"

#include <algorithm>

#include "model/blocks/lent_weight.h"

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Write;

HeadOptions head_options(const Architecture& model, const DecoderOptions& options) {
  if (model.head.empty()) return {};
  return {.tokens = options.pass_tokens,
          .trained_tokens = options.trained_tokens,
          .compute = options.compute,
          .kept_ids = std::ranges::all_of(model.head, &VocabularyBlock::trained) ? options.kept_ids : 0,
          .int8 = options.int8,
          .trained = model.trains_head,
          // cap tanh(x / cap) / T is the same cap of x / T, at cap / T.
          .logit_cap = model.config.logit_cap / options.temperature,
          .tile = options.head_tile};
}

HeadOptions for_scoring_only(HeadOptions options) {
  options.trained_tokens = 0;
  return options;
}

// Where each of the recomputable layers begins in `model.layers`.
std::vector<int64_t> recomputable_starts(const Architecture& model) {
  const std::vector<Layer>& layers = model.config.layers;
  std::vector<int64_t> starts;
  for (int64_t layer = model.lowest_trained_layer; layer < std::ssize(layers); ++layer) {
    if (starts.empty() || layers[layer].name.path != layers[layer - 1].name.path) starts.push_back(layer);
  }
  return starts;
}

}  // namespace

int64_t recomputable_layers(const Architecture& model) { return std::ssize(recomputable_starts(model)); }

int64_t lowest_kept_layer(const Architecture& model, const DecoderOptions& options) {
  const std::vector<int64_t> starts = recomputable_starts(model);
  const int64_t recomputed = options.recompute ? options.recomputed_layers : 0;
  return options.training() && recomputed < std::ssize(starts) ? starts[recomputed] : std::ssize(model.layers);
}

// Where a micro-batch lies in its pass.
struct Decoder::BatchRows {
  Matrix tokens_of(const Matrix& per_token) const { return per_token.row_range(first_token, tokens); }
  Matrix scored_of(const Matrix& per_scored) const { return per_scored.row_range(first_scored, scored); }

  int64_t first_token = 0;
  int64_t tokens = 0;
  int64_t first_scored = 0;
  int64_t scored = 0;
};

Decoder::Decoder(const Architecture& model, const DecoderOptions& options, ops::Kernels& kernels, ops::Arena& arena,
                 unit::UnitStore& store, const std::optional<Teacher>& teacher)
    : model_(model),
      options_(options),
      kernels_(kernels),
      store_(store),
      layers_(model,
              {.compute = options.compute,
               .micro_batch_tokens = options.micro_batch_tokens,
               .tile_tokens = options.tile_tokens,
               .pass_tokens = options.pass_tokens,
               .training = options.training(),
               .lowest_kept = lowest_kept_layer(model, options),
               .int8 = options.int8,
               .routes_every_token = options.router_weight > 0,
               .dora_tile = options.dora_tile},
              kernels, arena),
      expert_load_(model.config, kernels, arena),
      embedding_(model, kernels, arena, options.pass_tokens, options.compute),
      score_layer_(model.config, kernels, arena, options.pass_tokens, model.score_unit ? options.trained_tokens : 0,
                   options.compute),
      head_(model, kernels, arena,
            teacher ? for_scoring_only(head_options(model, options)) : head_options(model, options)),
      teacher_(teacher ? &teacher->decoder : nullptr) {
  if (teacher) divergence_.emplace(model, teacher->head, kernels, arena, store, head_options(model, options));
  const Config& config = model.config;
  const int64_t tokens = options.pass_tokens;
  plan_streams(arena);
  const bool has_dropout = config.attention_dropout > 0 || (model.adapter && model.adapter->dropout > 0);
  if (options.training() && (has_dropout || model.neftune > 0)) {
    noise_keys_ = arena.matrix(tokens, 1, DType::kI32);
    scored_noise_keys_ = arena.matrix(tokens, 1, DType::kI32);
  }
  scored_rows_ = arena.matrix(tokens, 1, DType::kI32);
  // Only a head's own gradient reads its input once the stream's gradient has been written.
  const bool borrows = options.training() && std::ranges::none_of(model.head, &VocabularyBlock::trained);
  scored_normed_ = borrows ? grad_stream_ : arena.matrix(tokens, config.hidden, options.compute);
  scored_normed_.type = options.compute;
  grad_scored_ = arena.matrix(options.trained_tokens, config.hidden, DType::kF32);
  plan_visits();
}

bool Decoder::keeps_input(int64_t layer) const {
  return layer >= model_.lowest_trained_layer && layer < std::ssize(model_.layers) &&
         model_.layers[layer].blocks.front().block->reads_stream();
}

void Decoder::plan_streams(ops::Arena& arena) {
  const int64_t rows = options_.pass_tokens;
  const int64_t hidden = model_.config.hidden;
  const int64_t layers = std::ssize(model_.layers);
  const bool offloads = options_.training() && options_.input_offload.to != InputOffload::To::kNowhere;
  const Matrix second = arena.use_for(ops::Purpose::kWorkspace).matrix(rows, hidden, DType::kF32);
  const Matrix first = arena.use_for(ops::Purpose::kActivations).matrix(rows, hidden, DType::kF32);
  int64_t moves = 0;
  const auto next_stream = [&](int64_t layer) {
    if (++moves == 1 || offloads) return moves % 2 == 1 ? second : first;
    return arena.saved_matrix(model_.layers[std::min(layer, layers - 1)].unit, rows, hidden, DType::kF32);
  };
  training_streams_ = scoring_streams_ = {first};
  for (int64_t layer = 0; layer <= layers; ++layer) {
    scoring_streams_.push_back(layer < layers_.narrowing_layer() ? first : second);
    if (!options_.training()) continue;
    if (keeps_input(layer)) keeping_layers_.push_back(layer);
    const bool is_moved = keeps_input(layer) || layer == layers_.narrowing_layer();
    training_streams_.push_back(is_moved ? next_stream(layer) : training_streams_.back());
  }
  if (options_.training()) grad_stream_ = arena.matrix(rows, hidden, DType::kF32);
  if (offloads) {
    const int64_t narrowing = layers_.narrowing_layer();
    expect(narrowing < model_.lowest_trained_layer || narrowing == layers || keeps_input(narrowing),
           "the kept inputs to lie in the two streams by turns");
    saved_inputs_ = std::make_unique<SavedInputs>(options_.input_offload, std::ssize(keeping_layers_), rows, hidden,
                                                  kernels_, arena);
  }
  arena.use_for(ops::Purpose::kWorkspace);
}

const Matrix& Decoder::stream_before(int64_t layer) const {
  return (pass_ == Pass::kTraining ? training_streams_ : scoring_streams_)[layer];
}

// Of all the pass's micro-batches.
Matrix Decoder::input_of(int64_t layer) const {
  return stream_before(layer).top(layer > layers_.narrowing_layer() ? std::ssize(host_scored_rows_) : tokens_);
}

void Decoder::plan_visits() {
  for (const VocabularyBlock& block : model_.embedding) forward_visits_.push_back({block.unit});
  for (const LayerPlan& layer : model_.layers) forward_visits_.push_back({layer.unit});
  routing_visits_ = forward_visits_;
  forward_visits_.push_back({model_.final_norm_unit});
  teaching_visits_ = taught_visits_ = forward_visits_;
  if (divergence_) divergence_->add_forward_visits(taught_visits_);
  for (const VocabularyBlock& block : model_.head) forward_visits_.push_back({block.unit});
  if (model_.score_unit) forward_visits_.push_back({*model_.score_unit});

  training_visits_ = divergence_ ? taught_visits_ : forward_visits_;
  if (model_.score_unit) training_visits_.push_back({*model_.score_unit, /*weights=*/true, /*gradients=*/true});
  training_visits_.push_back({model_.final_norm_unit, /*weights=*/true, /*gradients=*/true});
  for (int64_t layer = std::ssize(model_.layers) - 1; layer >= model_.lowest_trained_layer; --layer) {
    training_visits_.push_back({model_.layers[layer].unit, /*weights=*/true, /*gradients=*/true});
  }
  for (const VocabularyBlock& block : model_.head) {
    if (block.trained && divergence_) divergence_->add_teacher_visits(block, training_visits_);
    if (block.trained) training_visits_.push_back({block.unit, head_.needs_weight_again(block), /*gradients=*/true});
  }
  if (model_.has_tied_head()) return;
  for (const VocabularyBlock& block : model_.embedding) {
    if (block.trained) training_visits_.push_back({block.unit, /*weights=*/false, /*gradients=*/true});
  }
}

// Calls body(call, its rows) for each micro-batch.
template <typename Body>
void Decoder::for_each_call(int64_t layer, const unit::UnitView& view, const Body& body) {
  BatchRows rows;
  for (const unit::PackedBatch& batch : batches_) {
    rows = {rows.first_token + rows.tokens, batch.tokens(), rows.first_scored + rows.scored,
            std::ssize(batch.scored_rows)};
    const Matrix scored_keys = draws_noise() ? rows.scored_of(scored_noise_keys_) : Matrix();
    LayerCall call{.layer = layer,
                   .view = view,
                   .goes_backward = pass_ == Pass::kTraining && layer >= model_.lowest_trained_layer,
                   .adapters = pass_ != Pass::kScoringBase,
                   .load = draws_noise() ? &expert_load_ : nullptr};
    if (layer > layers_.narrowing_layer()) {
      call.first_token = rows.first_scored;
      call.in = rows.scored_of(stream_before(layer));
      call.noise_keys = scored_keys;
    } else {
      call.segments = batch.segments;
      call.first_token = rows.first_token;
      call.in = rows.tokens_of(stream_before(layer));
      call.ids = rows.tokens_of(embedding_.ids());
      call.noise_keys = draws_noise() ? rows.tokens_of(noise_keys_) : Matrix();
    }
    if (layer == layers_.narrowing_layer())
      call.wanted = {rows.scored_of(scored_rows_), rows.first_token, scored_keys, rows.first_scored};
    body(call, rows);
  }
}

std::span<const float> Decoder::score(Batches batches, bool adapters) {
  expect(adapters || model_.keeps_base(), "a base under the adapters");
  const Pass with_adapters = has_teacher() && !is_teacher_aside_ ? Pass::kScoringAgainstTeacher : Pass::kScoring;
  begin_pass(adapters ? with_adapters : Pass::kScoringBase, batches);
  const Matrix values = run_head(run_to_head());
  store_.end_pass();
  return on_host(values);
}

void Decoder::without_teacher(const std::function<void()>& work) {
  is_teacher_aside_ = true;
  try {
    work();
  } catch (...) {
    is_teacher_aside_ = false;
    throw;
  }
  is_teacher_aside_ = false;
}

// Returns the head's input, which a student multiplies by this model's head beside its own.
Matrix Decoder::teach(Batches batches) {
  begin_pass(Pass::kTeaching, batches);
  const Matrix hidden = run_to_head();
  store_.end_pass();
  return hidden;
}

std::span<const float> Decoder::forward(Batches batches) { return on_host(start_forward(batches)); }

std::span<const float> Decoder::on_host(const Matrix& values) {
  host_values_.resize(values.size());
  kernels_.copy(values.flat(), ops::host_matrix(std::span(host_values_)));
  return host_values_;
}

Matrix Decoder::start_forward(Batches batches) {
  expect(options_.training(), "a decoder made for training");
  begin_pass(Pass::kTraining, batches);
  return run_head(run_to_head());
}

void Decoder::route(Batches batches) {
  begin_pass(Pass::kRouting, batches);
  run_layers();
  store_.end_pass();
}

void Decoder::backward(std::span<const float> token_weights) {
  const Matrix grad_normed = head_backward(token_weights);
  const Matrix grad_scored = grad_scored_.top(grad_normed.rows);
  const unit::UnitView& norm = store_.acquire(model_.final_norm_unit);
  kernels_.zero(grad_scored);
  final_norm(norm).backward(scored_stream().top(grad_scored.rows), grad_normed, grad_scored, norm.grad_write);
  store_.release();

  const Matrix grad = grad_stream_.top(tokens_);
  if (layers_.narrowing_layer() == std::ssize(model_.layers)) {
    kernels_.zero(grad);
    kernels_.scatter_add_rows(grad_scored, scored_rows_.top(grad_scored.rows), 0, grad);
  }
  layers_backward(grad);
  vocabulary_backward(grad);
  store_.end_pass();
}

void Decoder::begin_round() {
  store_.begin_round();
  in_round_ = true;
}

void Decoder::end_round() {
  in_round_ = has_rounds_dora_ = false;
  store_.end_round();
}

void Decoder::predict(const unit::PackedBatch& batch, const DecodingState& state, const Matrix& logits) {
  expect(!model_.head.empty(), "a language model");
  begin_pass(Pass::kScoring, std::span(&batch, 1));
  const Matrix hidden = run_to_head(&state);
  for (const VocabularyBlock& block : model_.head) {
    const unit::ParameterView& lent = store_.acquire(block.unit).parameters[0];
    multiply_by_lent(kernels_,
                     {hidden,
                      ops::transposed(lent.weight),
                      logits.col_range(block.first_id, block.ids),
                      Write::kOverwrite,
                      options_.int8,
                      {},
                      /*is_decoding=*/true},
                     lent);
    store_.release();
  }
  if (model_.config.logit_cap > 0) kernels_.soft_cap(logits, model_.config.logit_cap);
  store_.end_pass();
}

std::span<const unit::Visit> Decoder::visits_of(Pass pass) const {
  if (pass == Pass::kTraining) return training_visits_;
  if (pass == Pass::kRouting) return routing_visits_;
  if (pass == Pass::kScoringAgainstTeacher) return taught_visits_;
  return pass == Pass::kTeaching ? teaching_visits_ : forward_visits_;
}

void Decoder::begin_pass(Pass pass, Batches batches) {
  expect(!batches.empty(), "a micro-batch, if only an empty one");
  // A pass that was given up may have left a transfer under way.
  if (saved_inputs_) saved_inputs_->wait();
  if (is_taught(pass)) teacher_hidden_ = teacher_->teach(batches);
  store_.begin_pass(visits_of(pass));
  pass_ = pass;
  batches_ = batches;
  tokens_ = 0;
  begins_a_text_ = false;
  host_scored_rows_.clear();
  targets_.clear();
  for (const unit::PackedBatch& batch : batches) {
    expect(batch.tokens() <= options_.micro_batch_tokens && tokens_ + batch.tokens() <= options_.pass_tokens,
           "a pass within the planned size");
    for (const int32_t row : batch.scored_rows) host_scored_rows_.push_back(tokens_ + row);
    targets_.insert(targets_.end(), batch.targets.begin(), batch.targets.end());
    for (const ops::Segment& segment : batch.segments) begins_a_text_ |= segment.begins_text();
    tokens_ += batch.tokens();
  }
  kernels_.copy(ops::host_matrix(std::span(host_scored_rows_)), scored_rows_.top(std::ssize(host_scored_rows_)).flat());
  embedding_.load(batches);
  layers_.load_positions(batches);
  if (draws_noise() && noise_keys_) load_noise_keys();
}

void Decoder::load_noise_keys() {
  host_noise_keys_.clear();
  for (const unit::PackedBatch& batch : batches_) {
    host_noise_keys_.insert(host_noise_keys_.end(), batch.noise_keys.begin(), batch.noise_keys.end());
  }
  kernels_.copy(ops::host_matrix(std::span(host_noise_keys_)), noise_keys_.top(tokens_).flat());
  // The scored rows rise, so none is overwritten before it is read.
  for (size_t i = 0; i < host_scored_rows_.size(); ++i) host_noise_keys_[i] = host_noise_keys_[host_scored_rows_[i]];
  const std::span scored = std::span(host_noise_keys_).first(host_scored_rows_.size());
  kernels_.copy(ops::host_matrix(scored), scored_noise_keys_.top(std::ssize(scored)).flat());
}

Norm Decoder::final_norm(const unit::UnitView& view) const {
  const NormModule& norm = model_.config.final_norm;
  const unit::ParameterView bias = view.parameters.size() > 1 ? view.parameters[1] : unit::ParameterView();
  return {kernels_, layers_.norm_memory(), norm.kind, norm.eps, view.parameters[0], bias};
}

// A training pass leaves what its backward pass needs.
void Decoder::run_layers(const DecodingState* state) {
  const Matrix embedded = stream_before(0).top(tokens_);
  for (const VocabularyBlock& block : model_.embedding) {
    embedding_.look_up(block, store_.acquire(block.unit).parameters[0].weight, embedded);
    store_.release();
  }
  embedding_.finish(embedded);
  if (draws_noise()) embedding_.add_noise(batches_, noise_keys_.top(tokens_), embedded);

  // A pass that only continues texts has the weights of the one that began them, and a round's passes have its first's.
  const bool refreshes_dora = begins_a_text_ && pass_ != Pass::kScoringBase && !has_rounds_dora_;
  has_rounds_dora_ |= refreshes_dora && in_round_;
  const bool saves_inputs = saved_inputs_ && pass_ == Pass::kTraining;
  for (int64_t layer = 0, slot = 0; layer < std::ssize(model_.layers); ++layer) {
    if (saves_inputs && keeps_input(layer)) {
      saved_inputs_->wait();  // This layer's output overwrites the last input that was saved.
      saved_inputs_->start_saving(slot++, input_of(layer));
    }
    const unit::UnitView& view = store_.acquire(model_.layers[layer].unit);
    if (refreshes_dora) layers_.refresh_dora(layer, view);
    for_each_call(layer, view, [&](LayerCall& call, const BatchRows& rows) {
      call.state = state;
      const Matrix& out = stream_before(layer + 1);
      if (call.in.rows > 0)
        layers_.forward(call, layer >= layers_.narrowing_layer() ? rows.scored_of(out) : rows.tokens_of(out));
    });
    store_.release();
  }
  if (saves_inputs) saved_inputs_->wait();
}

// Returns the head's input, [scored rows, hidden].
Matrix Decoder::run_to_head(const DecodingState* state) {
  run_layers(state);
  const int64_t layers = std::ssize(model_.layers);
  const int64_t scored = std::ssize(host_scored_rows_);
  if (layers_.narrowing_layer() == layers && scored > 0)
    kernels_.gather_rows(stream_before(layers).top(tokens_), 0, scored_rows_.top(scored), scored_stream().top(scored));
  const Matrix hidden = scored_normed_.top(scored);
  const unit::UnitView& norm = store_.acquire(model_.final_norm_unit);
  if (scored > 0) final_norm(norm).forward(scored_stream().top(scored), hidden);
  store_.release();
  // Scaling the head's input scales its logits.
  const float scale = model_.config.logit_scale / (state != nullptr ? 1 : options_.temperature);
  if (!model_.score_unit) scale_values(kernels_, hidden, scale, hidden);
  return hidden;
}

Matrix Decoder::run_head(const Matrix& hidden) {
  if (model_.score_unit) {
    const Matrix outputs = score_layer_.forward(hidden, store_.acquire(*model_.score_unit).parameters[0].weight);
    store_.release();
    return outputs;
  }
  if (divergence_ && is_taught(pass_))
    return divergence_->forward(hidden, teacher_hidden_, targets_, /*for_backward=*/pass_ == Pass::kTraining);
  head_.begin(hidden, targets_, /*for_backward=*/pass_ == Pass::kTraining);
  for (const VocabularyBlock& block : model_.head) {
    head_.add_block(block, store_.acquire(block.unit).parameters[0].weight);
    store_.release();
  }
  return head_.finish();
}

// Returns the gradient of the final norm's output.
Matrix Decoder::head_backward(std::span<const float> token_weights) {
  if (!model_.score_unit) {
    const Matrix grad = divergence_ ? divergence_->backward(token_weights) : head_.backward(token_weights);
    scale_values(kernels_, grad, model_.config.logit_scale / options_.temperature, grad);
    return grad;
  }
  const Matrix hidden = scored_normed_.top(std::ssize(host_scored_rows_));
  const Matrix grad = score_layer_.backward(hidden, token_weights, store_.acquire(*model_.score_unit));
  store_.release();
  return grad;
}

void Decoder::layers_backward(const Matrix& grad) {
  int64_t slot = saved_inputs_ ? saved_inputs_->count() : 0;
  const auto fetch_next_input = [&] {
    if (--slot >= 0) saved_inputs_->start_fetching(slot, input_of(keeping_layers_[slot]));
  };
  fetch_next_input();
  for (int64_t layer = std::ssize(model_.layers) - 1; layer >= model_.lowest_trained_layer; --layer) {
    if (saved_inputs_ && keeps_input(layer)) {
      saved_inputs_->wait();
      fetch_next_input();
    }
    bool written = false;
    const unit::UnitView& view = store_.acquire(model_.layers[layer].unit);
    for_each_call(layer, view, [&](const LayerCall& call, const BatchRows& rows) {
      const Write write = std::exchange(written, true) ? Write::kAdd : view.grad_write;
      if (call.in.rows == 0) {
        for (const unit::ParameterView& parameter : view.parameters) {
          if (write == Write::kOverwrite) kernels_.zero(parameter.grad);
        }
        return;
      }
      const Matrix wide = rows.tokens_of(grad);
      const Matrix narrow = rows.scored_of(grad_scored_);
      layers_.backward(call,
                       {.out = layer >= layers_.narrowing_layer() ? narrow : wide,
                        .in = layer > layers_.narrowing_layer() ? narrow : wide,
                        .is_wanted = model_.trains_embedding || layer > model_.lowest_trained_layer},
                       write);
    });
    store_.release();
  }
}

// The head's gradient waits until now so that, when tied, it travels together with the embedding's.
void Decoder::vocabulary_backward(const Matrix& grad) {
  if (model_.trains_embedding) embedding_.begin_backward(grad);
  for (const VocabularyBlock& block : model_.head) {
    if (!block.trained) continue;
    if (divergence_) divergence_->take_teacher_rows(block);
    const unit::UnitView& view = store_.acquire(block.unit);
    if (divergence_) {
      divergence_->weight_gradient(block, view.parameters[0], view.grad_write);
    } else {
      head_.weight_gradient(block, view.parameters[0], view.grad_write);
    }
    if (model_.has_tied_head()) embedding_.add_gradient(block, grad, view.parameters[0].grad);
    store_.release();
  }
  if (model_.has_tied_head()) return;
  for (const VocabularyBlock& block : model_.embedding) {
    if (!block.trained) continue;
    const unit::UnitView& view = store_.acquire(block.unit);
    if (view.grad_write == Write::kOverwrite) kernels_.zero(view.parameters[0].grad);
    embedding_.add_gradient(block, grad, view.parameters[0].grad);
    store_.release();
  }
}

}  // namespace shardtune::model
