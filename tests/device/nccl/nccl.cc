// The part of libnccl that the product calls, on the stand-in GPU.
//
// A collective is work on its stream: it reads its input at once, and writes its output as late as it may. As in NCCL,
// one whose peer has died or hangs blocks the stream without any error, until an abort ends it with rubbish. Unlike
// NCCL, it refuses what would hang or corrupt there: members whose calls differ, or that call their communicators in
// different orders. stand_in/faults.h lists the faults that tests can inject.
#include <c10/util/BFloat16.h>
#include <nccl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "base/environment.h"
#include "base/error.h"
#include "device/nccl/board.h"
#include "device/stand_in/faults.h"
#include "device/stand_in/streams.h"

namespace stand_in = shardtune::stand_in;

// Never freed, since work on a stream may outlive an abort.
struct ncclComm {  // NOLINT(readability-identifier-naming): nccl.h names it.
  stand_in::Board board;
  int rank = 0;
  int number = 0;                          // Among this rank's communicators of the same members.
  int64_t* calls_among_members = nullptr;  // Shared by those.
  std::function<void()> finish_last_call = [] {};
  std::map<int, int64_t> received;  // The bytes of the letters that have been asked for, by their sender.
  std::atomic<bool> is_aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

namespace shardtune::stand_in {
namespace {

using Kind = Call::Kind;

constexpr std::array kCollectiveNames = {"all_gather", "reduce_scatter", "all_reduce"};

std::atomic<const char*> last_error = "";

size_t bytes_of(int type) { return type == ncclFloat32 ? 4 : type == ncclBfloat16 ? 2 : 1; }

// As a ring would: each shard's sum starts at another member, and is rounded at each.
template <typename T>
void sum_inputs(const Board& board, int64_t number, int owner, size_t offset, std::span<std::byte> out) {
  const int size = static_cast<int>(board.members().size());
  const std::span sums(reinterpret_cast<T*>(out.data()), out.size() / sizeof(T));
  std::vector<T> terms(sums.size());
  board.read_input((owner + 1) % size, number, offset, out);
  for (int distance = 2; distance <= size; ++distance) {
    board.read_input((owner + distance) % size, number, offset, std::as_writable_bytes(std::span(terms)));
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
  }
}

void write_output(const ncclComm& comm, const Call& call, int64_t number, std::span<std::byte> out) {
  const size_t shard = call.count * bytes_of(call.type);
  for (int member = 0; const Board::Member& peer : comm.board.members()) {
    const Call& theirs = peer.calls[number % 2];
    if (theirs.position != call.position)
      throw RunError("stand-in: members {} and {} call their communicators in different orders", comm.rank, member);
    if (theirs != call) throw RunError("stand-in: members {} and {} make different calls", comm.rank, member);
    if (call.kind == Kind::kAllGather) comm.board.read_input(member, number, 0, out.subspan(member * shard, shard));
    ++member;
  }
  if (call.kind == Kind::kAllGather) return;
  const int owner = call.kind == Kind::kReduceScatter ? comm.rank : 0;
  const auto sum = call.type == ncclFloat32 ? sum_inputs<float> : sum_inputs<c10::BFloat16>;
  sum(comm.board, number, owner, owner * shard, out);
}

void check_buffers(const ncclComm& comm, Kind kind, std::span<const std::byte> in, std::span<const std::byte> out) {
  if (!is_on_device(in.data()) || !is_on_device(out.data())) throw RunError("stand-in: NCCL was given host memory");
  const auto [part, whole] = kind == Kind::kAllGather ? std::pair(in, out) : std::pair(out, in);
  const bool is_in_place = part.data() == whole.data() + (kind == Kind::kAllReduce ? 0 : comm.rank * part.size());
  const bool overlaps = part.data() < whole.data() + whole.size() && whole.data() < part.data() + part.size();
  if (overlaps && !is_in_place) throw RunError("stand-in: a collective's buffers overlap, but not at its own shard");
}

// An all-gather in place only sends the member's own part, which another stream may therefore read meanwhile.
std::vector<Access> accesses_of(Kind kind, std::span<const std::byte> in, std::span<const std::byte> out) {
  const std::byte* const end = out.data() + out.size();
  const bool is_in_place = std::less_equal()(out.data(), in.data()) && std::less()(in.data(), end);
  if (kind != Kind::kAllGather || !is_in_place) return {{in}, {out, /*writes=*/true}};
  return {{in}, {{out.data(), in.data()}, /*writes=*/true}, {{in.data() + in.size(), end}, /*writes=*/true}};
}

ncclResult_t start_collective(ncclComm& comm, Call call, const void* send, void* receive, cudaStream_t handle) {
  const auto held = lock();
  const int stream = current_stream();
  expect(reinterpret_cast<intptr_t>(handle) == stream && !comm.is_aborted, "a live communicator on the current stream");
  const size_t size = comm.board.members().size();
  const size_t shard = call.count * bytes_of(call.type);
  if (shard == 0) return ncclSuccess;
  if (strikes("invalid")) return ncclInvalidArgument;
  const std::span in(static_cast<const std::byte*>(send), call.kind == Kind::kReduceScatter ? shard * size : shard);
  const std::span out(static_cast<std::byte*>(receive), call.kind == Kind::kAllGather ? shard * size : shard);
  check_buffers(comm, call.kind, in, out);
  const char* const name = kCollectiveNames.at(static_cast<size_t>(call.kind));
  begin_work(name, accesses_of(call.kind, in, out));
  catch_up();
  comm.finish_last_call();
  trace(fmt::format(R"({{"op": "{}", "bytes": {}, "members": {}, "communicator": {}, "gpu": {}, "interface": "{}"}})",
                    name, std::max(in.size(), out.size()), size, comm.number, current_gpu(),
                    environment_variable("NCCL_SOCKET_IFNAME").value_or("")));

  if (strikes("kill")) raise(SIGKILL);
  if (strikes("nccl_error")) {
    last_error = "socketProgress: Connection timed out";
    comm.error = ncclSystemError;
  }
  if (strikes("remote")) {
    last_error = "NET/IB: Got completion from peer with status=12";
    comm.error = ncclRemoteError;
  }
  const bool is_stuck = comm.error != ncclSuccess || strikes("stall") || is_behind_a_hang();
  const int64_t number = comm.board.members()[comm.rank].posted;
  call.position = (*comm.calls_among_members)++;
  if (!is_stuck) comm.board.post(comm.rank, call, {flipped(in.data()), in.size()});

  const auto can_end = [&comm, number] {
    const auto has_posted = [&](const Board::Member& member) { return member.posted > number; };
    return comm.is_aborted || std::ranges::all_of(comm.board.members(), has_posted);
  };
  hold_stream(can_end);
  comm.finish_last_call = [&comm, call, number, stream, out, can_end, is_done = std::make_shared<bool>(false)] {
    if (*is_done) return;
    block_stream(stream, can_end);
    if (std::exchange(*is_done, true)) return;  // By another thread meanwhile.
    const std::span output(flipped(out.data()), out.size());
    // Rubbish that passes for numbers.
    if (comm.is_aborted) return static_cast<void>(std::ranges::fill(output, std::byte{0x3c}));
    write_output(comm, call, number, output);
  };
  defer(comm.finish_last_call);
  return ncclSuccess;
}

// Sends and receives come only in groups. On their own, two that cross would wait for each other in NCCL.
thread_local bool is_in_group = false;

void begin_letter(ncclComm& comm, const char* name, int peer, const Access& access, cudaStream_t handle) {
  expect(reinterpret_cast<intptr_t>(handle) == current_stream() && !comm.is_aborted,
         "a live communicator on the current stream");
  expect(is_in_group && peer != comm.rank && peer < std::ssize(comm.board.members()), "a group, and another member");
  if (!is_on_device(access.memory.data())) throw RunError("stand-in: NCCL was given host memory");
  begin_work(name, std::array{access});
}

ncclResult_t start_send(ncclComm& comm, int peer, std::span<const std::byte> in, cudaStream_t handle) {
  const auto held = lock();
  begin_letter(comm, "send", peer, {in}, handle);
  catch_up();
  if (comm.error == ncclSuccess && !is_behind_a_hang())
    comm.board.send(comm.rank, peer, {flipped(in.data()), in.size()});
  return ncclSuccess;
}

ncclResult_t start_receive(ncclComm& comm, int peer, std::span<std::byte> out, cudaStream_t handle) {
  const auto held = lock();
  begin_letter(comm, "receive", peer, {out, /*writes=*/true}, handle);
  const int64_t position = comm.received[peer];
  comm.received[peer] += Board::letter_bytes(out.size());
  const auto can_end = [&comm, peer, position] {
    return comm.is_aborted || comm.board.members()[peer].sent.at(comm.rank) > position;
  };
  hold_stream(can_end);
  defer([&comm, peer, position, out, can_end, stream = current_stream()] {
    block_stream(stream, can_end);
    const std::span output(flipped(out.data()), out.size());
    if (comm.is_aborted) return static_cast<void>(std::ranges::fill(output, std::byte{0x3c}));
    if (!comm.board.read_letter(peer, comm.rank, position, output))
      throw RunError("stand-in: member {} receives another length than {} sends", comm.rank, peer);
  });
  return ncclSuccess;
}

ncclResult_t join_communicator(ncclComm& comm) {
  const std::span<Board::Member> members = comm.board.members();
  Board::Member& own = members[comm.rank];
  own.process = getpid();
  own.thread = static_cast<int>(syscall(SYS_gettid));
  own.gpu = std::hash<std::string>()(environment_variable("NCCL_HOSTID").value_or("")) + current_gpu();
  own.has_joined = true;
  while (!std::ranges::all_of(members, [](const Board::Member& member) { return member.has_joined.load(); }))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));

