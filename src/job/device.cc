#include "job/device.h"

namespace shardtune::job {

void require_device(const recipe::Recipe& recipe) {
  if (recipe.device == recipe::Device::kCuda) {
    throw InputError("this version does not support 'cuda' for device, except in `plan`; use device=cpu");
  }
}

}  // namespace shardtune::job
