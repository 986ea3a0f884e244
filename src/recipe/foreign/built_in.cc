#include "recipe/foreign/built_in.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <vector>

#include "base/spelling.h"

namespace shardtune::recipe::foreign {
namespace {

struct Model {
  std::string_view name;
  std::string_view hub_id;
  std::string_view twin;  // The model whose configs it takes, if torchtune has none for it.
};

constexpr auto kModels = std::to_array<Model>({
    {"gemma2/27B", "google/gemma-2-27b"},
    {"gemma2/2B", "google/gemma-2-2b"},
    {"gemma2/9B", "google/gemma-2-9b"},
    {"llama2/13B", "meta-llama/Llama-2-13b-hf"},
    {"llama2/70B", "meta-llama/Llama-2-70b-hf"},
    {"llama2/7B", "meta-llama/Llama-2-7b-hf"},
    {"llama3/70B", "meta-llama/Meta-Llama-3-70B-Instruct"},
    {"llama3/8B", "meta-llama/Meta-Llama-3-8B-Instruct"},
    {"llama3_1/405B", "meta-llama/Meta-Llama-3.1-405B-Instruct"},
    {"llama3_1/70B", "meta-llama/Meta-Llama-3.1-70B-Instruct"},
    {"llama3_1/8B", "meta-llama/Meta-Llama-3.1-8B-Instruct"},
    {"llama3_2/1B", "meta-llama/Llama-3.2-1B-Instruct"},
    {"llama3_2/3B", "meta-llama/Llama-3.2-3B-Instruct"},
    {"llama3_3/70B", "meta-llama/Llama-3.3-70B-Instruct"},
    {"mistral/7B", "mistralai/Mistral-7B-v0.1"},
    {"phi3/mini", "microsoft/Phi-3-mini-4k-instruct"},
    {"phi4/14B", "microsoft/phi-4"},
    {"qwen2/0.5B", "Qwen/Qwen2-0.5B-Instruct"},
    {"qwen2/1.5B", "Qwen/Qwen2-1.5B-Instruct"},
    {"qwen2/7B", "Qwen/Qwen2-7B-Instruct"},
    {"qwen2_5/0.5B", "Qwen/Qwen2.5-0.5B-Instruct"},
    {"qwen2_5/1.5B", "Qwen/Qwen2.5-1.5B-Instruct"},
    {"qwen2_5/14B", "Qwen/Qwen2.5-14B-Instruct"},
    {"qwen2_5/32B", "Qwen/Qwen2.5-32B-Instruct"},
    {"qwen2_5/3B", "Qwen/Qwen2.5-3B-Instruct"},
    {"qwen2_5/72B", "Qwen/Qwen2.5-72B-Instruct"},
    {"qwen2_5/7B", "Qwen/Qwen2.5-7B-Instruct"},
    {"qwen3/0.6B", "Qwen/Qwen3-0.6B", "qwen2_5/0.5B"},
    {"qwen3/1.7B", "Qwen/Qwen3-1.7B", "qwen2_5/1.5B"},
    {"qwen3/4B", "Qwen/Qwen3-4B", "qwen2_5/3B"},
    {"qwen3/8B", "Qwen/Qwen3-8B", "qwen2_5/7B"},
    {"qwen3/14B", "Qwen/Qwen3-14B", "qwen2_5/14B"},
    {"qwen3/32B", "Qwen/Qwen3-32B", "qwen2_5/32B"},
});

constexpr int kCleaned = 1;  // The cleaned Alpaca, not the first.
constexpr int kRecompute = 2;
constexpr int kOffload = 4;
constexpr int k8Bit = 8;
constexpr int kHoldsOut = 16;
constexpr int kHead = 32;

// The numbers are those of torchtune's config of the same name.
struct Config {
  bool has(std::string_view word) const { return name.find(word) != std::string_view::npos; }
  bool has(int trait) const { return (traits & trait) != 0; }
  std::string family() const { return name.substr(0, name.find('/')); }
  // A distillation's is named as in qwen2/1.5_to_0.5B_KD_lora_distributed.
  size_t size_start() const { return teacher.empty() ? name.find('/') + 1 : name.find("_to_") + 4; }
  size_t size_end() const { return name.find('_', size_start()); }
  std::string model() const { return family() + "/" + name.substr(size_start(), size_end() - size_start()); }
  std::string method() const { return name.substr(size_end() + 1); }
  std::string recipe() const {
    const char* const ranks = has("single_device") || has("low_memory") ? "single_device" : "distributed";
    if (!teacher.empty()) return fmt::format("knowledge_distillation_{}", ranks);
    return fmt::format("{}_{}_{}", rank > 0 ? "lora" : "full", has("dpo") ? "dpo" : "finetune", ranks);
  }

