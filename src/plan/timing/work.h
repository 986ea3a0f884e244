#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <utility>

// How long a run takes. Its work is counted by kind (pass_work.h, run_work.h), each kind's speed is measured on this
// machine (trials.h) and kept (speed_cache.h), and estimate.h multiplies the two.
namespace shardtune::timing {

enum Kind : uint8_t {
  // On the device. These are counted in multiply-adds:
  kMatmul,          // of activations and a weight, in the run's precision,
  kPlainMatmul,     // in the compute type, as for a weight's gradient,
  kFp32Matmul,      // as when a CPU scores the result,
  kThinMatmul,      // with an adapter's factor,
  kDecodingMatmul,  // of the few rows of texts that go on by a token,
  kAttention,
  // these in elements,
  kAttentionRow,  // of the queries, whatever keys they see,
  kPackedWeight,  // each time that a matmul takes it,
  kElementwise,   // of the blocks' buffers,
  kLogit,
  kQuantisedWeight,
  kDequantisedWeight,
  kCodedState,  // of an 8-bit optimizer, decoded and encoded again,
  // and these in bytes.
  kDecodingRead,  // Of weights and caches.
  kUpdate,        // What the norm and the optimizer read and write.
  kHostLink,      // Between host and device.

  // On one of the host's threads.
  kCall,       // Of a kernel.
  kStart,      // Of the kernels, with their libraries and any GPU.
  kHash,       // These are in bytes.
  kFileCopy,   // To or from pages that the system has. Ranks on a CPU copy from each other in the same way.
  kFileWrite,  // To new ones.

  // On what a host's ranks share, in bytes.
  kHostUpdate,
  kFreshMemory,
  kDiskRead,
  kDiskWrite,

  kKinds,
};

// As the cache's files have them.
inline constexpr std::array<std::string_view, kKinds> kKindNames = {"matmul",
                                                                    "plain_matmul",
                                                                    "fp32_matmul",
                                                                    "thin_matmul",
                                                                    "decoding_matmul",
                                                                    "attention",
                                                                    "attention_row",
                                                                    "packed_weight",
                                                                    "elementwise",
                                                                    "logit",
                                                                    "quantised_weight",
                                                                    "dequantised_weight",
                                                                    "coded_state",
                                                                    "decoding_read",
                                                                    "update",
                                                                    "host_link",
                                                                    "call",
                                                                    "start",
                                                                    "hash",
                                                                    "file_copy",
                                                                    "file_write",
                                                                    "host_update",
                                                                    "fresh_memory",
                                                                    "disk_read",
                                                                    "disk_write"};

struct Work {
  Work() = default;
  Work(std::initializer_list<std::pair<Kind, double>> some);

  double& operator[](Kind kind) { return amounts[kind]; }
  double operator[](Kind kind) const { return amounts[kind]; }
  Work& operator+=(const Work& other);
  friend Work operator+(Work first, const Work& second) { return first += second; }
  friend Work operator*(double times, Work work);

  std::array<double, kKinds> amounts{};
};

// How long some work took, of which most was of `kind`.
struct Reading {
  Kind kind;
  Work work;
  double seconds = 0;
};

struct Speeds {
  // Those that explain the readings, of which there is at most one for each kind. A kind with none takes no time.
  static Speeds fit(std::span<const Reading> readings);

  // From the speeds of a whole host with so many `cores`, or of one of its GPUs, to those of one of its `ranks`.
  Speeds for_one_of(int ranks, int cores, bool on_gpu) const;

  double time_of(const Work& work) const;

  std::array<double, kKinds> seconds{};  // For one unit of each kind.
  bool queues_calls = false;             // The device works while the host makes the next calls.
};

}  // namespace shardtune::timing
