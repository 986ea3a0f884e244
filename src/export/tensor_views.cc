#include "export/tensor_views.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>

#include "base/error.h"
#include "ops/memory.h"

namespace shardtune::exporting {
namespace {

// Each band of a transposed view reads all of its source. Two stacks are at work at a time, or four between layers.
constexpr int64_t kBandBytes = int64_t{16} << 20;
constexpr int64_t kMostBandBytes = 4 * kBandBytes;
constexpr size_t kMostBands = 64;

int64_t width_of(const StoredTensor& tensor) {
  const std::optional<ops::DType> type = weights::float_type(tensor.info.type);
  expect(type.has_value(), "a view of floats");
  return bytes_of(type.value_or(ops::DType::kF32));
}

// `out` becomes [count, the matrix's rows].
template <typename Element>
void gather_transposed(const StoredTensor& matrix, int64_t first_col, int64_t count, std::span<std::byte> out) {
  constexpr int64_t kChunkElements = int64_t{1} << 16;
  const int64_t rows = matrix.rows();
  const int64_t cols = matrix.cols();
  const int64_t step = std::max<int64_t>(kChunkElements / cols, 1);
  auto* const to = reinterpret_cast<Element*>(out.data());
  std::vector<Element> chunk;
  for (int64_t first_row = 0; first_row < rows; first_row += step) {
    const int64_t height = std::min(step, rows - first_row);
    chunk.resize(height * cols);
    matrix.read(first_row * cols * width_of(matrix), std::as_writable_bytes(std::span(chunk)));
    for (int64_t col = 0; col < count; ++col) {
      for (int64_t row = 0; row < height; ++row) to[col * rows + first_row + row] = chunk[row * cols + first_col + col];
    }
  }
}

}  // namespace

StoredTensor matrix_in(const StoredTensor& tensor, int64_t index, int64_t rows, int64_t cols) {
  const int64_t offset = index * rows * cols * width_of(tensor);
  StoredTensor matrix = tensor;
  matrix.info.shape = {rows, cols};
  matrix.read = [all = tensor.read, offset](int64_t first_byte, std::span<std::byte> bytes) {
    all(offset + first_byte, bytes);
  };
  return matrix;
}

class GatheredViews::Bands {
 public:
  struct Band {
    std::shared_ptr<const Gather> view;
    int64_t first_row = 0;
    int64_t size = 0;
    std::mutex gathering;
    ops::Allocation bytes;  // Null until they are gathered.
  };

  // A band that is dropped lives on for as long as some thread reads it.
  std::shared_ptr<Band> take(const std::shared_ptr<const Gather>& view, int64_t first_row, int64_t size) {
    const std::scoped_lock lock(mutex_);
    const auto is_it = [&](const auto& band) { return band->view == view && band->first_row == first_row; };
    if (const auto found = std::ranges::find_if(held_, is_it); found != held_.end()) {
      held_.splice(held_.begin(), held_, found);
      return held_.front();
    }
    for (bytes_ += size; !held_.empty() && (bytes_ > kMostBandBytes || held_.size() == kMostBands); held_.pop_back())
      bytes_ -= held_.back()->size;
    return held_.emplace_front(std::make_shared<Band>(view, first_row, size));
  }

 private:
  std::mutex mutex_;
  std::list<std::shared_ptr<Band>> held_;  // The last one used comes first.
  int64_t bytes_ = 0;
};

GatheredViews::GatheredViews() : bands_(std::make_shared<Bands>()) {}

StoredTensor GatheredViews::view(weights::TensorInfo info, Gather gather) const {
  StoredTensor tensor{std::move(info)};
  const int64_t rows = tensor.rows();
  const int64_t row_bytes = tensor.cols() * width_of(tensor);
  tensor.read = [bands = bands_, view = std::make_shared<const Gather>(std::move(gather)), rows, row_bytes](
                    int64_t first_byte, std::span<std::byte> bytes) {
    for (int64_t done = 0; done < std::ssize(bytes);) {
      const int64_t band_rows = std::max<int64_t>(kBandBytes / row_bytes, 1);
      const int64_t first_row = (first_byte + done) / row_bytes / band_rows * band_rows;
      const int64_t height = std::min(band_rows, rows - first_row);
      const std::shared_ptr<Bands::Band> band = bands->take(view, first_row, height * row_bytes);
      if (const std::scoped_lock lock(band->gathering); !band->bytes) {
        ops::Allocation gathered = ops::allocate_host(band->size);
        (*view)(first_row, height, {gathered.get(), static_cast<size_t>(band->size)});
        band->bytes = std::move(gathered);
      }
      const int64_t offset = first_byte + done - first_row * row_bytes;
      const int64_t count = std::min(band->size - offset, std::ssize(bytes) - done);
      std::memcpy(&bytes[done], band->bytes.get() + offset, count);
      done += count;
    }
  };
  return tensor;
}

StoredTensor GatheredViews::transposed(const StoredTensor& matrix) const {
  const auto gather = width_of(matrix) == sizeof(float) ? gather_transposed<float> : gather_transposed<uint16_t>;
  return view({matrix.info.name, matrix.info.type, {matrix.cols(), matrix.rows()}}, std::bind_front(gather, matrix));
}

StoredTensor GatheredViews::columns(const StoredTensor& matrix, int64_t first, int64_t count) const {
  const auto gather = [=](int64_t first_row, int64_t rows, std::span<std::byte> bytes) {
    const int64_t width = width_of(matrix);
    for (int64_t row = 0; row < rows; ++row)
      matrix.read(((first_row + row) * matrix.cols() + first) * width,
                  bytes.subspan(row * count * width, count * width));
  };
  return view({matrix.info.name, matrix.info.type, {matrix.rows(), count}}, gather);
}

}  // namespace shardtune::exporting
