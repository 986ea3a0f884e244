#include "export/tile_stream.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <semaphore>

#include "base/quantity.h"
#include "export/tile_merger.h"

namespace shardtune::exporting {
namespace {

// Beyond those that compute. With fewer, the disk and the cores often wait for each other.
constexpr int kTransferThreads = 4;
constexpr int kMostComputeThreads = 30;  // More would only wait for the disk.

// A matmul reads its whole right factor for each tile, so a tile should be tall. All tiles together take this much.
constexpr int64_t kElementsInFlight = int64_t{32} << 20;
constexpr int64_t kTallestTile = 1024;
constexpr int64_t kTallestWideTile = 512;
constexpr int64_t kWideTileCols = 4096;
constexpr int64_t kPlainTileElements = int64_t{1} << 20;

struct Tiling {
  Tiling(const TensorPlan& tensor, int workers) : rows(tensor.start.rows()), cols(tensor.start.cols()) {
    const bool is_float = weights::float_type(tensor.info.type).has_value();
    if (!tensor.is_changed() && tensor.info.shape.size() > 2 && tensor.info.elements() > 0) {
      cols = tensor.info.shape.back();
      rows = tensor.info.elements() / cols;
    }
    if (!is_float || cols > kLongestRow || cols == 0) {
      rows = is_float ? tensor.info.elements() : tensor.info.bytes();
      cols = 1;
    }
    height = kPlainTileElements / cols;
    if (tensor.a) {
      const int64_t width = std::max(cols, tensor.a.rows());
      height = std::clamp<int64_t>(kElementsInFlight / workers / width, 1,
                                   width > kWideTileCols ? kTallestWideTile : kTallestTile);
    }
  }

  int64_t rows;
  int64_t cols;
  int64_t height;
};

// What the tiles of one adapted tensor share.
struct SharedFactors {
  std::mutex loading;
  bool loaded = false;
  Factors factors;
};

struct Job {
  size_t tensor;
  TileRange range;
  std::shared_ptr<SharedFactors> shared;
};

// Bounds the factors that all threads hold together, whatever a header claims.
class FactorBudget {
 public:
  // Waits for room. A factor that is alone always has it.
  std::shared_ptr<SharedFactors> take(const TensorPlan& tensor) {
    const int64_t elements = tensor.a ? tensor.a.rows() * tensor.start.cols() : 0;
    std::unique_lock lock(mutex_);
    freed_.wait(lock, [&] { return held_ == 0 || held_ + elements <= kMostFactorElements; });
    held_ += elements;
    auto shared = std::make_unique<SharedFactors>();
    if (auto spare = spares_.extract(elements)) {
      shared->factors.memory = std::move(spare.mapped());
      spare_elements_ -= elements;
    }
    return {shared.release(),
            [this, elements](SharedFactors* factors) { give_back(std::unique_ptr<SharedFactors>(factors), elements); }};
  }

 private:
  static constexpr int64_t kMostFactorElements = int64_t{1} << 27;
  // So much is kept for later factors of the same size, since new pages cost as much to clear as to fill.
  static constexpr int64_t kMostSpareElements = int64_t{6} << 20;

  void give_back(std::unique_ptr<SharedFactors> shared, int64_t elements) {
    const std::scoped_lock lock(mutex_);
    if (elements > 0 && spare_elements_ + elements <= kMostSpareElements) {
      spares_.emplace(elements, std::move(shared->factors.memory));
      spare_elements_ += elements;
    }
    shared.reset();
    held_ -= elements;
    freed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable freed_;
  int64_t held_ = 0;
  std::multimap<int64_t, Buffer> spares_;  // By their elements.
  int64_t spare_elements_ = 0;
};

// The tiles of either the adapted tensors or the others, in order.
class TileQueue {
 public:
  TileQueue(std::span<const TensorPlan> tensors, bool adapted, int workers) : tensors_(tensors), workers_(workers) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (static_cast<bool>(tensors[i].a) != adapted || tensors[i].info.bytes() == 0) continue;
      waiting_.push_back(i);
      const Tiling tiling(tensors[i], workers);
      total_ += tiling.rows * tiling.cols;
    }
  }

  bool is_empty() const { return waiting_.empty(); }
  double share_done() const { return is_empty() ? 1 : static_cast<double>(done_) / static_cast<double>(total_); }
  void clear() { waiting_.clear(); }

  Job take() {
    const size_t tensor = waiting_.front();
    const Tiling tiling(tensors_[tensor], workers_);
    if (row_ == 0) shared_ = budget_.take(tensors_[tensor]);
    const TileRange range{row_, std::min(tiling.height, tiling.rows - row_), tiling.cols};
    done_ += range.rows * range.cols;
    row_ = (row_ + range.rows) % tiling.rows;
    if (row_ != 0) return {tensor, range, shared_};
    waiting_.pop_front();
    return {tensor, range, std::move(shared_)};
  }

 private:
  std::span<const TensorPlan> tensors_;
  int workers_;
  std::deque<size_t> waiting_;
  int64_t row_ = 0;
  int64_t done_ = 0;
  int64_t total_ = 0;
  FactorBudget budget_;
  std::shared_ptr<SharedFactors> shared_;  // Lives on for as long as some thread works on its tensor.
};

// Spreads the tiles that are only copied among those that are computed, so that neither cores nor disk stand idle.
class TileScheduler {
 public:
  TileScheduler(std::span<const TensorPlan> tensors, int workers)
      : computed_(tensors, /*adapted=*/true, workers), copied_(tensors, /*adapted=*/false, workers) {}

