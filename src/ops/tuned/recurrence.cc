// The recurrence of one head, a chunk of tokens at a time, so that it is made of small matmuls.
//
// Let S be the state at a chunk's start, and for its tokens t >= s let D[t, s] be the decay from s to t, e[t] that from
// the start to t, and r[t] that from t to the end. With N = D * Q K^T, and M = D * K K^T below its diagonal,
//   W = V - e * K S - M U,  U = strength * W     (row by row; Mamba2 has W = V),
//   out = e * Q S + N U,    and the next state is  e[last] S + (r * K)^T U.
// The backward pass keeps each chunk's S and W from one more sweep, and then takes these in reverse.
//
// In a tree, chunks end at the forks. Each branch starts from the state there, whose gradient is the sum of theirs.
#include <array>
#include <cmath>
#include <vector>

#include "ops/trees.h"
#include "ops/tuned/attention_tasks.h"
#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/recurrence.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/recurrence_chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// What one value head of one tree adds to the gradients of its parameters.
struct HeadGradients {
  float log_decay = 0;
  float rate_bias = 0;
  float skip = 0;
};

// Takes the gradients of a chunk's output and next state back to its inputs and its own state.
class ChunkBackward {
 public:
  ChunkBackward(const Recurrence& call, const RecurrenceGradients& grads, float*& scratch)
      : call_(call),
        grads_(grads),
        grad_state_(Tile::take(scratch, padded_width(call.key_dim), padded_width(call.value_dim()))),
        turned_(Tile::take(scratch, grad_state_.cols, std::max(grad_state_.rows, kChunk))),
        grad_out_(Tile::take(scratch, kChunk, grad_state_.cols)),
        grad_w_(Tile::take(scratch, kChunk, grad_state_.cols)),
        grad_q_(Tile::take(scratch, kChunk, grad_state_.rows)),
        grad_k_(Tile::take(scratch, kChunk, grad_state_.rows)),
        grad_n_(Tile::take(scratch, kChunk, kChunk)),
        grad_m_(Tile::take(scratch, kChunk, kChunk)) {}

  // That of the state after the chunk to come, and then of the one before it.
  const Tile& grad_state() const { return grad_state_; }

  // `chunk` has its queries and updates. The first value head of a key head overwrites that one's gradients.
  void run(Chunk& chunk, const Tile& state, const Tile& w, Write key_write, HeadGradients& sums) {
    chunk.read(grads_.out, chunk.head, call_.value_dim(), grad_out_);
    grad_log_kept_.fill(0);
    through_updates(chunk, w);
    write_values(chunk, sums);
    through_scores(chunk);
    through_state(chunk, state);
    write_heads(chunk, chunk.q, grad_q_, chunk.query_scales, chunk.query_length(), grads_.query, key_write);
    write_heads(chunk, chunk.k, grad_k_, chunk.key_scales, 1, grads_.key, key_write);
    write_gates(chunk, sums);
  }

 private:
  // Leaves W's gradient, by the forward substitution in reverse.
  void through_updates(Chunk& chunk, const Tile& w) {
    const Tile grad = grad_w_.top(chunk.rows);
    multiply(chunk.n.turned(), grad_out_.top(chunk.rows), grad, Write::kOverwrite);
    multiply(chunk.lasting_keys().plain(), grad_state_, grad, Write::kAdd);
    for (int64_t end = chunk.rows; end > 0; end -= kRowGroup) {
      const int64_t first = end - kRowGroup;
      if (call_.is_delta_rule()) {
        multiply({chunk.minus_m.row(end) + first, 1, kChunk}, grad.part(end, chunk.rows - end),
                 grad.part(first, kRowGroup), Write::kAdd);
      }
      for (int64_t t = end - 1; t >= first; --t) {
        for (int64_t later = t + 1; call_.is_delta_rule() && later < end; ++later)
          add_scaled(grad.row(later), chunk.minus_m.row(later)[t], grad.cols, grad.row(t));
        grad_strengths_[t] = dot(grad.row(t), w.row(t), grad.cols);
        scale(grad.row(t), chunk.strengths[t], grad.cols, grad.row(t));
      }
    }
  }

