#pragma once

#include <map>

#include "base/random.h"
#include "model/settings_file.h"
#include "optim/optimizer.h"
#include "shard/tree_sum.h"
#include "step/stepper.h"

namespace shardtune::testing {

using Tensors = std::map<std::string, std::vector<float>>;

inline std::span<float> floats(const ops::Matrix& vector) {
  return {vector.row<float>(0), static_cast<size_t>(vector.size())};
}

// Every rank of `group` calls it, and gets them all.
inline Tensors trained_weights(const shard::ShardedStore& store, ops::Kernels& kernels, comm::Group& group) {
  Tensors tensors;
  for (const shard::HeldWeights& held : store.trained_weights()) {
    const shard::StateRange& range = held.range;
    std::vector<float>& tensor = tensors[range.parameter->name];
    tensor.resize(std::max<size_t>(tensor.size(), range.first_element + range.count));
    const std::span values = std::span(tensor).subspan(range.first_element, range.count);
    // The last copy's, so that replicas which have drifted from rank 0's show.
    const int holder = group.size() - held.stride + held.first_rank;
    if (group.rank() == holder) store.read_state(range, ops::host_matrix(values), kernels);
  }
  for (auto& [name, tensor] : tensors) shard::tree_sum(group, std::span(tensor));
  return tensors;
}

inline Tensors trained_weights(const shard::ShardedStore& store, ops::Kernels& kernels) {
  comm::Alone alone;
  return trained_weights(store, kernels, alone);
}

inline double distance(const Tensors& first, const Tensors& second) {
  double squares = 0;
  for (const auto& [name, values] : first) {
    for (size_t i = 0; i < values.size(); ++i) squares += std::pow(values[i] - second.at(name).at(i), 2);
  }
  return std::sqrt(squares);
}

inline std::vector<int32_t> random_ids(uint64_t seed, int64_t count, int64_t vocabulary) {
  std::vector<int32_t> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = static_cast<int32_t>(RandomStream(seed).bits(i) % vocabulary);
  return ids;
}

struct TinySettings {
  int64_t vocabulary = 300;
  int64_t block_rows = 256;
  bool tied = true;
  bool lora = false;
  Json config = Json::object();  // Changes to a Llama's config.json.
  std::function<std::unique_ptr<ops::Kernels>()> make_kernels = ops::make_tuned_kernels;
  std::function<std::unique_ptr<comm::Group>(comm::Group&)> link;
  int64_t kept_ids = 1 << 20;
  bool recompute = false;
  step::Batching batching{64};
  shard::StoreOptions store{.optimizer_state = optim::optimizer_state({})};
  optim::Optimizer optimizer = optim::Optimizer::kAdamW;
  bool reduce_every_pass = false;  // A planted fault.
  bool dora = false;
  bool nf4 = false;
  bool int8 = false;
  bool opens_alike = false;  // The samples of `train`.
  step::Sharing sharing;
  int64_t recomputed_layers = INT64_MAX;
  int64_t tile_tokens = INT64_MAX;
  model::InputOffload::To inputs_to = model::InputOffload::To::kNowhere;
};

// One rank of a model with random weights, of which no size is a multiple of a block.
struct TinyModel {
  // Stands between the decoder and the store.
  struct Lender final : unit::UnitStore {
    Lender(shard::ShardedStore& real, bool faulty) : store(real), reduce_every_pass(faulty) {}
    void begin_pass(std::span<const unit::Visit> visits) override {
      if (reduce_every_pass) store.expect_last_pass();
      store.begin_pass(visits);
    }
    const unit::UnitView& acquire(int unit) override {
      view = store.acquire(unit);
      if (spoil) spoil(view);
      return view;
    }
    void release() override { store.release(); }
    void end_pass() override { store.end_pass(); }
    void begin_round() override { store.begin_round(); }
    void end_round() override { store.end_round(); }
    bool holds_round() const override { return store.holds_round(); }

    shard::ShardedStore& store;
    bool reduce_every_pass;
    std::function<void(unit::UnitView&)> spoil;
    unit::UnitView view;
  };

  static model::Architecture describe(const TinySettings& settings) {
    Json json = {
        {"model_type", "llama"},    {"vocab_size", settings.vocabulary}, {"tie_word_embeddings", settings.tied},
        {"hidden_size", 24},        {"intermediate_size", 40},           {"num_hidden_layers", 2},
        {"num_attention_heads", 4}, {"num_key_value_heads", 2},          {"rms_norm_eps", 1e-5},
        {"rope_theta", 1000}};
    json.update(settings.config);
    const model::Config config = model::Config::from({json, "the tiny model"});
    std::optional<model::Adapter> adapter;
    if (settings.lora) adapter = model::Adapter::from_options({.rank = 3, .alpha = 6, .dora = settings.dora}, config);
    if (adapter) adapter->quantised_base = settings.nf4;
    return {config, adapter, /*training=*/true, settings.block_rows};
  }

  static model::DecoderOptions room_for(const TinySettings& settings) {
    const int64_t tokens = std::max<int64_t>(settings.batching.micro_batch_tokens, 100);
    const int64_t pass = tokens * settings.batching.micro_batches;
    model::DecoderOptions options{settings.store.compute, tokens,       pass, pass, settings.recompute,
                                  settings.kept_ids,      settings.int8};
    options.shares_prefixes = static_cast<bool>(settings.sharing);
    options.recomputed_layers = settings.recomputed_layers;
    options.tile_tokens = settings.tile_tokens;
    options.input_offload = {settings.inputs_to, settings.store.offload_dir};
    return options;
  }

  TinyModel(const TinySettings& settings, comm::Group& group)
      : kernels(settings.make_kernels()),
        arena(*kernels),
        architecture(describe(settings)),
        store(architecture.units, settings.store, *kernels, arena, group),
        lender(store, settings.reduce_every_pass),
        decoder(architecture, room_for(settings), *kernels, arena, lender),
        stepper(decoder, store, objective, *kernels, group, settings.batching, settings.sharing) {
    store.load([](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
      const RandomStream random = RandomStream(3).at(parameter.name);
      for (float& value : floats(values)) value = 0.3F * random.normal(first++);
    });
  }

  std::unique_ptr<ops::Kernels> kernels;
  ops::Arena arena;
  model::Architecture architecture;
  shard::ShardedStore store;
  Lender lender;
  model::Decoder decoder;
  objective::TokenCrossEntropy objective;
  step::Stepper stepper;
};

}  // namespace shardtune::testing