  std::string name;
  int batch;
  int accumulation;
  std::string_view rate;
  int warmup;  // 0 for a constant rate.
  int traits;
  int rank = 0;
  int alpha = 0;
  std::string_view teacher;
};

std::vector<Config> torchtunes_configs() {
  return {
      {"gemma2/27B_full", 1, 1, "2e-5", 0, kRecompute},
      {"gemma2/27B_lora", 4, 1, "2e-5", 10, kRecompute, 64, 128},
      {"gemma2/27B_lora_single_device", 2, 8, "5e-5", 10, kRecompute, 8, 16},
      {"gemma2/27B_qlora_single_device", 4, 8, "2e-5", 10, kRecompute, 64, 128},
      {"gemma2/2B_full", 2, 1, "2e-5", 0, kRecompute},
      {"gemma2/2B_lora", 4, 1, "2e-5", 10, kRecompute, 64, 128},
      {"gemma2/2B_lora_single_device", 8, 8, "2e-5", 10, kRecompute, 64, 128},
      {"gemma2/2B_qlora_single_device", 4, 8, "2e-5", 10, kRecompute, 64, 128},
      {"gemma2/9B_full", 1, 1, "2e-5", 0, kRecompute},
      {"gemma2/9B_lora", 4, 1, "2e-5", 10, kRecompute, 64, 128},
      {"gemma2/9B_lora_single_device", 8, 8, "5e-5", 10, kRecompute, 8, 16},
      {"gemma2/9B_qlora_single_device", 4, 8, "2e-5", 10, kRecompute, 64, 128},
      {"llama2/13B_full", 2, 1, "2e-5", 0, kRecompute},
      {"llama2/13B_lora", 2, 8, "2e-4", 100, kCleaned | kHead, 8, 16},
      {"llama2/13B_qlora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama2/70B_lora", 2, 1, "3e-4", 100, kRecompute, 16, 32},
      {"llama2/70B_qlora", 2, 1, "3e-4", 100, kRecompute, 16, 32},
      {"llama2/7B_full", 2, 1, "2e-5", 0, kCleaned | kRecompute | kHoldsOut},
      {"llama2/7B_full_low_memory", 2, 1, "1e-5", 100, kRecompute},
      {"llama2/7B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"llama2/7B_lora_dpo", 4, 8, "5e-4", 100, kRecompute, 8, 16},
      {"llama2/7B_lora_dpo_single_device", 4, 8, "5e-4", 100, kRecompute, 8, 16},
      {"llama2/7B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama2/7B_qlora", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama2/7B_qlora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3/70B_full", 2, 1, "2e-5", 0, kRecompute | kOffload},
      {"llama3/70B_lora", 2, 1, "3e-4", 100, kRecompute, 16, 32},
      {"llama3/8B_dora", 2, 1, "3e-4", 100, kCleaned, 8, 16},
      {"llama3/8B_dora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3/8B_full", 2, 1, "2e-5", 0, kRecompute},
      {"llama3/8B_full_single_device", 2, 1, "1e-5", 100, kRecompute | k8Bit},
      {"llama3/8B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"llama3/8B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3/8B_qdora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3/8B_qlora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3_1/405B_qlora", 1, 8, "3e-4", 100, kRecompute, 16, 32},
      {"llama3_1/70B_full", 2, 1, "2e-5", 0, kRecompute | kOffload},
      {"llama3_1/70B_lora", 2, 1, "3e-4", 100, kRecompute, 16, 32},
      {"llama3_1/8B_full", 2, 1, "2e-5", 0, kRecompute},
      {"llama3_1/8B_full_dpo", 4, 8, "2e-5", 20, kRecompute},
      {"llama3_1/8B_full_single_device", 2, 1, "2e-5", 0, kRecompute | k8Bit},
      {"llama3_1/8B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"llama3_1/8B_lora_dpo", 4, 8, "5e-4", 100, kRecompute, 8, 16},
      {"llama3_1/8B_lora_dpo_single_device", 4, 8, "5e-4", 100, kRecompute, 8, 16},
      {"llama3_1/8B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3_1/8B_qlora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"llama3_2/1B_full", 4, 8, "2e-5", 0, 0},
      {"llama3_2/1B_full_single_device", 4, 1, "2e-5", 0, k8Bit},
      {"llama3_2/1B_lora", 4, 8, "3e-4", 100, kCleaned | kHoldsOut, 64, 128},
      {"llama3_2/1B_lora_single_device", 4, 8, "3e-4", 100, kCleaned, 64, 128},
      {"llama3_2/1B_qlora_single_device", 4, 8, "3e-4", 100, kCleaned, 64, 128},
      {"llama3_2/3B_full", 4, 8, "2e-5", 0, kRecompute},
      {"llama3_2/3B_full_single_device", 4, 1, "2e-5", 0, kRecompute | k8Bit},
      {"llama3_2/3B_lora", 4, 8, "3e-4", 100, kCleaned, 64, 128},
      {"llama3_2/3B_lora_single_device", 4, 8, "3e-4", 100, kCleaned | kRecompute, 64, 128},
      {"llama3_2/3B_qlora_single_device", 4, 8, "3e-4", 100, kCleaned | kRecompute, 64, 128},
      {"llama3_2/8B_to_1B_KD_lora_distributed", 4, 8, "3e-4", 100, kCleaned, 64, 128, "llama3_1/8B"},
      {"llama3_2/8B_to_1B_KD_lora_single_device", 4, 8, "3e-4", 100, kCleaned, 64, 128, "llama3_1/8B"},
      {"llama3_3/70B_full", 2, 1, "2e-5", 0, kRecompute | kOffload},
      {"llama3_3/70B_lora", 2, 1, "3e-4", 100, kRecompute, 16, 32},
      {"llama3_3/70B_qlora", 2, 1, "3e-4", 100, kRecompute, 16, 32},
      {"mistral/7B_full", 2, 1, "5e-6", 0, kRecompute},
      {"mistral/7B_full_low_memory", 2, 1, "5e-6", 0, kRecompute},
      {"mistral/7B_lora", 4, 1, "2e-5", 100, kRecompute | kHead, 64, 16},
      {"mistral/7B_lora_single_device", 4, 8, "2e-5", 100, kRecompute | kHead, 64, 16},
      {"mistral/7B_qlora_single_device", 4, 8, "2e-5", 100, kRecompute, 64, 16},
      {"phi3/mini_full", 2, 8, "5e-6", 0, kCleaned | kRecompute},
      {"phi3/mini_full_low_memory", 2, 1, "5e-6", 0, kCleaned | kRecompute},
      {"phi3/mini_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"phi3/mini_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"phi3/mini_qlora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"phi4/14B_full", 2, 8, "5e-6", 0, kCleaned | kRecompute},
      {"phi4/14B_full_low_memory", 2, 1, "5e-6", 0, kCleaned | kRecompute},
      {"phi4/14B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"phi4/14B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"phi4/14B_qlora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"qwen2/0.5B_full", 2, 8, "2e-5", 0, kCleaned | kHoldsOut},
      {"qwen2/0.5B_full_single_device", 2, 8, "2e-5", 0, kCleaned | kRecompute},
      {"qwen2/0.5B_lora", 4, 8, "2e-3", 100, kCleaned | kRecompute, 32, 64},
      {"qwen2/0.5B_lora_single_device", 4, 8, "2e-3", 100, kCleaned | kRecompute, 32, 64},
      {"qwen2/1.5_to_0.5B_KD_lora_distributed", 8, 8, "3e-4", 100, kCleaned, 32, 64, "qwen2/1.5B"},
      {"qwen2/1.5_to_0.5B_KD_lora_single_device", 8, 8, "3e-4", 100, kCleaned, 32, 64, "qwen2/1.5B"},
      {"qwen2/1.5B_full", 2, 1, "2e-5", 0, kCleaned},
      {"qwen2/1.5B_full_single_device", 2, 1, "2e-5", 0, kCleaned | kRecompute},
      {"qwen2/1.5B_lora", 2, 8, "2e-5", 100, kCleaned | kRecompute, 32, 64},
      {"qwen2/1.5B_lora_single_device", 2, 8, "2e-3", 100, kCleaned | kRecompute, 32, 64},
      {"qwen2/7B_full", 2, 8, "5e-6", 0, kCleaned | kRecompute},
      {"qwen2/7B_full_single_device", 2, 1, "5e-6", 0, kCleaned | kRecompute},
      {"qwen2/7B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"qwen2/7B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"qwen2_5/0.5B_full", 2, 8, "2e-5", 0, kCleaned},
      {"qwen2_5/0.5B_full_single_device", 2, 8, "2e-5", 0, kCleaned},
      {"qwen2_5/0.5B_lora", 2, 8, "2e-3", 100, kCleaned, 32, 64},
      {"qwen2_5/0.5B_lora_single_device", 2, 8, "2e-3", 100, kCleaned, 32, 64},
      {"qwen2_5/1.5B_full", 2, 1, "2e-5", 0, kCleaned | kRecompute},
      {"qwen2_5/1.5B_full_single_device", 4, 1, "2e-5", 0, kCleaned | kRecompute},
      {"qwen2_5/1.5B_lora", 2, 8, "2e-5", 100, kCleaned, 32, 64},
      {"qwen2_5/1.5B_lora_single_device", 2, 8, "2e-3", 100, kCleaned, 32, 64},
      {"qwen2_5/14B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"qwen2_5/32B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"qwen2_5/3B_full", 2, 8, "5e-6", 0, kCleaned | kRecompute},
      {"qwen2_5/3B_full_single_device", 2, 1, "5e-6", 0, kCleaned | kRecompute},
      {"qwen2_5/3B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"qwen2_5/3B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
      {"qwen2_5/72B_lora", 2, 1, "3e-4", 100, kRecompute, 8, 16},
      {"qwen2_5/7B_full", 2, 8, "5e-6", 0, kCleaned | kRecompute},
      {"qwen2_5/7B_full_single_device", 2, 1, "5e-6", 0, kCleaned | kRecompute},
      {"qwen2_5/7B_lora", 2, 8, "3e-4", 100, kCleaned, 8, 16},
      {"qwen2_5/7B_lora_single_device", 2, 8, "3e-4", 100, kCleaned | kRecompute, 8, 16},
  };
}

std::vector<Config> all_configs() {
  std::vector<Config> configs = torchtunes_configs();
  for (Config config : torchtunes_configs()) {
    const auto* model = std::ranges::find(kModels, config.model(), &Model::twin);
    if (model == kModels.end()) continue;
    config.name = fmt::format("{}_{}", model->name, config.method());
    configs.push_back(std::move(config));
  }
  return configs;
}

// As in qwen2_0_5B.
std::string model_label(std::string label) {
  std::ranges::replace(label, '/', '_');
  std::ranges::replace(label, '.', '_');
  return label;
}

std::string builder_of(std::string model) {
  std::ranges::replace(model, 'B', 'b');
  return model_label(std::move(model));
}

std::string_view hub_id_of(std::string_view model) { return std::ranges::find(kModels, model, &Model::name)->hub_id; }

std::string download_folder(std::string_view id) { return fmt::format("/tmp{}", id.substr(id.find('/'))); }

std::string teacher_sections(const Config& config) {
  if (config.teacher.empty()) return "";
  const std::string_view id = hub_id_of(config.teacher);
  return fmt::format(
      "# Get the teacher too:\n#   shardtune download {0} --output-dir {1}\n"
      "teacher_model:\n  _component_: torchtune.models.{2}.{3}\n"
      "teacher_checkpointer:\n  _component_: torchtune.training.FullModelHFCheckpointer\n  checkpoint_dir: {1}\n"
      "kd_loss:\n  _component_: torchtune.modules.loss.ForwardKLLoss\nkd_ratio: 0.5\n\n",
      id, download_folder(id), config.teacher.substr(0, config.teacher.find('/')),
      builder_of(std::string(config.teacher)));
}

std::string model_section(const Config& config) {
  const std::string builder = builder_of(config.model());
  const char* const kind = config.rank == 0 ? "" : config.has("qlora") || config.has("qdora") ? "qlora_" : "lora_";
  std::string text = fmt::format("model:\n  _component_: torchtune.models.{}.{}{}\n", config.family(), kind, builder);
  if (config.rank == 0) return text;
  return text +
         fmt::format(
             "  lora_attn_modules: [q_proj, v_proj, output_proj]\n  apply_lora_to_mlp: true\n"
             "  apply_lora_to_output: {}\n  lora_rank: {}\n  lora_alpha: {}\n  lora_dropout: 0.0\n  use_dora: {}\n",
             config.has(kHead), config.rank, config.alpha, config.has("dora"));
}

std::string data_sections(const Config& config) {
  const std::string family = config.has("llama3") ? "llama3" : config.has("gemma") ? "gemma" : config.family();
  const char* const rows = config.has("dpo")      ? "stack_exchange_paired"
                           : config.has(kCleaned) ? "alpaca_cleaned"
                                                  : "alpaca";
  std::string text = fmt::format(
      "tokenizer:  # Its files are those in checkpoint_dir.\n"
      "  _component_: torchtune.models.{0}.{0}{1}_tokenizer\n  max_seq_len: {2}\n\n"
      "dataset:  # For a file of your own, add `source: json` and `data_files: FILE`.\n"
      "  _component_: torchtune.datasets.{3}_dataset\n",
      family, family == "phi3" ? "_mini" : "", config.has("dpo") ? "1024" : "null", rows);
  if (!config.has(kHoldsOut)) return text;
  return text + fmt::format(
                    "  split: train[:95%]\ndataset_val:\n  _component_: torchtune.datasets.{}_dataset\n"
                    "  split: train[95%:]\nrun_val_every_n_steps: null\n",
                    rows);
}

std::string update_sections(const Config& config) {
  std::string text = fmt::format("optimizer:\n  _component_: {}\n  lr: {}\n  weight_decay: {}\n",
                                 config.has(k8Bit) ? "bitsandbytes.optim.AdamW8bit" : "torch.optim.AdamW", config.rate,
                                 config.has("dpo") ? 0.05 : 0.01);
  if (config.warmup > 0) {
    text += fmt::format(
        "lr_scheduler:\n  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup\n"
        "  num_warmup_steps: {}\n",
        config.warmup);
  }
  if (!config.has("dpo")) return text + "loss:\n  _component_: torchtune.modules.loss.LinearCrossEntropyLoss\n";
  return text +
         fmt::format("loss:\n  _component_: torchtune.rlhf.loss.DPOLoss\n  beta: {}\n", config.rank > 0 ? 0.1 : 0.05);
}

constexpr std::string_view kText = R"(# Get the model, and train:
#   shardtune download {id} --output-dir {folder}
#   shardtune run {ranks}{recipe} --config {name}

output_dir: /tmp/torchtune/{label}/{method}
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: {folder}
  output_dir: ${{output_dir}}

{model}
{teacher}{data}
{update}clip_grad_norm: null

# A step has batch_size x gradient_accumulation_steps samples for each rank.
batch_size: {batch}
gradient_accumulation_steps: {accumulation}
epochs: 1
max_steps_per_epoch: {steps}
shuffle: true
seed: 0

device: cuda
dtype: bf16
enable_activation_checkpointing: {recompute}
{offload})";

}  // namespace

std::optional<std::string> built_in_config(std::string_view name) {
  const std::vector<Config> configs = all_configs();
  const auto config = std::ranges::find(configs, name, &Config::name);
  if (config == configs.end()) return std::nullopt;
  const std::string_view id = hub_id_of(config->model());
  using fmt::arg;
  return fmt::format(
      kText, arg("id", id), arg("folder", download_folder(id)), arg("teacher", teacher_sections(*config)),
      arg("name", name), arg("ranks", config->recipe().ends_with("distributed") ? "--nproc_per_node 2 " : ""),
      arg("recipe", config->recipe()), arg("label", model_label(config->model())), arg("method", config->method()),
      arg("model", model_section(*config)), arg("data", data_sections(*config)),
      arg("update", update_sections(*config)), arg("batch", config->batch), arg("accumulation", config->accumulation),
      arg("steps", config->has("dpo") ? "1000" : "null"), arg("recompute", config->has(kRecompute)),
      arg("offload", config->has(kOffload) ? "fsdp_cpu_offload: true\n" : ""));
}

std::string list_built_in_configs() {
  std::vector<std::string> lines;
  for (const Config& config : all_configs()) lines.push_back(fmt::format("{:38}{}\n", config.recipe(), config.name));
  std::ranges::sort(lines);
  std::string text = fmt::format("{:38}CONFIG\n", "RECIPE");
  for (const std::string& line : lines) text += line;
  return text;
}

std::string nearest_built_in_config(std::string_view name) {
  std::vector<std::string> names;
  for (const Config& config : all_configs()) names.emplace_back(config.name);
  return nearest_word(name.substr(0, 100), names);
}

}  // namespace shardtune::recipe::foreign