  void write_values(Chunk& chunk, HeadGradients& sums) const {
    for (int64_t t = 0; t < chunk.count; ++t) {
      const float* grad = grad_w_.row(t);
      if (call_.skip) {
        // The values are not needed again, so their rows can hold the sum.
        sums.skip += dot(grad_out_.row(t), chunk.v.row(t), chunk.v.cols);
        scale(grad_out_.row(t), chunk.of_head(call_.skip), chunk.v.cols, chunk.v.row(t));
        add_scaled(grad, 1, chunk.v.cols, chunk.v.row(t));
        grad = chunk.v.row(t);
      }
      chunk.write(grad, t, chunk.head, call_.value_dim(), grads_.value, Write::kOverwrite);
    }
  }

  // Leaves the gradients of Q K^T and, as a symmetric matrix, of K K^T.
  void through_scores(const Chunk& chunk) {
    const Tile u_turned = turn(chunk.u.top(chunk.rows), turned_.data);
    multiply(grad_out_.plain(), u_turned, grad_n_.corner(chunk.rows), Write::kOverwrite);
    if (call_.is_delta_rule()) multiply(grad_w_.plain(), u_turned, grad_m_.corner(chunk.rows), Write::kOverwrite);
    for (int64_t t = 0; t < chunk.rows; ++t) {
      for (int64_t s = 0; s < t; ++s) {
        float of_decay = grad_n_.row(t)[s] * chunk.n.row(t)[s];
        grad_n_.row(t)[s] *= chunk.decay.row(t)[s];
        grad_n_.row(s)[t] = 0;
        if (call_.is_delta_rule()) {
          of_decay += grad_m_.row(t)[s] * chunk.minus_m.row(t)[s];
          grad_m_.row(s)[t] = grad_m_.row(t)[s] *= -chunk.decay.row(t)[s];
        }
        grad_log_kept_[t] += of_decay;
        grad_log_kept_[s] -= of_decay;
      }
      grad_m_.row(t)[t] = 0;
    }
  }

  // Completes the gradients of the queries and keys, and moves that of the state back to the chunk's start.
  void through_state(const Chunk& chunk, const Tile& state) {
    const int64_t last = chunk.count - 1;
    const Tile q = chunk.q.top(chunk.rows);
    const Tile k = chunk.k.top(chunk.rows);
    const Tile grad_q = grad_q_.top(chunk.rows);
    const Tile grad_k = grad_k_.top(chunk.rows);
    const Tile grad_out = grad_out_.top(chunk.rows);
    const Tile grad_w = grad_w_.top(chunk.rows);

    multiply(chunk.u.plain(), turn(grad_state_, turned_.data), grad_k, Write::kOverwrite);
    for (int64_t t = 0; t < chunk.count; ++t) {
      scale(grad_k.row(t), chunk.until_end(t), k.cols, grad_k.row(t));
      // The keys' whole share comes below, with the other sign.
      const float along = dot(grad_k.row(t), k.row(t), k.cols);
      grad_log_kept_[t] -= 2 * along;
      grad_log_kept_[last] += along;
      scale(grad_out.row(t), chunk.since_start[t], grad_out.cols, grad_out.row(t));
      scale(grad_w.row(t), -chunk.since_start[t], grad_w.cols, grad_w.row(t));
    }
    const Tile state_turned = turn(state, turned_.data);
    multiply(grad_out.plain(), state_turned, grad_q, Write::kOverwrite);
    if (call_.is_delta_rule()) multiply(grad_w.plain(), state_turned, grad_k, Write::kAdd);
    for (int64_t t = 0; t < chunk.count; ++t)
      grad_log_kept_[t] += dot(grad_q.row(t), q.row(t), q.cols) + dot(grad_k.row(t), k.row(t), k.cols);

    multiply(grad_n_.plain(), k, grad_q, Write::kAdd);
    multiply(grad_n_.turned(), q, grad_k, Write::kAdd);
    if (call_.is_delta_rule()) multiply(grad_m_.plain(), k, grad_k, Write::kAdd);

    scale(grad_state_.data, chunk.since_start[last], grad_state_.size(), grad_state_.data);
    grad_log_kept_[last] += dot(grad_state_.data, state.data, state.size());
    multiply(q.turned(), grad_out, grad_state_, Write::kAdd);
    if (call_.is_delta_rule()) multiply(k.turned(), grad_w, grad_state_, Write::kAdd);
  }

