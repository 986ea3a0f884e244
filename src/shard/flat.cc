#include "shard/flat.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace shardtune::shard {

using ops::DType;
using ops::Matrix;
using ops::Purpose;

Flat::Flat(const unit::Unit& of_unit, FlatLayout flat_layout, int rank, const StoreOptions& options,
           StorageAllocator& allocator)
    : unit(&of_unit),
      layout(std::move(flat_layout)),
      owned(layout.owned_by(rank)),
      streamed(!layout.trained && layout.code != ops::Code::kNf4 && options.offload == Offload::kDisk),
      rounds_on_use(options.rounds_on_use && options.offload == Offload::kNone && layout.trained &&
                    layout.owners == 1 && layout.type != DType::kF32) {
  const DType kept_type = rounds_on_use ? DType::kF32 : layout.type;
  if (!streamed) {
    weights = allocator.make(Purpose::kWeights, in_code(layout.code, kept_weights()).count,
                             layout.code ? DType::kI32 : kept_type);
  }
  if (!layout.trained) return;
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
    view.parameters[piece.parameter].buffer = layout.parameters.front().parameter;
  }
}

void place_gradients(Flats& flats, const StoreOptions& options, StorageAllocator& allocator, ops::Arena& arena) {
  const auto elements = [](const Flat& flat) { return flat.layout.trained ? flat.kept_grads().count : 0; };
  int64_t total = 0;
  for (Flat& flat : flats | std::views::join) {
    total += elements(flat);
    if (flat.layout.trained && options.exact) {
      flat.sums = allocator.make(Purpose::kGradients, ops::kFixedWords * elements(flat), DType::kI32);
      flat.grads = flat.sums.as(DType::kF32).part({flat.owned_in_grads().first, elements(flat)});
    } else if (flat.layout.trained && !options.has_shared_gradients()) {
      flat.grads = allocator.make(Purpose::kGradients, elements(flat), DType::kF32);
    }
  }
  if (!options.has_shared_gradients() || total == 0) return;

  // In one vector that the backward pass fills from its end, so that all below the current unit is idle.
  const Storage all = allocator.make(Purpose::kGradients, total, DType::kF32);
  std::vector<size_t> units(flats.size());
  std::iota(units.begin(), units.end(), 0);
  std::ranges::stable_sort(units, std::greater(), [&](size_t unit) { return flats[unit].front().unit->backward_turn; });
  std::vector<int64_t> idle_bytes(flats.size());
  for (int64_t first = 0; const size_t unit : units) {
    idle_bytes[unit] = first * bytes_of(DType::kF32);
    for (Flat& flat : flats[unit]) {
      if (flat.layout.trained) flat.grads = all.part({first, elements(flat)});
      first += elements(flat);
    }
  }
  arena.share(all.memory(), std::move(idle_bytes));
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
