#pragma once

#include <c10/core/Allocator.h>

namespace shardtune::stand_in {

c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

// Only such host memory can be copied asynchronously.
bool is_pinned(const void* address);

}  // namespace shardtune::stand_in