  // `heads` were multiplied by `scales` to give them `length`.
  void write_heads(const Chunk& chunk, const Tile& heads, const Tile& grad, const PerToken& scales, float length,
                   const Matrix& out, Write write) const {
    for (int64_t t = 0; t < chunk.count; ++t) {
      if (call_.is_delta_rule()) {
        add_scaled(heads.row(t), -dot(heads.row(t), grad.row(t), grad.cols) / (length * length), grad.cols,
                   grad.row(t));
        scale(grad.row(t), scales[t], grad.cols, grad.row(t));
      }
      chunk.write(grad.row(t), t, chunk.key_head(), call_.key_dim, out, write);
    }
  }

  void write_gates(const Chunk& chunk, HeadGradients& sums) const {
    const float decay_rate = std::exp(chunk.of_head(call_.log_decay));
    float grad_log_decay = 0;  // Of one token's decay, which all the later ones share.
    for (int64_t t = chunk.count - 1; t >= 0; --t) {
      grad_log_decay += grad_log_kept_[t];
      sums.log_decay -= grad_log_decay * decay_rate * chunk.rates[t];
      float grad_rate = -grad_log_decay * decay_rate;
      if (call_.is_delta_rule()) {
        const float grad = grad_strengths_[t] * chunk.strengths[t] * (1 - chunk.strengths[t]);
        chunk.write(&grad, t, chunk.head, 1, grads_.strength, Write::kOverwrite);
      } else {
        grad_rate += grad_strengths_[t];
      }
      grad_rate *= chunk.rate_slopes[t];
      sums.rate_bias += grad_rate;
      chunk.write(&grad_rate, t, chunk.head, 1, grads_.rate, Write::kOverwrite);
    }
  }

  const Recurrence& call_;
  const RecurrenceGradients& grads_;
  Tile grad_state_;
  Tile turned_;
  Tile grad_out_;
  Tile grad_w_;
  Tile grad_q_;
  Tile grad_k_;
  Tile grad_n_;
  Tile grad_m_;
  PerToken grad_log_kept_{};
  PerToken grad_strengths_{};
};

// The call's segments, cut at the forks. A thread walks a tree depth first, and keeps only what lies on its path.
struct Pieces {
  explicit Pieces(const Recurrence& call) : all(cut_at_forks(call.segments)), trees(trees_of(all)) {
    for (const Segment& piece : all) {
      depths.push_back(piece.is_branch() ? depths[piece.parent] + 1 : 0);
      first_chunks.push_back(piece.is_branch() ? first_chunks[piece.parent] + chunks_of(piece.parent) : 0);
      levels = std::max(levels, depths.back() + 1);
      most_chunks = std::max(most_chunks, first_chunks.back() + ceil_div(piece.queries, kChunk));
    }
  }

  int64_t chunks_of(int64_t index) const { return ceil_div(all[index].queries, kChunk); }
  bool forks(int64_t index) const { return index + 1 < std::ssize(all) && all[index + 1].parent == index; }

  std::vector<Segment> all;
  std::vector<Tree> trees;
  std::vector<int64_t> depths;
  std::vector<int64_t> first_chunks;  // How many lie on the path before each.
  int64_t levels = 0;
  int64_t most_chunks = 0;
};

// No fewer than either pass takes, if it keeps so many `chunks` or states.
int64_t thread_floats(const Recurrence& call, int64_t chunks) {
  const int64_t key_width = std::max(padded_width(call.key_dim), kChunk);
  const int64_t value_width = padded_width(call.value_dim());
  return (chunks + 3) * (key_width + kChunk) * value_width + kChunk * (6 * key_width + 4 * value_width + 5 * kChunk);
}

