#include "device/nccl/board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

namespace shardtune::stand_in {
namespace {

// The file is sparse: the members, two slots of input for each, and then the letters of each pair.
constexpr int64_t kSlotBytes = int64_t{1} << 30;

int64_t slot_of(int member, int64_t number) { return kSlotBytes * (1 + 2 * member + number % 2); }

constexpr int64_t kMailboxBytes = 16 * kSlotBytes;

int64_t mailbox_of(int from, int to) {
  return slot_of(Board::kMostMembers, 0) + kMailboxBytes * (from * Board::kMostMembers + to);
}

}  // namespace

// A file without a name, so that a killed rank leaves nothing behind.
std::string Board::create() {
  const int file = memfd_create("stand-in NCCL", MFD_CLOEXEC);
  expect(file >= 0 && ftruncate(file, mailbox_of(kMostMembers, 0)) == 0, "shared memory");
  return fmt::format("/proc/{}/fd/{}", getpid(), file);
}

Board::Board(const std::string& name, int size) : file_(open(name.c_str(), O_RDWR | O_CLOEXEC)) {
  void* const start = mmap(nullptr, size * sizeof(Member), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  expect(start != MAP_FAILED && size <= kMostMembers, "the id of a communicator whose first member lives");
  members_ = {static_cast<Member*>(start), static_cast<size_t>(size)};
}

Board::~Board() {
  munmap(members_.data(), members_.size_bytes());
  close(file_);
}

void Board::post(int member, const Call& call, std::span<const std::byte> input) {
  Member& own = members_[member];
  expect(std::ssize(input) <= kSlotBytes &&
             pwrite(file_, input.data(), input.size(), slot_of(member, own.posted)) == std::ssize(input),
         "an input that fits its slot");
  own.calls[own.posted % 2] = call;
  ++own.posted;
}

void Board::read_input(int member, int64_t number, size_t offset, std::span<std::byte> out) const {
  const int64_t start = slot_of(member, number) + static_cast<int64_t>(offset);
  expect(pread(file_, out.data(), out.size(), start) == std::ssize(out), "a posted input");
}

void Board::send(int from, int to, std::span<const std::byte> letter) {
  std::atomic<int64_t>& sent = members_[from].sent.at(to);
  const size_t length = letter.size();
  const int64_t start = mailbox_of(from, to) + sent;
  expect(sent + letter_bytes(length) <= kMailboxBytes &&
             pwrite(file_, &length, sizeof(length), start) == letter_bytes(0) &&
             pwrite(file_, letter.data(), length, start + letter_bytes(0)) == std::ssize(letter),
         "a letter that fits its mailbox");
  sent += letter_bytes(length);
}

bool Board::read_letter(int from, int to, int64_t position, std::span<std::byte> out) const {
  const int64_t start = mailbox_of(from, to) + position;
  size_t length = 0;
  return pread(file_, &length, sizeof(length), start) == letter_bytes(0) && length == out.size() &&
         pread(file_, out.data(), length, start + letter_bytes(0)) == std::ssize(out);
}

}  // namespace shardtune::stand_in
