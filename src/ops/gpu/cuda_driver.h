#pragma once

#include "ops/gpu/driver.h"

// driver.h's calls as libshardtune_cuda.so defines them.
namespace shardtune::ops::gpu {

struct CudaDriver {
  decltype(&driver::device_type) device_type;
  decltype(&driver::count) count;
  decltype(&driver::has_bf16) has_bf16;
  decltype(&driver::free_bytes) free_bytes;
  decltype(&driver::pin) pin;
  decltype(&driver::unpin) unpin;
};
extern "C" const CudaDriver shardtune_cuda_driver;

}  // namespace shardtune::ops::gpu
