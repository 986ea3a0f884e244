#pragma once

#include "model/blocks/mixer.h"
#include "model/config.h"

// Gemma 4's embeddings for each layer. Before the first layer, each token gets `width` numbers for every layer:
//   (sqrt(width) table[token] + norm(projection(stream) / sqrt(hidden))) / sqrt(2).
namespace shardtune::model {

struct LayerEmbeddingSettings {
  Module table;       // [vocabulary, layers * width]
  Module projection;  // From the stream to as many.
  NormModule norm;    // Over each layer's `width`.
};

// Adds the layers that make them, under `name`, and returns them as [tokens, layers * width]. The table is as large as
// all the rest of the model, and so is cut into units.
Side add_layer_embeddings(const LayerEmbeddingSettings& settings, const Name& name, Config& config);

// The branch that takes in one layer's:  out(activation(gate(x)) * embedding). It mixes no tokens, but like a block
// that does it reads a side value that has all their rows.
class LayerEmbeddingInput final : public Mixer {
 public:
  LayerEmbeddingInput(const Residual& residual, const Module& gate, const Module& out, ops::Gate kind, Side embeddings,
                      int64_t layer);

 private:
  void mix(const BlockCall& call) const override;
  ops::Matrix mixed(const BlockCall& call) const override;
  void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const override;

  ops::Matrix own_part(const ops::Matrix& all) const { return all.col_range(layer_ * width_, width_); }

  int64_t layer_;
  int64_t width_;
  ops::Gate kind_;
  LinearId gate_;
  SideId embeddings_;
  BufferId gates_;
  BufferId gated_;  // In the backward pass, the gates' gradient.
};

}  // namespace shardtune::model
