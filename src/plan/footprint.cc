#include "plan/footprint.h"

#include <cmath>
#include <numeric>

#include "base/torch_library.h"
#include "launch/launcher.h"
#include "ops/gpu.h"
#include "ops/int8.h"
#include "ops/tuned/bf16_matmul.h"
#include "plan/gpu_cluster.h"
#include "plan/gpu_temporaries.h"
#include "plan/onednn_memory.h"
#include "quorum/tile.h"

namespace shardtune::planning {
namespace {

constexpr int64_t kMiB = 1 << 20;

// Measured as the peak resident memory of runs, less their arenas: the libraries' pages, the tokenizer, compiled
// matmuls, and the tiles of loading and saving. A forked rank never touches the pages that start the libraries.
constexpr int64_t kProgramBytes = 100 * kMiB;
constexpr int64_t kForkedProgramBytes = 80 * kMiB;
constexpr int64_t kLibtorchBytes = 115 * kMiB;  // Beside those, if the run loads it.
constexpr int64_t kForkedLibtorchBytes = 75 * kMiB;
constexpr int64_t kPanelBytes = kMiB;  // For each thread.
// A nominal allowance for the libraries of CUDA and NCCL.
constexpr int64_t kGpuHostProgramBytes = 2048 * kMiB;

int64_t program_bytes(const model::Architecture& model, const EngineOptions& options, const Demand& demand,
                      const Machine& machine) {
  if (machine.gpu) return kGpuHostProgramBytes;
  // A family or a replica that needs libtorch has loaded it by now. A launcher and the portable kernels will.
  const bool has_libtorch = torch_library::is_loaded() || machine.ranks > 1 ||
                            options.kernels != recipe::KernelChoice::kTuned || model.cost(1).autograd > 0 ||
                            (options.second && options.second->architecture.cost(1).autograd > 0);
  int64_t bytes = machine.forked ? kForkedProgramBytes : kProgramBytes;
  if (has_libtorch) bytes += machine.forked ? kForkedLibtorchBytes : kLibtorchBytes;
  return bytes - kOneDnnBytes + onednn_bytes(model, options, demand.sizes);
}

// What the blocks take outside the arena. Attention's scratch memory also serves a matmul's 8-bit activations.
int64_t scratch_bytes(const model::Architecture& model, const model::DecoderOptions& decoder, int threads) {
  constexpr int64_t kFloat = bytes_of(ops::DType::kF32);
  const model::Cost blocks = model.cost(decoder.micro_batch_tokens, decoder.tile_tokens);
  int64_t widest = 0;
  for (const model::LinearPlan* linear : model.linears()) widest = std::max({widest, linear->inputs, linear->outputs});
  const int64_t codes_per_token = decoder.int8 ? widest * (ops::int8::kBlock + 2 * kFloat) / ops::int8::kBlock : 0;
  const int64_t panels = decoder.compute == ops::DType::kBF16 ? ops::tuned::kBf16ThreadBytes : kPanelBytes;
  return std::max(blocks.cpu_scratch, codes_per_token * decoder.micro_batch_tokens) +
         threads * std::max(blocks.cpu_scratch_per_thread, panels) +
         std::max(blocks.autograd, blocks.cpu_scratch_with_dropout);
}

// Per second. The choice of layout must not vary with a timing, so these are constants.
struct Rates {
  double flops;
  double updated_weights;
};
constexpr double kHostUpdatedWeights = 0.5e9;  // Also where a GPU offloads its update.
constexpr double kCpuNetworkBytes = 1e9;
constexpr double kHostLinkBytes = 20e9;
constexpr double kDiskBytes = 1e9;

// Reading and packing the weights for one more micro-batch, or starting its kernels on a GPU, costs about as much as
// this many tokens.
double micro_batch_overhead(const EngineOptions& options) {
  if (options.store.on_gpu) return 1024;
  return options.decoder.compute == ops::DType::kF32 && !options.decoder.int8 ? 16 : 32;
}

// The weights that a token is multiplied by in a step, counted once for each time, if it meets so many `parameters`.
double multiplied_weights(const model::Architecture& model, const model::DecoderOptions& decoder, double parameters) {
  const int64_t recomputed = model::lowest_kept_layer(model, decoder) - model.lowest_trained_layer;
  const int64_t going_backward = std::max<int64_t>(std::ssize(model.layers) - model.lowest_trained_layer, 1);
  const double share = decoder.recompute ? static_cast<double>(recomputed) / static_cast<double>(going_backward) : 0;
  const double matmuls = 2 + (model.trains_base ? 1 : 0) + share + (decoder.router_weight > 0 ? 1 : 0);
  const int64_t repeated_ids = model.trains_base ? std::max<int64_t>(model.config.vocabulary - decoder.kept_ids, 0) : 0;
  return matmuls * parameters + (1 - share) * static_cast<double>(repeated_ids * model.config.hidden);
}

// Likewise for a second model, which only runs forward, over all of a step's tokens and micro-batches.
double second_model_weights(const EngineOptions& options, const Demand& demand) {
  if (!options.second) return 0;
  const model::Architecture& model = options.second->architecture;
  return model.active_parameter_count() * demand.tokens +
         static_cast<double>(model.parameter_count()) * micro_batch_overhead(options) * demand.micro_batches;
}

// All of a step but its collectives.
double own_seconds(const model::Architecture& model, const EngineOptions& options, const Demand& demand,
                   const shard::TrafficEstimate& traffic, int64_t owned, const Rates& rates) {
  // A token takes only some of the experts, but a micro-batch reads them all.
  const double of_tokens = multiplied_weights(model, options.decoder, model.active_parameter_count()) * demand.tokens;
  const double of_batches = multiplied_weights(model, options.decoder, static_cast<double>(model.parameter_count())) *
                            micro_batch_overhead(options) * demand.micro_batches;
  return 2 * (of_tokens + of_batches + second_model_weights(options, demand)) / rates.flops +
         static_cast<double>(owned) / rates.updated_weights + static_cast<double>(traffic.host_bytes) / kHostLinkBytes +
         static_cast<double>(traffic.disk_bytes) / kDiskBytes;
}

// Each goes out and comes back once in a step.
void add_saved_inputs(const model::SavedInputs& saved, double tokens, int64_t hidden, Footprint& footprint) {
  const int64_t bytes = 2 * saved.count() * std::llround(tokens) * hidden * bytes_of(ops::DType::kF32);
  (saved.disk_bytes() > 0 ? footprint.traffic.disk_bytes : footprint.traffic.host_bytes) += bytes;
  footprint.offloaded_to_disk += saved.disk_bytes();
}

}  // namespace

bool Machine::is_elsewhere() const { return gpu && ops::find_gpus().count == 0; }

Footprint Footprint::of(const model::Architecture& model, const EngineOptions& options, const Demand& demand,
                        const Machine& machine, int64_t data_bytes) {
  comm::Imaginary group(machine.ranks);
  const Engine engine(model, options, group, Engine::kImaginary);
  const int threads = launch::threads_per_rank(machine.local_ranks);
  Footprint footprint{.program_on_host = program_bytes(model, options, demand, machine) + data_bytes,
                      .program_on_device = machine.gpu ? gpu_library_bytes(options.store, machine) : 0,
                      .offloaded_to_disk = engine.store.disk_bytes(),
                      .sampled_at_once = demand.answers.requests,
                      .holds_round = engine.store.holds_round(),
                      .traffic = engine.store.estimate_traffic(engine.visits_of_a_pass(), std::llround(demand.passes))};
  if (const model::SavedInputs* saved = engine.decoder.saved_inputs())
    add_saved_inputs(*saved, demand.tokens, model.config.hidden, footprint);
  auto& compute_memory = machine.gpu ? footprint.device : footprint.host;
  for (size_t i = 0; i < ops::kPurposes.size(); ++i) {
    footprint.host[i] += engine.arena.bytes(ops::kPurposes[i], ops::Place::kHost);
    compute_memory[i] += engine.arena.bytes(ops::kPurposes[i], ops::Place::kDevice);
  }
  if (machine.gpu) {
    footprint.temporaries_on_device =
        gpu_temporary_bytes(model, options) + demand.answers.gpu_scratch_bytes(model.config);
  } else {
    footprint.host[static_cast<size_t>(ops::Purpose::kWorkspace)] +=
        std::max(scratch_bytes(model, options.decoder, threads),
                 options.second ? scratch_bytes(options.second->architecture, options.decoder, threads) : 0);
  }
  if (demand.answers.requests > 0) {
    compute_memory[static_cast<size_t>(ops::Purpose::kCache)] +=
        demand.answers.bytes(model.config, options.decoder.compute);
  }

  const double per_thread = options.decoder.compute == ops::DType::kF32 && !options.decoder.int8 ? 100e9 : 200e9;
  const bool updates_on_gpu = machine.gpu && options.store.offload == shard::Offload::kNone;
  const Rates rates{machine.gpu ? 400e12 : per_thread * threads, updates_on_gpu ? 50e9 : kHostUpdatedWeights};
  const double own = own_seconds(model, options, demand, footprint.traffic, engine.store.owned_elements(), rates);
  footprint.seconds = machine.gpu ? gpu_step_seconds(gpu_network_seconds(footprint.traffic, options.store, machine),
                                                     own, options.store.overlap)
                                  : own + static_cast<double>(footprint.traffic.network_bytes) / kCpuNetworkBytes;
  return footprint;
}

void Footprint::add_replica(const shard::StoreOptions& store) {
  constexpr auto kTransfers = static_cast<size_t>(ops::Purpose::kTransfers);
  host[kTransfers] += quorum::buffer_bytes(store.offload != shard::Offload::kNone);
  if (store.on_gpu) device[kTransfers] += quorum::kDeviceBufferBytes;
}

int64_t Footprint::peak_host_bytes() const {
  return std::accumulate(host.begin(), host.end(), program_on_host + shadow_on_host);
}
int64_t Footprint::peak_device_bytes() const {
  return std::accumulate(device.begin(), device.end(), program_on_device + temporaries_on_device);
}

}  // namespace shardtune::planning
