#include "export/gguf/rearrangement.h"

#include <algorithm>

#include "base/error.h"

namespace shardtune::exporting::gguf {
namespace {

using model::GgufPiece;

int64_t count_of(const std::vector<int64_t>& taken, int64_t all) { return taken.empty() ? all : std::ssize(taken); }

std::vector<int64_t> shape_of(const StoredModule& stored, const GgufPiece& piece) {
  if (!piece.shape.empty()) return piece.shape;
  std::vector<int64_t> shape = {count_of(piece.outputs, stored.outputs / std::max<int64_t>(piece.heads, 1))};
  if (stored.inputs > 0)
    shape.insert(piece.transposed ? shape.begin() : shape.end(), count_of(piece.inputs, stored.inputs));
  if (const int64_t matrices = std::max(stored.experts, piece.heads); matrices > 0)
    shape.insert(shape.begin(), matrices);
  return shape;
}

Input input_of_whole(const StoredModule& stored, const std::vector<GgufPiece>& pieces, size_t first_tensor) {
  Input input{stored.plans.front(), stored.outputs / std::max<int64_t>(pieces.front().heads, 1), stored.inputs};
  // A vector is one row.
  const bool is_vector = stored.inputs == 0;
  if (is_vector) input.cols = 1;
  if (is_vector || stored.is_transposed) std::swap(input.rows, input.cols);
  for (const GgufPiece& piece : pieces) {
    Share share{.tensor = first_tensor + input.shares.size(),
                .transposes = stored.is_transposed != piece.transposed,
                .rows = piece.outputs,
                .columns = piece.inputs,
                .change = piece.change};
    if (is_vector || piece.transposed) std::swap(share.rows, share.columns);
    input.shares.push_back(std::move(share));
  }
  return input;
}

// Each of an expert's tensors is one of the pieces, as its gate_proj is the gates of [gates | ups].
void add_experts_apart(const StoredModule& stored, const std::vector<GgufPiece>& pieces, size_t first_tensor,
                       std::vector<Input>& inputs) {
  const int64_t count = std::ssize(pieces);
  const int64_t rows = stored.outputs / count;
  expect(std::ssize(stored.plans) == stored.experts * count, "a piece in GGUF for each module of an expert");
  for (int64_t i = 0; i < std::ssize(stored.plans); ++i) {
    const Share share{.tensor = first_tensor + i % count, .first_element = i / count * rows * stored.inputs};
    inputs.push_back({stored.plans[i], rows, stored.inputs, {share}});
  }
}

}  // namespace

void rearrange(const StoredModule& stored, const std::vector<GgufPiece>& pieces, Architecture& architecture) {
  const size_t first_tensor = architecture.tensors.size();
  for (const GgufPiece& piece : pieces) architecture.tensors.push_back({piece.name, shape_of(stored, piece)});
  if (stored.is_apart) return add_experts_apart(stored, pieces, first_tensor, architecture.inputs);
  architecture.inputs.push_back(input_of_whole(stored, pieces, first_tensor));
}

}  // namespace shardtune::exporting::gguf
