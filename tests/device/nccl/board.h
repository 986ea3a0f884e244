#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shardtune::stand_in {

// What the members of a collective must agree on.
struct Call {
  bool operator==(const Call&) const = default;

  enum class Kind : uint8_t { kAllGather, kReduceScatter, kAllReduce };
  Kind kind = Kind::kAllGather;
  int type = 0;
  size_t count = 0;
  int64_t position = 0;  // Among the calls to all communicators of the same members.
};

// The memory that the members of a communicator share, be they processes or threads. Each posts its calls there with
// their input, and nothing here waits.
class Board {
 public:
  static constexpr int kMostMembers = 64;

  struct Member {
    std::atomic<bool> has_joined;
    int process;
    int thread;
    size_t gpu;  // A hash of the host and the index.
    std::atomic<int64_t> posted;
    // A member posts call n + 2 after it has finished n + 1, which the others posted after they had finished n.
    std::array<Call, 2> calls;
    // The bytes of its letters so far, by the member that they are for.
    std::array<std::atomic<int64_t>, kMostMembers> sent;
  };

  // The name of a new one, good for as long as this process lives.
  static std::string create();

  Board(const std::string& name, int size);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board();

  std::span<Member> members() const { return members_; }

  void post(int member, const Call& call, std::span<const std::byte> input);

  // Of a member's call `number`, from 0.
  void read_input(int member, int64_t number, size_t offset, std::span<std::byte> out) const;

  // Letters between two members lie end to end, each after its length.
  static int64_t letter_bytes(size_t length) { return static_cast<int64_t>(sizeof(length) + length); }
  void send(int from, int to, std::span<const std::byte> letter);
  // Of the letter at `position` among those. False if it has another length.
  bool read_letter(int from, int to, int64_t position, std::span<std::byte> out) const;

 private:
  int file_;
  std::span<Member> members_;
};

}  // namespace shardtune::stand_in
