#pragma once

#include <functional>
#include <span>
#include <vector>

#include "shard/transport.h"

namespace shardtune::shard {

// An optimizer's work on the hidden matrices. All that it is given lies on the device, in fp32.
struct MatrixSteps {
  // What the ranks' kernels may use while they work on whole matrices.
  struct Room {
    ops::Matrix spare;    // An fp32 vector as long as all the matrices together.
    ops::Matrix squares;  // Two rows in the compute type, each as long as the square of any matrix's shorter side.
  };

  // Changes a stretch of the gradient, wherever it is owned, and of the vector that only matrices have, if any.
  std::function<void(const ops::Matrix& grad, const ops::Matrix& state)> on_shard;
  // Then changes some of the gradient's matrices, each of which one rank is given whole.
  std::function<void(std::span<const ops::Matrix> grads, const Room&)> on_whole;
};

// Shards cut matrices anywhere. This brings each hidden matrix's gradient to one of all the ranks, its *worker*, and
// the result back to every rank that owns a part. It goes in rounds, in each of which every worker has a batch of about
// the same cost: one large matrix, or many small ones.
class WholeMatrices {
 public:
  WholeMatrices(const StoreOptions& options, const Flats& flats, Transport& transport, StorageAllocator& allocator,
                ops::Arena& arena);

  // Every rank calls it, between passes.
  void change_gradients(const MatrixSteps& steps);

  void add_estimate(TrafficEstimate& estimate) const;

 private:
  // A parameter, or one expert's part of a stack.
  struct Member {
    int64_t size() const { return rows * cols; }

    const Flat* flat;
    int64_t first;  // In the flat buffer,
    int64_t rows;
    int64_t cols;
    int64_t offset = 0;  // and in its worker's batch.
  };
  using Batch = std::vector<Member>;
  using Round = std::vector<Batch>;  // By worker.

  // What one rank sends another, as if it were one vector.
  using Parts = std::vector<Storage>;
  enum class Direction : uint8_t { kToWorkers, kToOwners };

  std::vector<Round> schedule(std::vector<Member> members) const;
  void change_shards(const MatrixSteps& steps);
  void move(const Round& round, Direction direction);
  Parts parts_of(const Round& round, int worker, int owner, Direction direction, bool at_worker) const;
  void send_and_receive(int to, const Parts& sent, int from, const Parts& received);

  Transport& transport_;
  bool is_offloaded_;
  bool has_state_;  // It then follows the master weights.
  std::vector<const Flat*> flats_;
  std::vector<Round> rounds_;
  Storage batch_;
  MatrixSteps::Room room_;
  ops::Matrix outgoing_;  // A tile each. Absent on one rank that offloads nothing.
  ops::Matrix incoming_;
};

}  // namespace shardtune::shard
