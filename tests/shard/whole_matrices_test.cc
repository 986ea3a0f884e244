#include <gtest/gtest.h>

#include <numeric>

#include "shard/sharded_store.h"
#include "step/thread_ranks.h"
#include "support/support.h"

namespace shardtune::shard {
namespace {

using ops::Matrix;

// A matrix of more than two tiles, stacks whose experts end within blocks, and vectors between them.
std::vector<unit::Unit> units_with_matrices() {
  std::vector<unit::Unit> units;
  const auto add = [&](std::vector<int64_t> shape) {
    const int64_t rows = std::reduce(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
    units.back().parameters.push_back({.name = std::to_string(units.back().parameters.size()),
                                       .shape = shape,
                                       .rows = rows,
                                       .trained = true,
                                       .is_hidden_matrix = shape.size() > 1});
  };
  for (int layer = 0; layer < 3; ++layer) {
    units.emplace_back();
    add({700, 3001});
    add({5});
    add({6, 11, 13});
  }
  return units;
}

float* begin_of(const Matrix& values) { return values.row<float>(0); }
float* end_of(const Matrix& values) { return begin_of(values) + values.size(); }

// Calls body(values, the element's index in its parameter, that parameter) on what the rank owns of each gradient.
template <typename Body>
void change_owned_gradients(ShardedStore& store, std::span<const unit::Unit> units, int rank, ops::Kernels& kernels,
                            const Body& body) {
  for (const OwnedShard& owned : store.owned_shards()) {
    for (const Piece& piece : owned.layout.pieces_in(owned.layout.owned_by(rank % owned.layout.owners))) {
      std::vector<float> values(piece.count);
      owned.grads.read(kernels, piece.offset, ops::host_matrix(std::span(values)));
      for (int64_t i = 0; i < piece.count; ++i) body(values[i], piece.first + i, units[0].parameters[piece.parameter]);
      owned.grads.write(kernels, piece.offset, ops::host_matrix(std::span(values)));
    }
  }
}

TEST(WholeMatrices, EachIsWorkedOnOnceAndReachesAllItsOwners) {
  const std::vector<unit::Unit> units = units_with_matrices();
  for (const auto [strategy, offload, ranks, replicas] : {std::tuple{Strategy::kNoShard, Offload::kNone, 3, 1},
                                                          {Strategy::kOptimGradsParams, Offload::kDisk, 3, 1},
                                                          {Strategy::kOptim, Offload::kCpu, 4, 2}}) {
    const testing::ScratchFolder folder;
    const StoreOptions options{.whole_matrices = true,
                               .strategy = strategy,
                               .replicas = replicas,
                               .offload = offload,
                               .offload_dir = folder.path()};
    std::vector<int> large(ranks);
    std::vector<int> small(ranks);
    testing::on_thread_ranks(ranks, [&](comm::Group& group) {
      ops::run_kernels_on_this_thread_only();
      const std::unique_ptr<ops::Kernels> kernels = ops::make_tuned_kernels();
      ops::Arena arena(*kernels);
      ShardedStore store(units, options, *kernels, arena, group);
      change_owned_gradients(store, units, group.rank(), *kernels,
                             [](float& value, int64_t index, const auto&) { value = static_cast<float>(index); });

      // Only with the whole of a matrix, and no more, does reversing it give what is checked below.
      store.change_matrix_gradients({
          [](const Matrix& grad, const Matrix&) {
            std::transform(begin_of(grad), end_of(grad), begin_of(grad), std::negate());
          },
          [&](std::span<const Matrix> grads, const MatrixSteps::Room&) {
            for (const Matrix& grad : grads) {
              ++(grad.rows == 700 ? large : small)[group.rank()];
              std::reverse(begin_of(grad), end_of(grad));
            }
          },
      });

      int64_t wrong = 0;
      change_owned_gradients(store, units, group.rank(), *kernels, [&](float value, int64_t index, const auto& of) {
        const int64_t size = of.is_hidden_matrix ? of.shape[of.shape.size() - 2] * of.cols() : 1;
        const int64_t mirrored = index / size * size + size - 1 - index % size;
        wrong += value != static_cast<float>(of.is_hidden_matrix ? -mirrored : index);
      });
      EXPECT_EQ(wrong, 0);
    });
    EXPECT_EQ(std::reduce(large.begin(), large.end()), 3);
    EXPECT_EQ(std::ranges::max(large), 1);
    EXPECT_EQ(std::reduce(small.begin(), small.end()), 18);
  }
}

}  // namespace
}  // namespace shardtune::shard
