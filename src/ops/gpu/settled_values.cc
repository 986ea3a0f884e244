#include "ops/gpu/settled_values.h"

namespace shardtune::ops::gpu {
namespace {

thread_local int readers_of_settled_values = 0;

}  // namespace

SettledValues::SettledValues() { ++readers_of_settled_values; }
SettledValues::~SettledValues() { --readers_of_settled_values; }
bool SettledValues::are_being_read() { return readers_of_settled_values > 0; }

}  // namespace shardtune::ops::gpu
