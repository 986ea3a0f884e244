#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "model/config.h"
#include "unit/unit.h"

namespace shardtune::model {

// How files hold a tensor of the model: as one tensor or, for a stack of experts, as many of one shape that lie end to
// end in it.
struct StoredForm {
  static StoredForm as_it_is(const unit::Parameter& parameter) { return {{parameter.name}, parameter.shape}; }

  // PEFT's. It has the experts' A as [experts * rank, inputs], and their B as [outputs, rank * experts].
  static StoredForm in_adapter(const unit::Parameter& parameter);

  // The form that files with the names for which `is_there` holds have for the tensor `name` of `shape`. `stack` is its
  // module, if it is the weight of one. Empty if they lack its start.
  static std::optional<StoredForm> find(const Config& config, const std::string& name,
                                        const std::vector<int64_t>& shape, const Module* stack,
                                        const std::function<bool(const std::string&)>& is_there);

  int64_t piece_elements() const;

  // Calls body(a piece's name, first element in that, offset in the range, count) for a range of the tensor's elements.
  template <typename Body>
  void for_each_piece(int64_t first, int64_t count, const Body& body) const {
    const int64_t size = piece_elements();
    for (int64_t done = 0; done < count;) {
      const int64_t run = std::min(count - done, size - (first + done) % size);
      body(names[(first + done) / size], (first + done) % size, done, run);
      done += run;
    }
  }

  // Where an element of the tensor is in its only piece, if the experts come last.
  int64_t stored_index(int64_t element) const {
    const int64_t each = piece_elements() / experts_last;
    return element % each * experts_last + element / each;
  }

  std::vector<std::string> names;
  std::vector<int64_t> shape;  // Of each.
  int64_t experts_last = 0;    // Unless 0, the tensor [this many, n] is stored as [n, this many].
};

}  // namespace shardtune::model
