#include "model/decoder.h"

#include <cmath>

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Write;

}  // namespace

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
                 unit::UnitStore& store)
    : model_(model),
      options_(options),
      kernels_(kernels),
      store_(store),
      layer_(model, kernels, arena.use_for(ops::Purpose::kWorkspace), options.micro_batch_tokens, options.compute,
             options.training(), options.int8),
      head_(model, kernels, arena,
            {.tokens = options.pass_tokens,
             .trained_tokens = options.trained_tokens,
             .compute = options.compute,
             .kept_ids = options.kept_ids,
             .int8 = options.int8,
             .trained = model.trains_base,
             .tile = options.head_tile}) {
  expect(!options.int8 || !model.trains_base, "a frozen base for products in 8 bits");
  const Config& config = model.config;
  const int64_t tokens = options.pass_tokens;
  const int64_t backward_layers = options.training() ? config.layers - model.lowest_trained_layer : 0;
  arena.use_for(ops::Purpose::kActivations);
  for (int64_t i = 0; i <= backward_layers; ++i) streams_.push_back(arena.matrix(tokens, config.hidden, DType::kF32));
  if (options.training() && !options.recompute) {
    for (int64_t i = 0; i < backward_layers; ++i) {
      saved_.push_back(SavedActivations::allocate(arena, model, tokens, options.compute));
    }
  } else {
    saved_.push_back(SavedActivations::allocate(arena, model, options.micro_batch_tokens, options.compute));
  }
  arena.use_for(ops::Purpose::kWorkspace);
  ids_ = arena.matrix(tokens, 1, DType::kI32);
  angles_ = arena.matrix(tokens, config.head_dim, DType::kF32);
  host_angles_ = arena.matrix(tokens, config.head_dim, DType::kF32, ops::Place::kHost);
  scored_rows_ = arena.matrix(tokens, 1, DType::kI32);
  scored_stream_ = arena.matrix(tokens, config.hidden, DType::kF32);
  scored_normed_ = arena.matrix(tokens, config.hidden, options.compute);
  grad_scored_ = arena.matrix(options.trained_tokens, config.hidden, DType::kF32);
  plan_visits();
}

void Decoder::plan_visits() {
  for (const VocabularyBlock& block : model_.embedding) forward_visits_.push_back({block.unit});
  for (const LayerPlan& layer : model_.layers) forward_visits_.push_back({layer.unit});
  forward_visits_.push_back({model_.final_norm_unit});
  for (const VocabularyBlock& block : model_.head) forward_visits_.push_back({block.unit});

  training_visits_ = forward_visits_;
  training_visits_.push_back({model_.final_norm_unit, /*weights=*/true, /*gradients=*/true});
  for (int64_t layer = model_.config.layers - 1; layer >= model_.lowest_trained_layer; --layer) {
    training_visits_.push_back({model_.layers[layer].unit, /*weights=*/true, /*gradients=*/true});
  }
  if (!model_.trains_base) return;
  for (const VocabularyBlock& block : model_.head) {
    training_visits_.push_back({block.unit, head_.needs_weight_again(block), /*gradients=*/true});
  }
  if (model_.config.tied) return;
  for (const VocabularyBlock& block : model_.embedding) {
    training_visits_.push_back({block.unit, /*weights=*/false, /*gradients=*/true});
  }
}

// Acquires the layer, and calls body(call, its rows) for each micro-batch.
template <typename Body>
void Decoder::for_each_call(int64_t layer, bool keep, const Body& body) {
  const LayerPlan& plan = model_.layers[layer];
  const unit::UnitView& view = store_.acquire(plan.unit);
  const int64_t index = keep ? std::max<int64_t>(layer - model_.lowest_trained_layer, 0) : 0;
  const bool own_slot = keep && !options_.recompute;
  BatchRows rows;
  for (const unit::PackedBatch& batch : batches_) {
    rows = {rows.first_token + rows.tokens, batch.tokens(), rows.first_scored + rows.scored,
            std::ssize(batch.scored_rows)};
    LayerCall call{
        .plan = plan,
        .view = view,
        .segments = batch.segments,
        .angles = rows.tokens_of(angles_),
        .in = rows.tokens_of(streams_[index]),
        .saved = own_slot ? saved_[index].rows(rows.first_token, rows.tokens) : saved_[0].rows(0, rows.tokens)};
    // Nothing reads the last layer's other rows.
    if (layer + 1 == model_.config.layers) call.wanted = {rows.scored_of(scored_rows_), rows.first_token};
    body(call, rows);
  }
  store_.release();
}

