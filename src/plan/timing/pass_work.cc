#include "plan/timing/pass_work.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

namespace shardtune::timing {
namespace {

// The kernels that a block calls beside its matmuls: a norm, an activation or RoPE, and its own.
constexpr double kOtherCalls = 3;

double bytes_of_weight(const unit::Parameter& parameter, ops::DType compute) {
  if (parameter.code) return static_cast<double>(4 * ops::block_words(*parameter.code)) / ops::kBlockElements;
  return static_cast<double>(std::min(bytes_of(compute), bytes_of(parameter.trained ? compute : parameter.stored)));
}

class PassCounter {
 public:
  PassCounter(const model::Architecture& model, const model::DecoderOptions& options, const Rows& rows, Pass pass)
      : model_(model), options_(options), rows_(rows), pass_(pass), tokens_(rows.tokens()) {}

  Work count() {
    const model::BlockPlan* const last_mixer = find_last_mixer();
    const int64_t lowest_kept = model::lowest_kept_layer(model_, options_);
    for (int64_t index = 0; const model::LayerPlan& layer : model_.layers) {
      const bool goes_backward = pass_ == Pass::kTraining && index >= model_.lowest_trained_layer;
      const bool is_recomputed = goes_backward && index < lowest_kept;
      for (const model::BlockPlan& plan : layer.blocks) {
        const Block block{plan, model_.units[layer.unit], goes_backward, is_recomputed};
        add_block(block, /*ends_layer=*/&plan == &layer.blocks.back());
        // From here on only the scored rows are computed.
        if (&plan == last_mixer && options_.router_weight == 0) tokens_ = rows_.scored;
      }
      ++index;
    }
    for (const model::VocabularyBlock& block : model_.head) add_head(block);
    return work_;
  }

 private:
  struct Block {
    double forward_passes() const { return is_recomputed ? 2 : 1; }

    const model::BlockPlan& plan;
    const unit::Unit& unit;
    bool goes_backward;
    bool is_recomputed;
  };

  const model::BlockPlan* find_last_mixer() const {
    const model::BlockPlan* last = nullptr;
    for (const model::LayerPlan& layer : model_.layers) {
      for (const model::BlockPlan& plan : layer.blocks) last = plan.block->mixes_tokens() ? &plan : last;
    }
    return last;
  }

  // A block's experts together have a row for each token that chose one.
  double rows_for(int64_t experts) const {
    return experts > 0 ? tokens_ * static_cast<double>(experts) * model_.config.routed_share : tokens_;
  }

  void add_block(const Block& block, bool ends_layer) {
    int64_t experts = 0;
    for (const model::LinearPlan& linear : block.plan.linears) {
      // The backward pass has no use for a layer's output.
      const bool is_last = ends_layer && &linear == &block.plan.linears.back();
      add_linear(block, linear, is_last ? 1 : block.forward_passes());
      experts = std::max(experts, linear.experts);
    }
    const double sweeps = block.forward_passes() + (block.goes_backward ? 1 : 0);
    double cached_bytes = 0;
    for (const model::Buffer& buffer : block.plan.block->buffers()) {
      const auto width = static_cast<double>(buffer.width);
      if (buffer.use == model::Buffer::Use::kDecodingState)
        cached_bytes += width * static_cast<double>(bytes_of(type_of(buffer.type, options_.compute)));
      if (buffer.is_state() || (buffer.is_for_backward() && !block.goes_backward)) continue;
      work_[kElementwise] += (buffer.is_for_backward() ? 1 : sweeps) * width * rows_for(experts);
    }
    work_[kCall] += sweeps * kOtherCalls * rows_.micro_batches;
    add_mixing(block, cached_bytes);
  }

  void add_mixing(const Block& block, double cached_bytes) {
    const model::Mixing mixing = block.plan.block->mixing();
    if (!keys_.contains(mixing.window)) keys_[mixing.window] = rows_.keys(mixing.window);
    const double keys = keys_[mixing.window];
    const auto width = static_cast<double>(mixing.query_width);
    const double times = block.forward_passes() + (block.goes_backward ? kAttentionBackward : 0);
    work_[kAttention] += times * (2 * width * keys + static_cast<double>(mixing.of_recurrence) * tokens_);
    work_[kAttentionRow] += times * width * tokens_;
    if (pass_ == Pass::kDecoding) work_[kDecodingRead] += cached_bytes * keys;
  }

