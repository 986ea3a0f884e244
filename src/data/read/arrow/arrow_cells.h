#pragma once

#include <cstddef>
#include <cstdint>

#include "base/json_fwd.h"

namespace arrow {
class RecordBatch;
}

namespace shardtune::data {

// A row of a valid batch as the object that JSON Lines would hold. Sets `bytes` to its rough size. Throws an InputError
// that leaves the place to the caller.
Json cells_at(const arrow::RecordBatch& batch, int64_t row, size_t& bytes);

}  // namespace shardtune::data
