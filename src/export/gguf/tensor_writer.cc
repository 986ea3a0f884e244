#include "export/gguf/tensor_writer.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace shardtune::exporting::gguf {
namespace {

constexpr int64_t kRunElements = int64_t{1} << 20;

int64_t element_bytes(const TensorPlan& plan) { return plan.info.bytes() / plan.info.elements(); }

// Rows of a tile that become neighbours in the file.
struct Run {
  int64_t first_row = 0;        // Among all the rows of the share.
  std::vector<int64_t> starts;  // For each, its first element in the tile.
};

// A share's view of its input's matrices.
struct View {
  View(const Input& input, const Share& share)
      : rows(share.transposes ? input.cols : input.rows),
        cols(share.transposes ? input.rows : input.cols),
        row_step(share.transposes ? 1 : input.cols),
        col_step(share.transposes ? input.cols : 1),
        taken_rows(share.rows.empty() ? rows : std::ssize(share.rows)),
        taken_cols(share.columns.empty() ? cols : std::ssize(share.columns)) {}

  int64_t rows;
  int64_t cols;
  int64_t row_step;
  int64_t col_step;
  int64_t taken_rows;
  int64_t taken_cols;
};

// The rows that the share takes from the elements [first, end) of its input.
std::vector<Run> runs_in(const View& view, const Share& share, int64_t first, int64_t end) {
  const int64_t matrix_elements = view.rows * view.cols;
  const int64_t longest = std::max<int64_t>(kRunElements / view.taken_cols, 1);
  std::vector<Run> runs;
  int64_t next_row = -1;
  for (int64_t matrix = first / matrix_elements; matrix * matrix_elements < end; ++matrix) {
    for (int64_t i = 0; i < view.taken_rows; ++i) {
      const int64_t start = matrix * matrix_elements + (share.rows.empty() ? i : share.rows[i]) * view.row_step;
      if (start < first || start >= end) continue;
      const int64_t row = matrix * view.taken_rows + i;
      if (row != next_row || std::ssize(runs.back().starts) == longest) runs.push_back({row, {}});
      runs.back().starts.push_back(start - first);
      next_row = row + 1;
    }
  }
  return runs;
}

template <typename Element>
void gather(const View& view, const Share& share, const Run& run, const std::byte* tile, std::byte* out) {
  const auto* from = reinterpret_cast<const Element*>(tile);
  auto* to = reinterpret_cast<Element*>(out);
  // A cache line of a row at a time, so that a transposition uses all of each line that it reads or writes.
  constexpr int64_t kLine = 64 / sizeof(Element);
  const int64_t band = share.transposes ? kLine : view.taken_cols;
  for (int64_t left = 0; left < view.taken_cols; left += band) {
    const int64_t right = std::min(left + band, view.taken_cols);
    for (int64_t row = 0; row < std::ssize(run.starts); ++row) {
      for (int64_t i = left; i < right; ++i) {
        const int64_t col = share.columns.empty() ? i : share.columns[i];
        to[row * view.taken_cols + i] = from[run.starts[row] + col * view.col_step];
      }
    }
  }
}

}  // namespace

TensorWriter::TensorWriter(const Architecture& architecture, std::vector<Slot> slots, const File& file)
    : architecture_(architecture), slots_(std::move(slots)), to_disk_(file) {
  for (const Input& input : architecture.inputs) {
    // The merge rounds to 16 bits itself, as it knows what was trained.
    const auto all_are = [&](ggml_type type) {
      return std::ranges::all_of(input.shares, [&](const Share& share) { return slots_[share.tensor].type == type; });
    };
    plans_.emplace_back(input.plan).info.type = all_are(GGML_TYPE_F16)    ? "F16"
                                                : all_are(GGML_TYPE_BF16) ? "BF16"
                                                                          : "F32";
  }
}

