#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/kernels.h"

// What the model and the store share: parameters in units, and the lending of them, as FSDP gathers and reshards one.
namespace shardtune::unit {

// How a weight lies, if it is one that matmuls round to 8 bits when asked to. In a stack, that is of each matrix.
enum class Factor : uint8_t { kNone, kOutputsByInputs, kInputsByOutputs };

// Some rows of a named tensor: all of them, except in the blocks of an embedding or head, and in a group of experts.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;  // Of the whole tensor. Its last dimension is the columns, and all the others the rows.
  int64_t first_row = 0;
  int64_t rows = 0;
  bool trained = false;
  ops::DType stored = ops::DType::kF32;  // The type in which its starting values come.
  // Frozen, kept in this code, and lent as what that decodes to. In a published code it also comes as words.
  std::optional<ops::Code> code;
  bool keeps_fp32 = false;  // Whatever the matmuls' type is.
  bool is_buffer = false;   // As PyTorch has them: never trained, and not counted as a parameter.
  bool is_stack = false;    // The matrices of experts, of which a pass may need few.
  // A layer's linear weight or an adapter's factor. Its last two dimensions are a matrix, as Muon means it.
  bool is_hidden_matrix = false;
  // Of a teacher or a reference, which lies in the same store after the model that is trained, and is never sampled.
  bool of_second_model = false;
  Factor factor = Factor::kNone;

  int64_t cols() const { return shape.back(); }
  int64_t matrix_rows() const { return is_stack ? shape[1] : rows; }
  int64_t size() const { return rows * cols(); }
  int64_t first_element() const { return first_row * cols(); }
};

// Parameters that are needed together, and so are moved together.
struct Unit {
  std::string name;
  std::vector<Parameter> parameters;
  int backward_turn = 0;  // A backward pass writes the units' gradients in the order of these.
};

struct Visit {
  int unit = 0;
  bool weights = true;
  bool gradients = false;
};

// Either is absent unless the visit asked for it. A frozen parameter has no gradient; a trained one's is fp32.
// Neighbours in a unit that are alike and fill whole blocks are neighbours in memory too.
struct ParameterView {
  ops::Matrix weight;
  ops::Matrix grad;
  // Only in a round, where a frozen weight may also come in the fewer bytes that a matmul of few rows should read:
  ops::CodedWeight coded;  // as it is kept, and then `weight` holds rubbish until this is decoded into it;
  ops::Matrix int8;        // and as `round_to_int8` leaves it, with a stack's matrices one below the other.
  // Whether parameters of different buffers happen to be neighbours depends on the layout, and must decide nothing.
  int buffer = 0;
  ops::Matrix panels;  // Only in a round: a frozen weight as `pack_bf16_weight` leaves it, for a matmul of few rows.
};

struct UnitView {
  std::vector<ParameterView> parameters;
  // With kOverwrite the gradients hold rubbish, and the visit must write every element.
  ops::Write grad_write = ops::Write::kOverwrite;
  // If this is set, rows of a stack's weight, or its codes, hold rubbish until it has been called for them.
  std::function<void(int parameter, int64_t first_row, int64_t rows)> fetch_rows;
};

// Lends units to a model, which knows nothing of where they are kept.
class UnitStore {
 public:
  virtual ~UnitStore() = default;

  // Announces the visits to come, in order. All ranks that share a copy of the model announce the same ones.
  virtual void begin_pass(std::span<const Visit> visits) = 0;

  // The views are valid until `release`, which takes what the visit wrote as one contribution to the gradient.
  virtual const UnitView& acquire(int unit) = 0;
  virtual void release() = 0;

  // Returns once every contribution has reached its owner.
  virtual void end_pass() = 0;

  // A round of sampling, in which no weight changes and passes only decode. Every rank calls both, between passes.
  virtual void begin_round() = 0;
  virtual void end_round() = 0;

  // Whether `begin_round` gathers all the weights, so that the round's passes need no other rank. Alike on all ranks.
  virtual bool holds_round() const = 0;
};

}  // namespace shardtune::unit
