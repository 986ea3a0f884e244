#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shard/layout.h"

// Shadows: a second copy of each rank's trained state, from which a restart goes on without a checkpoint. One *keeper*
// for each host holds them and outlives the ranks (keeper.h). A rank sends it gradients, and it applies the same
// updates (shadow.h). After a restart, the keepers are asked what they have (survey.h).
namespace shardtune::shadow {

// Unless it says otherwise, one counts the elements of all the trained tensors, which lie end to end in whole blocks.
using shard::Range;

// The same elements in ascending order, with no two ranges touching.
std::vector<Range> merged(std::vector<Range> ranges);

// What `ranges` leave of `whole`.
std::vector<Range> gaps_in(Range whole, std::vector<Range> ranges);

// May be empty.
Range overlap(Range one, Range other);

struct Tensor {
  int64_t elements = 0;  // Whole blocks.
  bool is_coded = false;
  bool second_rate = false;
  // The store's carried values. They have no optimizer's vectors, and their next values take the gradient's place.
  bool is_carried = false;
};

// Elements of one tensor, counted from its start.
struct Slice {
  int tensor = 0;
  Range range;
};

// The trained state as a keeper lays it out, which is the same however the ranks shard it. Vector 0 is the master
// weights, the optimizer's follow, and the last is a gradient.
class Schema {
 public:
  // `codes` has an entry for each of the optimizer's vectors. The update may be by the `portable` kernels.
  Schema(std::vector<Tensor> tensors, std::vector<std::optional<ops::Code>> codes, bool portable);
  static Schema parse(const std::string& text);
  std::string text() const;

  bool is_portable() const { return portable_; }
  int gradient() const { return static_cast<int>(codes_.size()) + 1; }
  const Tensor& tensor(int index) const { return tensors_[index]; }
  Range all() const { return {0, starts_.back()}; }
  int64_t bytes() const { return offsets_.back(); }

  Range range_of(const Slice& slice) const { return {starts_[slice.tensor] + slice.range.first, slice.range.count}; }
  std::vector<Slice> slices_in(Range range) const;

  bool has(int tensor, int vector) const;
  std::optional<ops::Code> code_of(int tensor, int vector) const;

  // Where whole blocks lie among the keeper's bytes. The second has a range for each vector.
  Range bytes_of(const Slice& slice, int vector) const;
  std::vector<Range> bytes_of(Range range) const;

 private:
  int64_t bytes_for(int tensor, int vector, int64_t elements) const;

  std::vector<Tensor> tensors_;
  std::vector<std::optional<ops::Code>> codes_;
  bool portable_;
  std::vector<int64_t> starts_ = {0};   // [tensors + 1], in elements.
  std::vector<int64_t> offsets_ = {0};  // [vectors * tensors + 1], in bytes.
};

}  // namespace shardtune::shadow
