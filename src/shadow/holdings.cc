#include "shadow/holdings.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ranges>

#include "base/quantity.h"
#include "shard/flat.h"

namespace shardtune::shadow {
namespace {

constexpr int64_t kUpdatedAtOnce = 1 << 16;
constexpr int64_t kMovedAtOnce = 1 << 23;  // Bytes, in whole pages.

File file_in(const fs::path& folder, int64_t bytes) {
  create_folder(folder);
  File file = File::create_unnamed(folder, "shadows");
  file.resize(bytes);
  return file;
}

ops::Matrix as_words(std::span<std::byte> bytes, ops::DType type) {
  const int64_t count = std::ssize(bytes) / ops::bytes_of(type);
  return {bytes.data(), type, ops::Place::kHost, 1, count, count};
}

}  // namespace

Holdings::Holdings(Schema schema, const fs::path& folder) : schema_(std::move(schema)) {
  if (!folder.empty()) file_ = file_in(folder, schema_.bytes());
  void* const memory =
      mmap(nullptr, schema_.bytes(), PROT_READ | PROT_WRITE,
           file_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, file_ ? file_->descriptor() : -1, 0);
  if (memory == MAP_FAILED) throw RunError("cannot map {}: {}", format_bytes(schema_.bytes()), std::strerror(errno));
  memory_ = static_cast<std::byte*>(memory);
}

Holdings::~Holdings() { munmap(memory_, schema_.bytes()); }

std::vector<Part> Holdings::parts() const {
  const std::scoped_lock lock(mutex_);
  const auto all = parts_ | std::views::values;
  return {all.begin(), all.end()};
}

int64_t Holdings::bytes_in_memory() const {
  if (is_on_disk()) return 0;
  int64_t total = 0;
  for (const Part& part : parts()) {
    for (const Range& place : schema_.bytes_of(part.range)) total += place.count;
  }
  return total;
}

void Holdings::expect_all_parts(bool all) const {
  if (!is_on_disk()) madvise(memory_, schema_.bytes(), all ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

void Holdings::move_to_disk(const fs::path& folder, const std::function<void()>& meanwhile) {
  if (is_on_disk()) return;
  File file = file_in(folder, schema_.bytes());
  std::vector<Range> places;
  for (const Part& part : parts()) std::ranges::copy(schema_.bytes_of(part.range), std::back_inserter(places));
  places = merged(std::move(places));
  for (const Range& place : places) file.reserve(place.first, place.count);
  shard::for_each_range(schema_.bytes(), kMovedAtOnce, [&](Range stretch) {
    for (const Range& place : places) {
      if (const Range held = overlap(place, stretch); held.count > 0) file.write_at(held.first, bytes(held));
    }
    if (mmap(memory_ + stretch.first, stretch.count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.descriptor(),
             stretch.first) == MAP_FAILED)
      throw RunError("cannot map a file in {}: {}", folder.string(), std::strerror(errno));
    meanwhile();
  });
  file_ = std::move(file);
}

std::span<std::byte> Holdings::bytes(Range place) const {
  if (place.first < 0 || place.count < 0 || place.first > schema_.bytes() - place.count)
    throw RunError("{} at {} lie outside the shadows", counted(place.count, "byte"), place.first);
  return {memory_ + place.first, static_cast<size_t>(place.count)};
}

std::vector<Part*> Holdings::parts_in(Range range) {
  const int64_t end = range.first + range.count;
  for (const int64_t cut : {range.first, end}) {
    const auto after = parts_.lower_bound(cut);
    if (after == parts_.begin()) continue;
    Part& before = std::prev(after)->second;
    const int64_t beyond = before.range.first + before.range.count - cut;
    if (beyond <= 0) continue;
    before.range.count -= beyond;
    parts_.emplace(cut, Part{{cut, beyond}, before.version, before.next});
  }
  std::vector<Part*> inside;
  for (auto part = parts_.lower_bound(range.first); part != parts_.end() && part->first < end; ++part)
    inside.push_back(&part->second);
  return inside;
}

std::vector<Range> Holdings::bring_to(const Commit& commit, Range range, const std::function<void()>& meanwhile) {
  std::vector<Range> held;
  std::vector<Range> behind;
  std::vector<Range> other;
  std::unique_lock lock(mutex_);
  for (const Part* part : parts_in(range)) {
    (part->reaches(commit.version) ? held : other).push_back(part->range);
    if (part->next == commit.version) behind.push_back(part->range);
  }
  lock.unlock();
  for (const Range& part : merged(std::move(other))) drop(part);
  for (const Range& part : merged(std::move(behind))) {
    update(commit.update, part, meanwhile);
    hold(part, commit.version);
  }
  return gaps_in(range, std::move(held));
}

// As shard::OwnedTiles does it: state in a code is decoded, updated and encoded again, block by block.
void Holdings::update(const optim::Update& step, Range range, const std::function<void()>& meanwhile) const {
  const std::unique_ptr<ops::Kernels> kernels =
      schema_.is_portable() ? ops::make_portable_kernels() : ops::make_tuned_kernels();
  ops::run_kernels_on_this_thread_only();
  const int vectors = schema_.gradient();
  const ops::Allocation room = ops::allocate_host(vectors * kUpdatedAtOnce * ops::bytes_of(ops::DType::kF32));
  const ops::Matrix decoded{room.get(), ops::DType::kF32, ops::Place::kHost, vectors, kUpdatedAtOnce, kUpdatedAtOnce};
  std::vector<ops::Matrix> state(vectors);

  const auto update_tile = [&](const Slice& tile) {
    const auto kept = [&](int vector, ops::DType type) {
      return as_words(bytes(schema_.bytes_of(tile, vector)), type);
    };
    const ops::Matrix grad = kept(schema_.gradient(), ops::DType::kF32);
    if (schema_.tensor(tile.tensor).is_carried) return kernels->copy(grad, kept(0, ops::DType::kF32));
    for (int i = 0; i < vectors; ++i) {
      const std::optional<ops::Code> code = schema_.code_of(tile.tensor, i);
      state[i] = code ? decoded.row_range(i, 1).col_range(0, grad.cols) : kept(i, ops::DType::kF32);
      if (code) kernels->dequantise(*code, shard::by_block(kept(i, ops::DType::kI32), code), shard::by_block(state[i]));
    }
    step.apply(*kernels, schema_.tensor(tile.tensor).second_rate, grad, state);
    for (int i = 0; i < vectors; ++i) {
      const std::optional<ops::Code> code = schema_.code_of(tile.tensor, i);
      if (code) kernels->quantise(*code, shard::by_block(state[i]), shard::by_block(kept(i, ops::DType::kI32), code));
    }
  };
  for (const Slice& slice : schema_.slices_in(range)) {
    shard::for_each_range(slice.range.count, kUpdatedAtOnce, [&](Range tile) {
      update_tile({slice.tensor, {slice.range.first + tile.first, tile.count}});
      meanwhile();
    });
  }
}

// A write to a mapped file for which the disk has no room would end the process.
void Holdings::reserve(Range range) const {
  if (!file_) return;
  for (const Range& place : schema_.bytes_of(range)) file_->reserve(place.first, place.count);
}

void Holdings::hold(Range range, const Version& version) {
  const std::scoped_lock lock(mutex_);
  for (const Part* part : parts_in(range)) parts_.erase(int64_t{part->range.first});
  parts_.emplace(range.first, Part{range, version});
}

void Holdings::set_gradient(Range range, const std::optional<Version>& next) {
  const std::scoped_lock lock(mutex_);
  for (Part* part : parts_in(range)) part->next = next;
}

void Holdings::drop(Range range) {
  const std::scoped_lock lock(mutex_);
  const std::vector<Part*> inside = parts_in(range);
  if (inside.empty()) return;
  for (const Part* part : inside) parts_.erase(int64_t{part->range.first});
  const int64_t page = sysconf(_SC_PAGESIZE);
  for (const Range& place : schema_.bytes_of(range)) {
    const int64_t first = round_up(place.first, page);
    const int64_t end = (place.first + place.count) / page * page;
    if (first < end) madvise(memory_ + first, end - first, is_on_disk() ? MADV_REMOVE : MADV_DONTNEED);
  }
}

}  // namespace shardtune::shadow
