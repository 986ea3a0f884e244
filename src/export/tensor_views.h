#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "export/stored_tensor.h"

// Tensors that are read through others, which must hold floats.
namespace shardtune::exporting {

// The `index`th of the matrices [rows, cols] that lie end to end in `tensor`.
StoredTensor matrix_in(const StoredTensor& tensor, int64_t index, int64_t rows, int64_t cols);

// Makes the views whose values do not lie in order in a file. Each is gathered in bands of rows when it is read, and
// all of them together keep only the last few bands.
class GatheredViews {
 public:
  using Gather = std::function<void(int64_t first_row, int64_t rows, std::span<std::byte> bytes)>;

  GatheredViews();

  // `gather` may be called from several threads, and more than once for a band.
  StoredTensor view(weights::TensorInfo info, Gather gather) const;

  StoredTensor transposed(const StoredTensor& matrix) const;
  StoredTensor columns(const StoredTensor& matrix, int64_t first, int64_t count) const;

 private:
  class Bands;
  std::shared_ptr<Bands> bands_;
};

}  // namespace shardtune::exporting
