// The convolution and the recurrence of hybrid models, for all of a micro-batch's samples at once.
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "ops/gpu/kernels/mixing_calls.h"
#include "ops/gpu/library/library_kernels.h"
#include "ops/portable/chunked_scan.h"
#include "ops/portable/unfolded_trees.h"

namespace shardtune::ops::gpu {
namespace {

using kernels::ShortFilter;

int64_t strips_of(const Convolution& call) { return ceil_div(call.in.rows, ShortFilter::kStrip); }
int64_t threads_of(const Convolution& call) { return strips_of(call) * kernels::packs_in(call.in.cols); }

// Neighbouring segments whose chunks hold at most a quarter more than the call's tokens, which bounds the temporaries.
std::vector<std::span<const Segment>> segments_at_once(const Recurrence& call) {
  std::vector<std::span<const Segment>> runs;
  for (std::span rest = call.segments; !rest.empty(); rest = rest.subspan(runs.back().size())) {
    size_t count = 0;
    for (int64_t room = call.query.rows * 5 / 4 + portable::kChunkTokens; count < rest.size(); ++count) {
      room -= round_up(rest[count].queries, portable::kChunkTokens);
      if (room < 0) break;
    }
    runs.push_back(rest.first(count));
  }
  return runs;
}

}  // namespace

// The segments' first chunks, then their second, and so on, with the longest segment first. Those that are still going
// are then always the first few, and one matmul takes them all a chunk further.
class LibraryKernels::ChunksInStep final : public portable::ChunkOrder {
 public:
  ChunksInStep(LibraryKernels& owner, const Recurrence& call, std::span<const Segment> segments)
      : owner_(owner), call_(call), by_length_(segments.begin(), segments.end()) {
    std::ranges::stable_sort(by_length_, std::greater(), &Segment::queries);
    rows_.first_query = segments.front().first_query;
    rows_.queries = segments.back().first_query + segments.back().queries - rows_.first_query;
    std::vector<int32_t> slots(rows_.queries);
    for (int64_t done = 0; done < by_length_.front().queries; done += portable::kChunkTokens) {
      int64_t& going = going_.emplace_back();
      for (const Segment& segment : by_length_) {
        if (segment.queries <= done) break;
        const std::span own = std::span(slots).subspan(segment.first_query - rows_.first_query + done,
                                                       std::min(portable::kChunkTokens, segment.queries - done));
        std::iota(own.begin(), own.end(), static_cast<int32_t>(chunks_++ * portable::kChunkTokens));
        ++going;
      }
    }
    slots_ = owner.table(std::move(slots)).to(at::kLong);
  }

  const Segment& rows() const { return rows_; }

  at::Tensor in_chunks(const at::Tensor& values) const override {
    const at::Tensor all = values.new_zeros({chunks_ * portable::kChunkTokens, values.size(1), values.size(2)});
    return all.index_copy_(0, slots_, values).unflatten(0, {chunks_, -1}).transpose(1, 2);
  }

  at::Tensor by_token(const at::Tensor& chunks) const override {
    return chunks.transpose(1, 2).flatten(0, 1).index_select(0, slots_);
  }

  // A chunk takes S to  (kept - lasting_keys recalling) S + lasting_keys written,  of which only S must be waited for.
  std::pair<at::Tensor, at::Tensor> carry(const portable::ChunkTerms& terms) const override {
    const int64_t heads = call_.value_heads();
    std::vector<int64_t> matrices = going_;
    for (int64_t& count : matrices) count *= heads;
    const auto by_step = [&](const at::Tensor& all) { return all.flatten(0, 1).split_with_sizes(matrices); };
    const std::vector<at::Tensor> added = by_step(terms.lasting_keys.matmul(terms.written));
    const std::vector<at::Tensor> factors =
        by_step(call_.is_delta_rule() ? terms.kept.mul(at::eye(call_.key_dim, owner_.on_gpu(at::kFloat)))
                                            .sub_(terms.lasting_keys.matmul(terms.recalling))
                                      : terms.kept);

    std::vector<at::Tensor> starts;
    std::vector<at::Tensor> ends;  // Of the shortest segments first.
    at::Tensor state = first_states();
    for (size_t step = 0; step < matrices.size(); ++step) {
      starts.push_back(state);
      state =
          call_.is_delta_rule() ? added[step].baddbmm(factors[step], state) : added[step].addcmul(factors[step], state);
      const int64_t go_on = step + 1 < matrices.size() ? matrices[step + 1] : 0;
      if (go_on == matrices[step]) continue;
      if (call_.states) ends.push_back(state.slice(0, go_on));
      state = state.narrow(0, 0, go_on);
    }
    if (call_.states) {
      std::ranges::reverse(ends);
      owner_.view_(call_.states).index_copy_(0, texts(), at::cat(ends).view({going_.front(), -1}));
    }
    const at::Tensor all = at::cat(starts).unflatten(0, {-1, heads});
    return {call_.is_delta_rule() ? terms.written.sub(terms.recalling.matmul(all)) : terms.written, all};
  }

