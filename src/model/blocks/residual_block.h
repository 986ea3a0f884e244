#pragma once

#include <optional>

#include "model/block_call.h"

namespace shardtune::model {

// What surrounds a branch:  out = in + scale * after(branch(before(in))).
struct Residual {
  std::optional<NormModule> before;
  std::optional<NormModule> after;
  float scale = 1;
};

// A block that adds a branch to the residual stream, as attention and an MLP do.
class ResidualBlock : public Block {
 public:
  void forward(const BlockCall& call, const ops::Matrix& out) const final;
  void backward(const BlockCall& call, const StreamGradients& grads) const final;

 protected:
  // How the branch reads its input.
  enum class Input : uint8_t {
    kWhole,      // By `branch_input`.
    kProjected,  // Through one linear group, by `project_input` and `input_backward`, so that it is never whole.
  };

  ResidualBlock(int64_t hidden, const Residual& residual, Input input = Input::kWhole);

  // [tokens, hidden] in the compute type. It is not saved, as a norm is quicker than fetching its result from memory,
  // so each call of this makes it anew.
  ops::Matrix branch_input(const BlockCall& call) const;

  // The norm and the linear group, a tile at a time. The first overwrites `out`. The second is given the `grad_in` of
  // `branch_backward`.
  void project_input(const BlockCall& call, LinearId id, const ops::Matrix& out) const;
  void input_backward(const BlockCall& call, LinearId id, const ops::Matrix& grad_out,
                      const ops::Matrix& grad_in) const;

  // Writes `out` [output rows, hidden] in fp32. Without `out`, need only fill the saved buffers.
  virtual void branch(const BlockCall& call, const ops::Matrix& out, ops::Write write) const = 0;

  // `grad_out` is [output rows, hidden] in the compute type. Overwrites `grad_in` [tokens, hidden] in fp32, if given.
  // A branch whose input is projected only passes it on.
  virtual void branch_backward(const BlockCall& call, const ops::Matrix& grad_out,
                               const ops::Matrix& grad_in) const = 0;

 private:
  ops::Matrix branch_gradient(const BlockCall& narrow, const ops::Matrix& grad) const;
  void add_to_stream_gradient(const BlockCall& call, const ops::Matrix& grad_input, const ops::Matrix& grad) const;

  bool is_projected_;
  float scale_;
  NormId before_;
  NormId after_;
  BufferId input_;
  BufferId output_;  // The branch's, for the norm after it.
  BufferId addend_;  // What is to be scaled or added, and in the backward pass its gradient.
  BufferId grad_output_;
  BufferId grad_rounded_;
  BufferId grad_input_;
};

}  // namespace shardtune::model
