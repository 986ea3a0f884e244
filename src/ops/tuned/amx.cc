#include "ops/tuned/amx.h"

#include "ops/tuned/amx_schedule.h"

namespace shardtune::ops::tuned {

#ifdef __x86_64__

namespace {

// GCC's intrinsics take only literal numbers of tiles, and do not tell the compiler what memory they read.
struct AmxUnit {
  static void configure(const amx::Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }

  // Tiles that are in use are 8 KiB more for the system to save with the thread.
  static void release() { asm volatile("tilerelease"); }

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  static void load(const float* from, int64_t stride) {
    asm volatile("tileloadd (%1,%2,4), %%tmm%c0" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }

  template <int kTile>
  static void store(float* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,4)" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }

  template <int kSums, int kLeft, int kRight>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

}  // namespace

void multiply_on_amx(const TileMatmul& call) {
  AmxUnit unit;
  amx::multiply(unit, call);
}

#else

void multiply_on_amx(const TileMatmul& /*call*/) { expect(false, "a CPU with AMX"); }

#endif

}  // namespace shardtune::ops::tuned