std::span<const float> Decoder::score(Batches batches) {
  store_.begin_pass(forward_visits_);
  load_batches(batches);
  const Matrix log_probs = run_head(run_layers(/*keep=*/false, {}), /*for_backward=*/false);
  store_.end_pass();
  return on_host(log_probs);
}

std::span<const float> Decoder::forward(Batches batches) { return on_host(start_forward(batches)); }

std::span<const float> Decoder::on_host(const Matrix& values) {
  host_values_.resize(values.size());
  kernels_.copy(values.flat(), ops::host_matrix(std::span(host_values_)));
  return host_values_;
}

Matrix Decoder::start_forward(Batches batches) {
  expect(options_.training(), "a decoder made for training");
  store_.begin_pass(training_visits_);
  load_batches(batches);
  return run_head(run_layers(/*keep=*/true, {}), /*for_backward=*/true);
}

void Decoder::backward(std::span<const float> token_weights) {
  const int64_t scored = std::ssize(joined_.scored_rows);
  const Matrix grad_scored = grad_scored_.top(scored);
  const Matrix grad_normed = head_.backward(token_weights);
  const unit::UnitView& norm = store_.acquire(model_.final_norm_unit);
  kernels_.zero(grad_scored);
  norm_backward(kernels_, scored_stream_.top(scored), norm.parameters[0], model_.config.norm_eps, grad_normed,
                grad_scored, norm.grad_write);
  store_.release();

  const Matrix grad = streams_.back().top(joined_.tokens());
  layers_backward(grad);
  if (model_.trains_base) vocabulary_backward(grad);
  store_.end_pass();
}

void Decoder::predict(const unit::PackedBatch& batch, const KeyValueCache& cache, const Matrix& logits) {
  store_.begin_pass(forward_visits_);
  load_batches(std::span(&batch, 1));
  const Matrix hidden = run_layers(/*keep=*/false, cache);
  for (const VocabularyBlock& block : model_.head) {
    const Matrix& weight = store_.acquire(block.unit).parameters[0].weight;
    kernels_.multiply_by_weight({hidden, ops::transposed(weight), logits.col_range(block.first_id, block.ids),
                                 Write::kOverwrite, options_.int8});
    store_.release();
  }
  store_.end_pass();
}

void Decoder::load_batches(Batches batches) {
  expect(!batches.empty(), "a micro-batch, if only an empty one");
  batches_ = batches;
  joined_.clear();
  const std::vector<float>& frequencies = model_.config.rope_frequencies;
  float* angles = host_angles_.row<float>(0);
  for (const unit::PackedBatch& batch : batches) {
    expect(batch.tokens() <= options_.micro_batch_tokens && joined_.tokens() + batch.tokens() <= options_.pass_tokens,
           "a pass within the planned size");
    for (const int32_t row : batch.scored_rows) joined_.scored_rows.push_back(joined_.tokens() + row);
    joined_.ids.insert(joined_.ids.end(), batch.ids.begin(), batch.ids.end());
    joined_.targets.insert(joined_.targets.end(), batch.targets.begin(), batch.targets.end());
    for (const int32_t position : batch.positions) {
      for (size_t j = 0; j < frequencies.size(); ++j) {
        sincosf(static_cast<float>(position) * frequencies[j], angles + frequencies.size() + j, angles + j);
      }
      angles += 2 * frequencies.size();
    }
  }
  const int64_t tokens = joined_.tokens();
  kernels_.copy(ops::host_matrix(std::span(joined_.ids)), ids_.top(tokens).flat());
  kernels_.copy(ops::host_matrix(std::span(joined_.scored_rows)),
                scored_rows_.top(std::ssize(joined_.scored_rows)).flat());
  kernels_.copy(host_angles_.top(tokens), angles_.top(tokens));
}

