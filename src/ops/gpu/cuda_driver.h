#pragma once

#include "ops/gpu/driver.h"

// driver.h's calls as libshardtune_cuda.so defines them.
namespace shardtune::ops::gpu {

struct CudaDriver {
  decltype(&driver::device_type) device_type;
  decltype(&driver::count) count;
  decltype(&driver::has_bf16) has_bf16;
  decltype(&driver::compute_capability) compute_capability;
  decltype(&driver::free_bytes) free_bytes;
  decltype(&driver::used_bytes) used_bytes;
  decltype(&driver::make_current) make_current;
  decltype(&driver::current_stream) current_stream;
  decltype(&driver::record_if_busy) record_if_busy;
  decltype(&driver::is_done) is_done;
  decltype(&driver::pin) pin;
  decltype(&driver::unpin) unpin;
};
extern "C" const CudaDriver shardtune_cuda_driver;

}  // namespace shardtune::ops::gpu
