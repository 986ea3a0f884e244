#pragma once

#include "model/blocks/residual_block.h"

namespace shardtune::model {

// A branch that mixes tokens, and ends in a linear module. That one works only on the rows that are wanted.
class Mixer : public ResidualBlock {
 public:
  bool mixes_tokens() const final { return true; }

 protected:
  Mixer(int64_t hidden, const Residual& residual) : ResidualBlock(hidden, residual, Input::kProjected) {}

  // Once, after the linear modules that come before it.
  void declare_output(const Module& out);

  // Fills the saved buffers, beginning with `project_input`.
  virtual void mix(const BlockCall& call) const = 0;

  // The last module's input [tokens, its inputs] in the compute type, from the saved buffers. The backward pass calls
  // this too, before `mix_backward`.
  virtual ops::Matrix mixed(const BlockCall& call) const = 0;

  // May leave rubbish in `grad_mixed`. Ends by giving `grad_in` to `input_backward`.
  virtual void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const = 0;

  // A site for dropout that no linear module has.
  uint32_t own_site(const BlockCall& call) const;

 private:
  void branch(const BlockCall& call, const ops::Matrix& out, ops::Write write) const final;
  void branch_backward(const BlockCall& call, const ops::Matrix& grad_out, const ops::Matrix& grad_in) const final;

  LinearId out_;
  BufferId wanted_;       // A tile of the wanted rows of the mixed values,
  BufferId grad_wanted_;  // and of their gradient.
  BufferId grad_mixed_;
};

}  // namespace shardtune::model
