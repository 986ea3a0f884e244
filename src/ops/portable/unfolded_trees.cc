#include "ops/portable/unfolded_trees.h"

#include <ATen/ops/empty.h>

#include <limits>

#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

constexpr int64_t kAllAncestors = std::numeric_limits<int64_t>::max();

// Matrices that last as long as this does. Their memory is not used again before the stream is done with it.
class Temporaries {
 public:
  explicit Temporaries(Kernels& kernels) : view_(viewer_of(kernels)) {}

  Matrix take(int64_t rows, int64_t cols, DType type) {
    view_.make_current();
    held_.push_back(at::empty({rows, cols}, at::TensorOptions(scalar_type(type)).device(view_.device)));
    return {static_cast<std::byte*>(held_.back().data_ptr()), type, Place::kDevice, rows, cols, cols};
  }

 private:
  const TensorViewer& view_;
  std::vector<at::Tensor> held_;
};

// Neighbouring segments that go through a kernel together, each behind the rows that it borrows from its ancestors.
struct UnfoldedPart {
  void add(const Segment& own, std::span<const int32_t> borrowed) {
    if (whole.empty()) first_own = own.first_query;
    const int64_t first = rows();
    const int64_t length = std::ssize(borrowed) + own.queries;
    whole.push_back({first, length, first, length});
    own_queries.push_back({std::ssize(places), own.queries, first, length});
    sources.insert(sources.end(), borrowed.begin(), borrowed.end());
    owners.resize(sources.size(), -1);
    for (int64_t row = own.first_query; row < own.first_query + own.queries; ++row) {
      places.push_back(static_cast<int32_t>(rows()));
      sources.push_back(static_cast<int32_t>(row));
      owners.push_back(static_cast<int32_t>(row));
    }
  }

  int64_t rows() const { return std::ssize(sources); }

  int64_t first_own = 0;             // In the micro-batch.
  std::vector<Segment> whole;        // With all the unfolded rows as queries,
  std::vector<Segment> own_queries;  // or with only the segments' own, counted from `first_own`.
  std::vector<int32_t> sources;      // For each unfolded row, the micro-batch's,
  std::vector<int32_t> owners;       // and the same with -1 where it is borrowed.
  std::vector<int32_t> places;       // For each of the segments' own rows, the unfolded one.
};

// A segment borrows at most the last `reach` rows before it.
std::vector<UnfoldedPart> unfold(std::span<const Segment> segments, int64_t reach, int64_t most_rows) {
  std::vector<UnfoldedPart> parts(1);
  for (const Tree& tree : trees_of(segments)) {
    for (const Segment& own : segments.subspan(tree.root, tree.end - tree.root)) {
      std::vector<int32_t> borrowed;
      for (int64_t age = std::min(reach, own.first_position()); age > 0; --age)
        borrowed.push_back(static_cast<int32_t>(row_before(segments, own, age)));
      if (parts.back().rows() + std::ssize(borrowed) + own.queries > most_rows) parts.emplace_back();
      parts.back().add(own, borrowed);
    }
  }
  return parts;
}

// Moves rows between the micro-batch and one part. Absent matrices stay absent.
class PartRows {
 public:
  PartRows(Kernels& kernels, const UnfoldedPart& part) : kernels_(kernels), part_(part), memory_(kernels) {
    std::vector<int32_t> all = part.sources;
    all.insert(all.end(), part.owners.begin(), part.owners.end());
    all.insert(all.end(), part.places.begin(), part.places.end());
    tables_ = memory_.take(std::ssize(all), 1, DType::kI32);
    kernels.copy(host_matrix(std::span(all)), tables_.flat());
  }

  Matrix own(const Matrix& all) const { return all.row_range(part_.first_own, std::ssize(part_.places)); }
  Matrix blank(const Matrix& like) { return like ? memory_.take(part_.rows(), like.cols, like.type) : Matrix(); }

  Matrix gathered(const Matrix& all) {
    const Matrix copy = blank(all);
    if (all) kernels_.gather_rows(all, 0, tables_.top(part_.rows()), copy);
    return copy;
  }

  // With zeros for the borrowed rows, whose output is another segment's.
  Matrix gathered_gradient(const Matrix& all) {
    const Matrix copy = blank(all);
    kernels_.zero(copy);
    kernels_.gather_rows(all, 0, tables_.row_range(part_.rows(), part_.rows()), copy);
    return copy;
  }

  void write_own(const Matrix& unfolded, const Matrix& all) const {
    kernels_.gather_rows(unfolded, 0, tables_.row_range(2 * part_.rows(), std::ssize(part_.places)), own(all));
  }

  void add_all(const Matrix& unfolded, const Matrix& sums) const {
    if (sums) kernels_.scatter_add_rows(unfolded, tables_.top(part_.rows()), 0, sums);
  }

 private:
  Kernels& kernels_;
  const UnfoldedPart& part_;
  Temporaries memory_;
  Matrix tables_;  // [sources, owners and places, 1]
};