  void add_linear(const Block& block, const model::LinearPlan& linear, double forward_passes) {
    const double rows = rows_for(linear.experts);
    const double matmuls = forward_passes + (block.goes_backward ? 1 : 0);
    const double matrices = matrices_taken(linear);
    for (const model::Projection& projection : linear.projections) {
      const auto weights = static_cast<double>(linear.inputs * projection.outputs);
      const unit::Parameter& weight = block.unit.parameters[projection.weight];
      add_matmul(weight, matmuls * rows * weights, matmuls * matrices * weights * rows_.micro_batches);
      if (weight.code) work_[kDequantisedWeight] += (block.goes_backward ? 2 : 1) * matrices * weights * rows_.passes;
      if (block.goes_backward && projection.trains_weight) {
        work_ += {{kPlainMatmul, rows * weights},
                  {kPackedWeight, matrices * weights * rows_.micro_batches},
                  {kCall, rows_.micro_batches}};
      }
      if (projection.lora_a != model::kAbsent) add_adapter(block, linear, projection);
    }
    work_[kCall] += matmuls * rows_.micro_batches;
  }

  // Of a stack, a micro-batch reads only the experts that some token chose.
  double matrices_taken(const model::LinearPlan& linear) const {
    if (linear.experts == 0) return 1;
    const double unchosen = std::pow(1 - model_.config.routed_share, tokens_ / std::max(rows_.micro_batches, 1.0));
    return static_cast<double>(linear.experts) * (1 - unchosen);
  }

  void add_matmul(const unit::Parameter& weight, double multiply_adds, double weights_taken) {
    if (pass_ != Pass::kDecoding) {
      work_ += {{kMatmul, multiply_adds}, {kPackedWeight, weights_taken}};
      return;
    }
    const double bytes = options_.int8 ? 1 : bytes_of_weight(weight, options_.compute);
    work_ += {{kDecodingMatmul, multiply_adds}, {kDecodingRead, bytes * weights_taken}};
  }

  void add_adapter(const Block& block, const model::LinearPlan& linear, const model::Projection& projection) {
    const auto is_adapted = [](const model::Projection& one) { return one.lora_a != model::kAbsent; };
    const double rank =
        static_cast<double>(linear.ranks) / static_cast<double>(std::ranges::count_if(linear.projections, is_adapted));
    const auto inputs = static_cast<double>(linear.inputs);
    const auto outputs = static_cast<double>(projection.outputs);
    const double rows = rows_for(linear.experts);
    // Going backward, each factor has a matmul for its own gradient and one for its input's.
    const double times = block.forward_passes() + (block.goes_backward ? 2 : 0);
    work_ += times * Work{{kThinMatmul, rows * rank * (inputs + outputs)}, {kCall, rows_.micro_batches}};
    if (pass_ == Pass::kTraining && linear.dropout > 0) work_[kElementwise] += times * rows * inputs;
    if (!linear.dora) return;
    work_[kElementwise] += times * rows * outputs;
    // Each pass measures the adapted weight anew.
    if (pass_ != Pass::kDecoding)
      work_ += rows_.passes * inputs * outputs * Work{{kThinMatmul, rank}, {kElementwise, 2}};
  }

  // One sweep gives the logits and the hidden state's gradient. The head's own needs those logits that were not kept.
  void add_head(const model::VocabularyBlock& block) {
    const bool trains = pass_ == Pass::kTraining;
    const bool is_trained = trains && block.trained;
    const double sweeps = is_trained && block.first_id + block.ids > options_.kept_ids ? 2 : 1;
    const double matmuls = sweeps + (trains ? 1 : 0);
    const auto ids = static_cast<double>(block.ids);
    const double weights = ids * static_cast<double>(model_.config.hidden);
    const double tiles = std::max(rows_.passes, rows_.scored / static_cast<double>(options_.head_tile.tokens));
    add_matmul(model_.units[block.unit].parameters.front(), matmuls * rows_.scored * weights,
               matmuls * tiles * weights);
    if (is_trained) work_ += {{kPlainMatmul, rows_.scored * weights}, {kPackedWeight, tiles * weights}};
    work_[kLogit] += sweeps * rows_.scored * ids;
    work_[kCall] += (matmuls + sweeps) * tiles * std::ceil(ids / static_cast<double>(options_.head_tile.ids));
  }

  const model::Architecture& model_;
  const model::DecoderOptions& options_;
  const Rows& rows_;
  Pass pass_;
  double tokens_;                   // That reach the block at hand.
  std::map<int64_t, double> keys_;  // By window.
  Work work_;
};

}  // namespace

Work pass_work(const model::Architecture& model, const model::DecoderOptions& options, const Rows& rows, Pass pass) {
  return PassCounter(model, options, rows, pass).count();
}

double weight_bytes(const model::Architecture& model, ops::DType compute) {
  double bytes = 0;
  for (const unit::Unit& unit : model.units) {
    for (const unit::Parameter& parameter : unit.parameters)
      bytes += static_cast<double>(parameter.size()) * bytes_of_weight(parameter, compute);
  }
  return bytes;
}

}  // namespace shardtune::timing