void TensorWriter::write(const Tile& tile) {
  const Input& input = architecture_.inputs[tile.tensor];
  const int64_t unit_rows = std::ranges::any_of(input.shares, &Share::transposes) ? input.rows : 1;
  const int64_t unit_bytes = unit_rows * input.cols * element_bytes(plans_[tile.tensor]);
  for (int64_t done = 0; done < std::ssize(tile.bytes);) {
    const int64_t first = tile.first_byte + done;
    const int64_t left = std::ssize(tile.bytes) - done;
    const bool is_whole = first % unit_bytes == 0 && left >= unit_bytes;
    const int64_t length = is_whole ? left - left % unit_bytes : std::min(left, unit_bytes - first % unit_bytes);
    const Tile piece{tile.tensor, first, tile.bytes.subspan(done, length)};
    if (is_whole) {
      for (const Share& share : input.shares) write_share(piece, share);
    } else {
      collect(piece, unit_bytes);
    }
    done += length;
  }
}

// Whichever thread completes a row or matrix writes it.
void TensorWriter::collect(const Tile& piece, int64_t unit_bytes) {
  const int64_t first_byte = piece.first_byte - piece.first_byte % unit_bytes;
  std::unique_lock lock(mutex_);
  Unfinished& unit = unfinished_[{piece.tensor, first_byte}];
  unit.bytes.resize(unit_bytes);
  std::ranges::copy(piece.bytes, &unit.bytes[piece.first_byte - first_byte]);
  unit.filled += std::ssize(piece.bytes);
  if (unit.filled < unit_bytes) return;
  const std::vector<std::byte> bytes = std::move(unit.bytes);
  unfinished_.erase({piece.tensor, first_byte});
  lock.unlock();
  for (const Share& share : architecture_.inputs[piece.tensor].shares)
    write_share({piece.tensor, first_byte, bytes}, share);
}

void TensorWriter::write_share(const Tile& tile, const Share& share) const {
  const TensorPlan& plan = plans_[tile.tensor];
  const int64_t width = element_bytes(plan);
  const View view(architecture_.inputs[tile.tensor], share);
  const int64_t first = tile.first_byte / width;
  const bool keeps_rows = !share.transposes && share.columns.empty() && share.change == nullptr;
  const auto are_apart = [&](int64_t start, int64_t next) { return next != start + view.cols; };
  std::vector<std::byte> gathered;
  for (const Run& run : runs_in(view, share, first, first + std::ssize(tile.bytes) / width)) {
    const int64_t first_element = share.first_element + run.first_row * view.taken_cols;
    const int64_t elements = std::ssize(run.starts) * view.taken_cols;
    if (keeps_rows && std::ranges::adjacent_find(run.starts, are_apart) == run.starts.end()) {
      store(plan, share.tensor, first_element, tile.bytes.subspan(run.starts.front() * width, elements * width));
      continue;
    }
    gathered.resize(elements * width);
    (width == sizeof(float) ? gather<float> : gather<uint16_t>)(view, share, run, tile.bytes.data(), gathered.data());
    if (share.change != nullptr) {
      expect(width == sizeof(float), "changed values only in a tensor that stays in fp32");
      for (float& value : std::span(reinterpret_cast<float*>(gathered.data()), elements)) value = share.change(value);
    }
    store(plan, share.tensor, first_element, gathered);
  }
}

void TensorWriter::store(const TensorPlan& plan, size_t tensor, int64_t first_element,
                         std::span<const std::byte> bytes) const {
  const auto [type, start] = slots_[tensor];
  const int64_t offset = start + static_cast<int64_t>(ggml_row_size(type, first_element));
  if (type == GGML_TYPE_F32 || element_bytes(plan) != sizeof(float)) return to_disk_.write_at(offset, bytes);
  const int64_t cols = architecture_.tensors[tensor].cols();
  const int64_t rows = std::ssize(bytes) / element_bytes(plan) / cols;
  std::vector<std::byte> quantised(rows * ggml_row_size(type, cols));
  ggml_quantize_chunk(type, reinterpret_cast<const float*>(bytes.data()), quantised.data(), 0, rows, cols, nullptr);
  if (!ggml_validate_row_data(type, quantised.data(), quantised.size()))
    throw InputError("{} has values too large for {}; use --dtype bf16", plan.info.name, ggml_type_name(type));
  to_disk_.write_at(offset, quantised);
}

}  // namespace shardtune::exporting::gguf