// A gradient with a row for each token, as the parts add to it.
class RowSums {
 public:
  RowSums(Kernels& kernels, Temporaries& memory, const Matrix& result)
      : kernels_(kernels),
        result_(result),
        sums_(result.type == DType::kF32 ? result : memory.take(result.rows, result.cols, DType::kF32)) {
    if (sums_) kernels.zero(sums_);
  }

  const Matrix& sums() const { return sums_; }
  void finish() const {
    if (sums_.data != result_.data) kernels_.copy(sums_, result_);
  }

 private:
  Kernels& kernels_;
  Matrix result_;
  Matrix sums_;
};

std::vector<UnfoldedPart> parts_of(const Attention& call) {
  return unfold(call.segments, kAllAncestors, most_unfolded_keys(call.key.rows));
}

std::vector<UnfoldedPart> parts_of(const Convolution& call) {
  return unfold(call.segments, call.weight.cols - 1, most_unfolded_to_convolve(call.in.rows));
}

std::vector<UnfoldedPart> parts_of(const Recurrence& call) {
  return unfold(call.segments, kAllAncestors, call.query.rows);
}

Attention call_for(const UnfoldedPart& part, PartRows& rows, Attention call) {
  for (Matrix* by_query : {&call.query, &call.out, &call.log_sum_exp, &call.draw.keys}) *by_query = rows.own(*by_query);
  call.key = rows.gathered(call.key);
  call.value = rows.gathered(call.value);
  call.segments = part.own_queries;
  return call;
}

// These two leave `out` absent.
Convolution call_for(const UnfoldedPart& part, PartRows& rows, Convolution call) {
  call.in = rows.gathered(call.in);
  call.out = {};
  call.segments = part.whole;
  return call;
}

Recurrence call_for(const UnfoldedPart& part, PartRows& rows, Recurrence call) {
  for (Matrix* in : {&call.query, &call.key, &call.value, &call.rate, &call.strength}) *in = rows.gathered(*in);
  call.out = {};
  call.segments = part.whole;
  return call;
}

template <typename Call>
void run_unfolded(Kernels& kernels, void (Kernels::*kernel)(const Call&), const Call& call) {
  expect(!call.states, "no branches when generating");
  for (const UnfoldedPart& part : parts_of(call)) {
    PartRows rows(kernels, part);
    Call flat = call_for(part, rows, call);
    flat.out = rows.blank(call.out);
    (kernels.*kernel)(flat);
    rows.write_own(flat.out, call.out);
  }
}

// `summed` are the gradients of the operands that are copied out.
template <typename Call, typename Gradients>
void run_unfolded_backward(Kernels& kernels, void (Kernels::*kernel)(const Call&, const Gradients&), const Call& call,
                           const Gradients& grads, const std::vector<Matrix Gradients::*>& summed) {
  Temporaries memory(kernels);
  std::vector<RowSums> sums;
  sums.reserve(summed.size());
  for (const auto operand : summed) sums.emplace_back(kernels, memory, grads.*operand);
  for (const UnfoldedPart& part : parts_of(call)) {
    PartRows rows(kernels, part);
    Gradients flat = grads;
    if constexpr (std::is_same_v<Call, Attention>) {
      flat.out = rows.own(grads.out);
      flat.query = rows.own(grads.query);
    } else {
      flat.out = rows.gathered_gradient(grads.out);
    }
    for (const auto operand : summed) flat.*operand = rows.blank(grads.*operand);
    (kernels.*kernel)(call_for(part, rows, call), flat);
    for (size_t i = 0; i < summed.size(); ++i) rows.add_all(flat.*summed[i], sums[i].sums());
  }
  for (const RowSums& sum : sums) sum.finish();
}

}  // namespace

void attend_unfolded(Kernels& kernels, const Attention& call) {
  for (const UnfoldedPart& part : parts_of(call)) {
    PartRows rows(kernels, part);
    kernels.attention(call_for(part, rows, call));
  }
}

void attend_unfolded_backward(Kernels& kernels, const Attention& call, const AttentionGradients& grads) {
  run_unfolded_backward(kernels, &Kernels::attention_backward, call, grads,
                        {&AttentionGradients::key, &AttentionGradients::value});
}

void convolve_unfolded(Kernels& kernels, const Convolution& call) {
  run_unfolded(kernels, &Kernels::convolution, call);
}

void convolve_unfolded_backward(Kernels& kernels, const Convolution& call, const ConvolutionGradients& grads) {
  run_unfolded_backward(kernels, &Kernels::convolution_backward, call, grads, {&ConvolutionGradients::in});
}

void scan_unfolded(Kernels& kernels, const Recurrence& call) { run_unfolded(kernels, &Kernels::recurrence, call); }

void scan_unfolded_backward(Kernels& kernels, const Recurrence& call, const RecurrenceGradients& grads) {
  using Grads = RecurrenceGradients;
  run_unfolded_backward(kernels, &Kernels::recurrence_backward, call, grads,
                        {&Grads::query, &Grads::key, &Grads::value, &Grads::rate, &Grads::strength});
}

}  // namespace shardtune::ops::portable
