#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Containers without an allocation per element. Vocabularies and merge lists have up to half a million entries, and
// every rank loads them at start-up.
namespace shardtune::text::tokenizer {

class StringList {
 public:
  void push_back(std::string_view text) {
    bytes_ += text;
    bounds_.push_back(bytes_.size());
  }

  size_t size() const { return bounds_.size() - 1; }
  std::string_view operator[](size_t index) const {
    return {bytes_.data() + bounds_[index], bounds_[index + 1] - bounds_[index]};
  }

 private:
  std::string bytes_;
  std::vector<size_t> bounds_{0};
};

// A hash table of positions in a list that the caller keeps. `matches(position)` says whether the entry there has the
// key that `hash` came from.
class HashIndex {
 public:
  explicit HashIndex(size_t capacity) : slots_(std::bit_ceil(2 * capacity + 2), kFree) {}

  template <typename Matches>
  std::optional<uint32_t> find(uint64_t hash, const Matches& matches) const {
    const uint32_t position = slots_[slot_of(hash, matches)];
    return position == kFree ? std::nullopt : std::optional(position);
  }

  // False if `position` replaced another with the same key.
  template <typename Matches>
  bool put(uint64_t hash, const Matches& matches, uint32_t position) {
    uint32_t& slot = slots_[slot_of(hash, matches)];
    const bool was_free = slot == kFree;
    slot = position;
    return was_free;
  }

 private:
  static constexpr uint32_t kFree = UINT32_MAX;

  template <typename Matches>
  size_t slot_of(uint64_t hash, const Matches& matches) const {
    // Fibonacci hashing, so that plain integers serve as hashes.
    size_t slot = (hash * 0x9e3779b97f4a7c15) >> (64 - std::countr_zero(slots_.size()));
    while (slots_[slot] != kFree && !matches(slots_[slot])) slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }

  std::vector<uint32_t> slots_;
};

}  // namespace shardtune::text::tokenizer
