#pragma once

#include <cstddef>
#include <cstdint>

namespace shardtune::text::jinja {

// A fuzzer would spend its time waiting for the real limits.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr int64_t kBudgetDivisor = 1000;
#else
constexpr int64_t kBudgetDivisor = 1;
#endif

// What one render may still do, on this thread and for as long as it lives. Counting turns is not enough, since one
// turn can sort a long list or copy a long text. Outside a render, spending is free.
class Budget {
 public:
  Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();
};

// All throw Error once it is used up.
void spend_turn();  // Of a loop, or a call of a macro.
void spend_items(size_t items);
void spend_bytes(size_t bytes);

}  // namespace shardtune::text::jinja
