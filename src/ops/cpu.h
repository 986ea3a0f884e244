#pragma once

namespace shardtune::ops {

// The physical cores that this process may use, within its affinity mask and its cgroup's quota.
int usable_cores();

// Whether bf16 matmuls are faster than fp32 ones here. Without these instructions they are several times slower.
// oneDNN runs them on AMX where there is that too, and never uses AMX without them.
bool has_bf16_instructions();

// Whether this process may use AMX's tiles, for int8 and bf16. The first call asks the kernel for them.
bool has_amx();

}  // namespace shardtune::ops
