// NCCL for one rank whose peers need not exist. A collective's name ends with the size of its communicator.
#include <fmt/format.h>
#include <nccl.h>

#include "trace.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name): NVIDIA's names.
struct ncclComm {
  int size;
  int rank;
};

namespace null_runtime {
namespace {

int64_t bytes_of(size_t count, ncclDataType_t type) {
  require(type == ncclUint8 || type == ncclBfloat16 || type == ncclFloat32, "a collective", "bytes, bf16 or fp32");
  return static_cast<int64_t>(count) * (type == ncclUint8 ? 1 : type == ncclBfloat16 ? 2 : 4);
}

// `whole` holds `shards` of `shard_bytes` each.
ncclResult_t collective(std::string_view name, const void* own, const void* whole, int64_t shard_bytes, int shards,
                        ncclComm_t group, cudaStream_t stream) {
  require_on_device(own, shard_bytes, name);
  require_on_device(whole, shard_bytes * shards, name);
  const int64_t offset = reinterpret_cast<intptr_t>(own) - reinterpret_cast<intptr_t>(whole);
  const bool is_apart = offset <= -shard_bytes || offset >= shard_bytes * shards;
  require(is_apart || offset == shard_bytes * (group->rank % shards), name, "buffers that are apart, or in place");
  record("collective", fmt::format("{} {}", name, group->size), stream, shard_bytes * shards);
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* /*id*/) { return ncclSuccess; }

ncclResult_t ncclCommInitRank(ncclComm_t* group, int size, ncclUniqueId /*id*/, int rank) {
  require(0 <= rank && rank < size, "ncclCommInitRank", "a rank of the communicator");
  *group = new ncclComm{size, rank};
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t group) {
  delete group;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*group*/, ncclResult_t* error) { return *error = ncclSuccess; }

ncclResult_t ncclAllGather(const void* own, void* whole, size_t count, ncclDataType_t type, ncclComm_t group,
                           cudaStream_t stream) {
  return collective("all_gather", own, whole, bytes_of(count, type), group->size, group, stream);
}

ncclResult_t ncclReduceScatter(const void* whole, void* own, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                               ncclComm_t group, cudaStream_t stream) {
  return collective("reduce_scatter", own, whole, bytes_of(count, type), group->size, group, stream);
}

ncclResult_t ncclAllReduce(const void* values, void* sums, size_t count, ncclDataType_t type, ncclRedOp_t /*op*/,
                           ncclComm_t group, cudaStream_t stream) {
  return collective("all_reduce", values, sums, bytes_of(count, type), 1, group, stream);
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclSend(const void* values, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  require(0 <= peer && peer < group->size, "send", "a rank of the communicator");
  return collective("send", values, values, bytes_of(count, type), 1, group, stream);
}

ncclResult_t ncclRecv(void* values, size_t count, ncclDataType_t type, int peer, ncclComm_t group,
                      cudaStream_t stream) {
  require(0 <= peer && peer < group->size, "receive", "a rank of the communicator");
  return collective("receive", values, values, bytes_of(count, type), 1, group, stream);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace null_runtime