// Goes on from `state`, unless the call has one for the text, and leaves the last there if the piece `forks`.
// `out` holds W until the output is made.
void scan_piece(Chunk& chunk, const Segment& segment, int64_t head, bool forks, const Tile& state, const Tile& out) {
  const Recurrence& call = chunk.call;
  const int64_t width = call.value_dim();
  float* const kept = call.states ? call.states.row<float>(segment.text) + head * call.key_dim * width : nullptr;
  for (int64_t row = 0; kept != nullptr && !segment.begins_text() && row < call.key_dim; ++row)
    std::copy_n(kept + row * width, width, state.row(row));

  for (int64_t first = 0; first < segment.queries; first += kChunk) {
    chunk.load(segment, head, first, /*with_queries=*/true);
    chunk.solve(state, out);
    const Tile rows = out.top(chunk.rows);
    multiply(chunk.q.plain(), state, rows, Write::kOverwrite);
    for (int64_t t = 0; t < chunk.count; ++t) scale(out.row(t), chunk.since_start[t], out.cols, out.row(t));
    multiply(chunk.n.plain(), chunk.u.top(chunk.rows), rows, Write::kAdd);
    for (int64_t t = 0; t < chunk.count; ++t) {
      if (call.skip) add_scaled(chunk.v.row(t), chunk.of_head(call.skip), out.cols, out.row(t));
      chunk.write(out.row(t), t, head, width, call.out, Write::kOverwrite);
    }
    if (kept != nullptr || forks || first + kChunk < segment.queries) chunk.advance(state, state);
  }
  for (int64_t row = 0; kept != nullptr && row < call.key_dim; ++row)
    std::copy_n(state.row(row), width, kept + row * width);
}

void scan_head(const Recurrence& call, const Pieces& pieces, const Tree& tree, int64_t head, float* scratch) {
  Chunk chunk(call, scratch);
  const Tile states = Tile::take(scratch, pieces.levels * chunk.k.cols, chunk.v.cols);
  const Tile out = Tile::take(scratch, kChunk, chunk.v.cols);
  for (int64_t index = tree.root; index < tree.end; ++index) {
    const Tile state = states.part(pieces.depths[index] * chunk.k.cols, chunk.k.cols);
    if (index == tree.root) {
      std::fill_n(state.data, state.size(), 0.0F);
    } else {
      std::copy_n(state.data - state.size(), state.size(), state.data);
    }
    scan_piece(chunk, pieces.all[index], head, pieces.forks(index), state, out);
  }
}

// A piece is swept forward when the walk enters it, and taken backward once all its branches have been.
class TreeBackward {
 public:
  TreeBackward(const Recurrence& call, const RecurrenceGradients& grads, const Pieces& pieces, float* scratch)
      : pieces_(pieces),
        chunk_(call, scratch),
        backward_(call, grads, scratch),
        states_(Tile::take(scratch, pieces.most_chunks * chunk_.k.cols, chunk_.v.cols)),
        residuals_(Tile::take(scratch, pieces.most_chunks * kChunk, chunk_.v.cols)),
        grad_ends_(Tile::take(scratch, pieces.levels * chunk_.k.cols, chunk_.v.cols)) {}

  void run(const Tree& tree, int64_t head, Write key_write, HeadGradients& sums) {
    std::fill_n(states_.data, state_of(0).size(), 0.0F);
    for (int64_t index = tree.root; index < tree.end; ++index) {
      enter(index, head);
      const int64_t next_parent = index + 1 < tree.end ? pieces_.all[index + 1].parent : -1;
      for (int64_t done = index; done != next_parent; done = pieces_.all[done].parent)
        leave(done, head, key_write, sums);
    }
  }

 private:
  Tile state_of(int64_t slot) const { return states_.part(slot * chunk_.k.cols, chunk_.k.cols); }
  Tile w_of(int64_t slot) const { return residuals_.part(slot * kChunk, kChunk); }
  Tile grad_end_of(int64_t piece) const {
    return grad_ends_.part(pieces_.depths[piece] * chunk_.k.cols, chunk_.k.cols);
  }