 private:
  template <typename Fact>
  at::Tensor for_each_segment(const Fact& fact) const {
    std::vector<int32_t> values;
    for (const Segment& segment : std::span(by_length_).first(going_.front()))
      values.push_back(static_cast<int32_t>(std::invoke(fact, segment)));
    return owner_.table(std::move(values));
  }

  at::Tensor texts() const { return for_each_segment(&Segment::text).to(at::kLong); }

  // [segments * value heads, key_dim, value_dim]
  at::Tensor first_states() const {
    const std::array sizes = {going_.front() * call_.value_heads(), call_.key_dim, call_.value_dim()};
    if (!call_.states) return slots_.new_zeros(sizes, at::kFloat);
    const at::Tensor begins = for_each_segment(&Segment::begins_text).to(at::kBool).unsqueeze(1);
    return owner_.view_(call_.states).index_select(0, texts()).masked_fill_(begins, 0).view(sizes);
  }

  LibraryKernels& owner_;
  const Recurrence& call_;
  std::vector<Segment> by_length_;
  Segment rows_;
  std::vector<int64_t> going_;  // How many segments each step has.
  int64_t chunks_ = 0;
  at::Tensor slots_;  // Each token's place among those of all the chunks.
};

at::Tensor LibraryKernels::places_of(std::span<const Segment> segments) {
  std::vector<int32_t> places;
  for (const Segment& segment : segments) {
    for (int64_t token = 0; token < segment.queries; ++token) {
      for (const int64_t fact : {token, segment.queries - 1 - token, segment.text, int64_t{!segment.begins_text()}})
        places.push_back(static_cast<int32_t>(fact));
    }
  }
  return table(std::move(places)).view({-1, kernels::kTokenPlaceSize});
}

void LibraryKernels::convolution(const Convolution& call) {
  if (has_branches(call.segments)) return portable::convolve_unfolded(*this, call);
  if (call.in.rows == 0 || call.weight.cols > ShortFilter::kMostTaps || !trusts<kernels::Convolve>())
    return FusedKernels::convolution(call);
  const at::Tensor places = places_of(call.segments);
  const ShortFilter filter{call.in, call.weight, call.bias, call.states, matrix_of(places, DType::kI32), call.silu};
  launch_threads(threads_of(call), kernels::Convolve{filter, call.out});
  if (call.states.size() > 0) launch_threads(threads_of(call), kernels::KeepLastInputs{filter});
}

void LibraryKernels::convolution_backward(const Convolution& call, const ConvolutionGradients& grads) {
  if (has_branches(call.segments)) return portable::convolve_unfolded_backward(*this, call, grads);
  if (call.in.rows == 0 || call.weight.cols > ShortFilter::kMostTaps || !trusts<kernels::Convolve>())
    return FusedKernels::convolution_backward(call, grads);
  const at::Tensor places = places_of(call.segments);
  const ShortFilter filter{call.in, call.weight, call.bias, {}, matrix_of(places, DType::kI32), call.silu};
  const Scratch weight_terms = scratch(grads.weight ? strips_of(call) : 0, call.weight.size());
  const Scratch bias_terms = scratch(grads.bias ? strips_of(call) : 0, call.in.cols);
  launch_threads(threads_of(call),
                 kernels::ConvolveBackward{filter, grads.out, weight_terms.matrix, bias_terms.matrix});
  launch_threads(threads_of(call), kernels::ConvolveTransposed{filter, grads.out, grads.in});
  add_columns(weight_terms.matrix, grads.weight);
  add_columns(bias_terms.matrix, grads.bias);
}

void LibraryKernels::recurrence(const Recurrence& call) {
  if (has_branches(call.segments)) return portable::scan_unfolded(*this, call);
  if (call.query.rows == 0) return;
  const auto is_one_token = [](const Segment& segment) { return segment.queries == 1; };
  if (call.states && std::ranges::all_of(call.segments, is_one_token) && trusts<kernels::StepRecurrence>()) {
    const at::Tensor places = places_of(call.segments);
    return launch_threads(call.out.size(), kernels::StepRecurrence{call, matrix_of(places, DType::kI32)});
  }
  for (const std::span<const Segment> segments : segments_at_once(call)) {
    const ChunksInStep order(*this, call, segments);
    portable::scan(view_, call, order.rows(), order);
  }
}

void LibraryKernels::recurrence_backward(const Recurrence& call, const RecurrenceGradients& grads) {
  if (has_branches(call.segments)) return portable::scan_unfolded_backward(*this, call, grads);
  if (call.query.rows == 0) return;
  for (const std::span<const Segment> segments : segments_at_once(call)) {
    const ChunksInStep order(*this, call, segments);
    portable::scan_backward(view_, call, grads, order.rows(), order);
  }
}

}  // namespace shardtune::ops::gpu