  std::vector<int> threads;
  for (const Board::Member& member : members) {
    threads.push_back(member.thread);
    if (member.gpu != own.gpu || member.process == own.process) continue;
    last_error = "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000";
    return ncclInvalidUsage;
  }
  struct Counts {
    int communicators = 0;
    int64_t calls = 0;
  };
  static auto* const by_members = new std::map<std::pair<int, std::vector<int>>, Counts>();
  const auto held = lock();
  Counts& counts = (*by_members)[{comm.rank, threads}];
  comm.number = counts.communicators++;
  comm.calls_among_members = &counts.calls;
  return ncclSuccess;
}

}  // namespace
}  // namespace shardtune::stand_in

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  stand_in::Board::create().copy(id->internal, sizeof(id->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  shardtune::expect(shardtune::environment_variable("NCCL_LAUNCH_ORDER_IMPLICIT") == "1",
                    "launches in the host's order");
  if (stand_in::strikes("init")) stand_in::never_return();
  if (stand_in::strikes("shm")) {
    stand_in::last_error =
        "Error: failed to extend /dev/shm/nccl-AbCdEf to 9637892 bytes, error: No space left on device";
    return ncclSystemError;
  }
  *comm = new ncclComm{.board{id.internal, size}, .rank = rank};
  return stand_in::join_communicator(**comm);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return stand_in::start_collective(*comm, {stand_in::Kind::kAllGather, type, count}, send, receive, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return ncclInvalidArgument;
  return stand_in::start_collective(*comm, {stand_in::Kind::kReduceScatter, type, count}, send, receive, stream);
}

ncclResult_t ncclAllReduce(const void* send, void* receive, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum) return ncclInvalidArgument;
  return stand_in::start_collective(*comm, {stand_in::Kind::kAllReduce, type, count}, send, receive, stream);
}

ncclResult_t ncclGroupStart() {
  stand_in::is_in_group = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return std::exchange(stand_in::is_in_group, false) ? ncclSuccess : ncclInvalidUsage; }

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const std::span in(static_cast<const std::byte*>(send), count * stand_in::bytes_of(type));
  return stand_in::start_send(*comm, peer, in, stream);
}

ncclResult_t ncclRecv(void* receive, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const std::span out(static_cast<std::byte*>(receive), count * stand_in::bytes_of(type));
  return stand_in::start_receive(*comm, peer, out, stream);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  shardtune::expect(!comm->is_aborted, "no use of a communicator after its abort");
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (stand_in::strikes("abort")) {
    std::atexit([] { raise(SIGKILL); });
    stand_in::never_return();
  }
  shardtune::expect(!comm->is_aborted.exchange(true), "one abort");
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "remote process exited or there was a network error";
  if (result == ncclInvalidArgument) return "invalid argument (run with NCCL_DEBUG=WARN for details)";
  return result == ncclSystemError ? "unhandled system error (run with NCCL_DEBUG=INFO for details)"
                                   : "invalid usage (run with NCCL_DEBUG=WARN for details)";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return stand_in::last_error; }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