  void enter(int64_t piece, int64_t head) {
    const int64_t chunks = pieces_.chunks_of(piece);
    for (int64_t index = 0; index < chunks; ++index) {
      const int64_t slot = pieces_.first_chunks[piece] + index;
      chunk_.load(pieces_.all[piece], head, index * kChunk, /*with_queries=*/false);
      chunk_.solve(state_of(slot), w_of(slot));
      if (index + 1 < chunks || pieces_.forks(piece)) chunk_.advance(state_of(slot), state_of(slot + 1));
    }
    std::fill_n(grad_end_of(piece).data, state_of(0).size(), 0.0F);
  }

  void leave(int64_t piece, int64_t head, Write key_write, HeadGradients& sums) {
    const Segment& own = pieces_.all[piece];
    const Tile& grad = backward_.grad_state();
    std::copy_n(grad_end_of(piece).data, grad.size(), grad.data);
    for (int64_t index = pieces_.chunks_of(piece) - 1; index >= 0; --index) {
      const int64_t slot = pieces_.first_chunks[piece] + index;
      chunk_.load(own, head, index * kChunk, /*with_queries=*/true);
      for (int64_t t = 0; t < chunk_.rows; ++t)
        scale(w_of(slot).row(t), chunk_.strengths[t], chunk_.u.cols, chunk_.u.row(t));
      backward_.run(chunk_, state_of(slot), w_of(slot), key_write, sums);
    }
    if (own.is_branch()) add_scaled(grad.data, 1, grad.size(), grad_end_of(own.parent).data);
  }

  const Pieces& pieces_;
  Chunk chunk_;
  ChunkBackward backward_;
  Tile states_;     // S for each chunk on the path,
  Tile residuals_;  // and W.
  Tile grad_ends_;  // For each piece on it, the gradient of its last state.
};

void scan(const Recurrence& call, Scratch& per_thread) {
  expect(!call.states || !has_branches(call.segments), "no branches when generating");
  const Pieces pieces(call);
  const int64_t floats = thread_floats(call, pieces.levels);
  float* const scratch = per_thread.get<float>(thread_count() * floats);
  const int64_t heads = call.value_heads();
  parallel_tasks(std::ssize(pieces.trees) * heads, [&](int64_t task) {
    scan_head(call, pieces, pieces.trees[task / heads], task % heads, scratch + thread_index() * floats);
  });
}

// A task takes the value heads of one key head, in order.
void scan_backward(const Recurrence& call, const RecurrenceGradients& grads, Scratch& per_thread) {
  const Pieces pieces(call);
  const int64_t floats = thread_floats(call, pieces.most_chunks + pieces.levels);
  float* const scratch = per_thread.get<float>(thread_count() * floats);
  const int64_t heads = call.value_heads();
  const int64_t group = heads / call.key_heads();
  std::vector<HeadGradients> sums(pieces.trees.size() * heads);
  parallel_tasks(std::ssize(pieces.trees) * call.key_heads(), [&](int64_t task) HWY_ATTR {
    TreeBackward backward(call, grads, pieces, scratch + thread_index() * floats);
    for (int64_t index = task * group; index < (task + 1) * group; ++index) {
      backward.run(pieces.trees[index / heads], index % heads, index % group == 0 ? Write::kOverwrite : Write::kAdd,
                   sums[index]);
    }
  });
  for (int64_t index = 0; const HeadGradients& sum : sums) {
    const int64_t head = index++ % heads;
    if (grads.log_decay) grads.log_decay.row<float>(0)[head] += sum.log_decay;
    if (grads.rate_bias) grads.rate_bias.row<float>(0)[head] += sum.rate_bias;
    if (grads.skip) grads.skip.row<float>(0)[head] += sum.skip;
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(scan);
HWY_EXPORT(scan_backward);

void TunedKernels::recurrence(const Recurrence& call) { HWY_DYNAMIC_DISPATCH(scan)(call, per_thread_); }

void TunedKernels::recurrence_backward(const Recurrence& call, const RecurrenceGradients& grads) {
  HWY_DYNAMIC_DISPATCH(scan_backward)(call, grads, per_thread_);
}

}  // namespace shardtune::ops::tuned
#endif
