#include "shard/flat.h"

namespace shardtune::shard {

using ops::DType;
using ops::Matrix;
using ops::Purpose;

Flat::Flat(const unit::Unit& of_unit, FlatLayout flat_layout, int rank, const StoreOptions& options,
           StorageAllocator& allocator)
    : unit(&of_unit),
      layout(std::move(flat_layout)),
      owned(layout.owned_by(rank)),
      streamed(!layout.trained && layout.code != ops::Code::kNf4 && options.offload == Offload::kDisk) {
  if (!streamed) {
    weights = allocator.make(Purpose::kWeights, in_code(layout.code, kept_weights()).count,
                             layout.code ? DType::kI32 : layout.type);
  }
  if (!layout.trained) return;
  grads = allocator.make(Purpose::kGradients, kept_grads().count, DType::kF32);
  state.push_back(is_rounded() ? allocator.make(Purpose::kOptimizer, owned.count, DType::kF32) : owned_weights());
  state_codes.emplace_back();
  state_names.emplace_back("weight");
  for (const StateVector& vector : options.optimizer_state) {
    if (!vector.is_kept_for(layout.whole_matrices)) continue;
    const std::optional<ops::Code> code = layout.coded_state ? vector.code : std::nullopt;
    state.push_back(allocator.make(Purpose::kOptimizer, in_code(code, owned).count, code ? DType::kI32 : DType::kF32));
    state_codes.push_back(code);
    state_names.push_back(vector.name);
  }
}

void Flat::read_parameters(const TileCallback& read, std::optional<DType> type, Range range, const Matrix& values,
                           const Matrix& tile, ops::Kernels& kernels) const {
  layout.zero_gaps(kernels, range, values);
  for (const Piece& piece : layout.pieces_in(range)) {
    const unit::Parameter& parameter = unit->parameters[piece.parameter];
    const DType given = type.value_or(parameter.stored);
    for_each_range(piece.count, kTileElements, [&](Range part) {
      const Matrix destination = values.col_range(piece.offset + part.first, part.count);
      const bool direct = given == values.type && (values.place == ops::Place::kHost || kernels.is_on_host());
      const Matrix staged = direct ? destination : as_vector(tile, given, part.count);
      read(parameter, parameter.first_element() + piece.first + part.first, staged);
      if (!direct) kernels.copy(staged, destination);
    });
  }
}

void Flat::read_words(const TileCallback& read, Range range, const Matrix& words, const Matrix& tile,
                      ops::Kernels& kernels) const {
  const bool direct = words.place == ops::Place::kHost || kernels.is_on_host();
  int64_t covered = 0;
  for (const Piece& piece : layout.pieces_in(range)) {
    const unit::Parameter& parameter = unit->parameters[piece.parameter];
    for_each_range(piece.count, kTileElements, [&](Range part) {
      const Matrix destination = in_code(layout.code, {piece.offset + part.first, part.count}).of(words);
      const Matrix staged = direct ? destination : as_vector(tile, DType::kI32, destination.cols);
      read(parameter, parameter.first_element() + piece.first + part.first, staged);
      if (!direct) kernels.copy(staged, destination);
    });
    covered = piece.offset + piece.count;
  }
  // Such parameters are whole blocks, so the only gap is at the end.
  kernels.zero(in_code(layout.code, {covered, range.count - covered}).of(words));
}

void Flat::lend(const Matrix& whole, Matrix unit::ParameterView::* member, unit::UnitView& view) const {
  for (const Piece& piece : layout.parameters) {
    const unit::Parameter& parameter = unit->parameters[piece.parameter];
    view.parameters[piece.parameter].*member =
        whole.col_range(piece.offset, piece.count).shaped(parameter.rows, parameter.cols());
  }
}

int64_t longest_flat(const Flats& flats, const std::function<bool(const FlatLayout&)>& counts) {
  int64_t longest = 0;
  for (const std::vector<Flat>& of_unit : flats) {
    for (const Flat& flat : of_unit) {
      if (!counts || counts(flat.layout)) longest = std::max(longest, flat.layout.elements);
    }
  }
  return longest;
}

}  // namespace shardtune::shard