  std::optional<Job> next() {
    const std::scoped_lock lock(mutex_);
    TileQueue& behind = copied_.share_done() < computed_.share_done() ? copied_ : computed_;
    return behind.is_empty() ? std::nullopt : std::optional(behind.take());
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    computed_.clear();
    copied_.clear();
  }

 private:
  std::mutex mutex_;
  TileQueue computed_;
  TileQueue copied_;
};

using ColumnScales = std::map<size_t, std::vector<float>>;  // By tensor.

void stream(std::span<const TensorPlan> tensors, const ColumnScales& column_scales, int threads,
            const TileSink& write) {
  const int workers = threads + kTransferThreads;
  TileScheduler scheduler(tensors, workers);
  std::counting_semaphore<kMostComputeThreads> cores(threads);
  const auto make_tile = [&](TileMerger& merger, const Job& job) {
    const TensorPlan& tensor = tensors[job.tensor];
    Factors& factors = job.shared->factors;
    merger.read(tensor, job.range);
    if (const std::scoped_lock lock(job.shared->loading); tensor.a && !job.shared->loaded) {
      merger.read_right_factor(tensor, factors);
      if (column_scales.contains(job.tensor)) factors.column_scales = column_scales.at(job.tensor);
      job.shared->loaded = true;
    }
    cores.acquire();
    const std::unique_ptr<decltype(cores), void (*)(decltype(cores)*)> turn(&cores,
                                                                            [](auto* held) { held->release(); });
    return merger.compute(tensor, job.range, factors);
  };
  const auto work = [&] {
    try {
      ops::run_kernels_on_this_thread_only();
      TileMerger merger;
      while (const std::optional<Job> job = scheduler.next()) {
        const std::span<const std::byte> bytes = make_tile(merger, *job);
        write({job->tensor, job->range.first_row * (std::ssize(bytes) / job->range.rows), bytes});
      }
    } catch (...) {
      scheduler.stop();
      throw;
    }
  };
  std::vector<std::future<void>> team(workers);
  for (std::future<void>& member : team) member = std::async(std::launch::async, work);
  for (std::future<void>& member : team) member.get();
}

// DoRA's norms run down the columns of a transposed tensor, so they take a pass of their own.
std::vector<float> dora_column_scales(const TensorPlan& tensor, int threads) {
  TensorPlan unscaled = tensor;
  unscaled.magnitude = {};
  unscaled.info.type = weights::type_name(ops::DType::kF32);
  const int64_t cols = tensor.start.cols();
  std::mutex mutex;
  std::vector<double> sums(cols);
  int64_t summed_bytes = 0;
  // A tile that is early waits here: summed in order, the bits repeat.
  std::map<int64_t, std::pair<int64_t, std::vector<double>>> early;
  stream({&unscaled, 1}, {}, threads, [&](const Tile& tile) {
    std::vector<double> squares(cols);
    const std::span values(reinterpret_cast<const float*>(tile.bytes.data()), tile.bytes.size() / sizeof(float));
    for (int64_t first = 0; first < std::ssize(values); first += cols) {
      for (int64_t col = 0; col < cols; ++col) squares[col] += std::pow(static_cast<double>(values[first + col]), 2);
    }
    const std::scoped_lock lock(mutex);
    early[tile.first_byte] = {std::ssize(tile.bytes), std::move(squares)};
    while (const auto next = early.extract(summed_bytes)) {
      std::ranges::transform(sums, next.mapped().second, sums.begin(), std::plus());
      summed_bytes += next.mapped().first;
    }
  });
  std::vector<float> scales(cols);
  TileMerger().read_floats(tensor.magnitude, 0, scales);
  for (int64_t col = 0; col < cols; ++col) scales[col] /= static_cast<float>(std::sqrt(sums[col]));
  return scales;
}

}  // namespace

TileStream::TileStream(int threads, std::string label, int64_t total_bytes)
    : threads_(std::clamp(threads, 1, kMostComputeThreads)),
      total_bytes_(total_bytes),
      progress_(std::move(label), total_bytes) {}

void TileStream::run(std::span<const TensorPlan> tensors, const TileSink& write) {
  std::vector<TensorPlan> matrices;
  std::vector<Tile> places;  // Where each of those begins.
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorPlan& tensor = tensors[i];
    int64_t first_byte = 0;
    for (const TensorPlan& part : tensor.parts.empty() ? std::span(&tensor, 1) : std::span(tensor.parts)) {
      matrices.emplace_back(part).info.type = tensor.info.type;
      places.push_back({i, first_byte, {}});
      first_byte += matrices.back().info.bytes();
    }
  }
  ColumnScales column_scales;
  for (size_t i = 0; i < matrices.size(); ++i) {
    if (matrices[i].magnitude && matrices[i].transposed) column_scales[i] = dora_column_scales(matrices[i], threads_);
  }
  std::mutex mutex;
  stream(matrices, column_scales, threads_, [&](const Tile& tile) {
    write({places[tile.tensor].tensor, places[tile.tensor].first_byte + tile.first_byte, tile.bytes});
    const std::scoped_lock lock(mutex);
    done_bytes_ += std::ssize(tile.bytes);
    progress_.update(done_bytes_, fmt::format("{}%", 100 * done_bytes_ / total_bytes_));
  });
}

int64_t bytes_of(std::span<const TensorPlan> tensors) {
  int64_t bytes = 0;
  for (const TensorPlan& tensor : tensors) bytes += tensor.info.bytes();
  return bytes;
}

}  // namespace shardtune::exporting