// Returns the final norm's output for the scored rows. With `keep`, leaves what the backward pass needs.
Matrix Decoder::run_layers(bool keep, const KeyValueCache& cache) {
  const int64_t tokens = joined_.tokens();
  for (const VocabularyBlock& block : model_.embedding) {
    const Matrix& table = store_.acquire(block.unit).parameters[0].weight;
    if (tokens > 0) kernels_.gather_rows(table, block.first_id, ids_.top(tokens), streams_[0].top(tokens));
    store_.release();
  }

  Matrix out = streams_[0];
  for (int64_t layer = 0; layer < model_.config.layers; ++layer) {
    if (keep && layer >= model_.lowest_trained_layer) out = streams_[layer - model_.lowest_trained_layer + 1];
    for_each_call(layer, keep, [&](LayerCall& call, const BatchRows& rows) {
      if (!cache.empty()) call.cache = cache[layer];
      if (rows.tokens > 0)
        layer_.forward(call, call.wanted.rows ? rows.scored_of(scored_stream_) : rows.tokens_of(out));
    });
  }

  const int64_t scored = std::ssize(joined_.scored_rows);
  const Matrix& weight = store_.acquire(model_.final_norm_unit).parameters[0].weight;
  if (scored > 0) {
    kernels_.rms_norm(scored_stream_.top(scored), weight, model_.config.norm_eps, scored_normed_.top(scored));
  }
  store_.release();
  return scored_normed_.top(scored);
}

Matrix Decoder::run_head(const Matrix& hidden, bool for_backward) {
  head_.begin(hidden, joined_.targets, for_backward);
  for (const VocabularyBlock& block : model_.head) {
    head_.add_block(block, store_.acquire(block.unit).parameters[0].weight);
    store_.release();
  }
  return head_.finish();
}

void Decoder::layers_backward(const Matrix& grad) {
  for (int64_t layer = model_.config.layers - 1; layer >= model_.lowest_trained_layer; --layer) {
    bool written = false;
    for_each_call(layer, /*keep=*/true, [&](const LayerCall& call, const BatchRows& rows) {
      const Write write = std::exchange(written, true) ? Write::kAdd : call.view.grad_write;
      if (call.in.rows == 0) {
        for (const unit::ParameterView& parameter : call.view.parameters) {
          if (write == Write::kOverwrite) kernels_.zero(parameter.grad);
        }
        return;
      }
      if (options_.recompute) layer_.forward(call, {});
      layer_.backward(call, rows.tokens_of(grad), write,
                      /*input_grad_wanted=*/model_.trains_base || layer > model_.lowest_trained_layer,
                      rows.scored_of(grad_scored_));
    });
  }
}

// The head's gradient waits until now so that, when tied, it travels together with the embedding's.
void Decoder::vocabulary_backward(const Matrix& grad) {
  const auto add_embedding_gradient = [&](const VocabularyBlock& block, const Matrix& table) {
    if (grad.rows > 0) kernels_.scatter_add_rows(grad, ids_.top(grad.rows), block.first_id, table);
  };
  for (const VocabularyBlock& block : model_.head) {
    const unit::UnitView& view = store_.acquire(block.unit);
    head_.weight_gradient(block, view.parameters[0], view.grad_write);
    if (model_.config.tied) add_embedding_gradient(block, view.parameters[0].grad);
    store_.release();
  }
  if (model_.config.tied) return;
  for (const VocabularyBlock& block : model_.embedding) {
    const unit::UnitView& view = store_.acquire(block.unit);
    if (view.grad_write == Write::kOverwrite) kernels_.zero(view.parameters[0].grad);
    add_embedding_gradient(block, view.parameters[0].grad);
    store_.release();
  }
}

}  // namespace shardtune::model
