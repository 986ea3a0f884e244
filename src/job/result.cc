#include "job/result.h"

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "job/result_settings.h"

namespace shardtune::job {
namespace {

using ops::DType;

weights::TensorFiles start_folder(const PreparedRun& run, DType type, const fs::path& folder) {
  const model::Architecture& model = run.files.architecture;
  fs::remove_all(folder);
  create_folder(folder);
  write_result_settings({run.inputs.recipe, run.inputs.settings.source, run.inputs.format}, model, type, folder);
  std::vector<weights::TensorInfo> tensors = trained_tensors(model, type);
  for (const unit::Parameter* frozen : frozen_in_result(model)) {
    tensors.push_back({frozen->name, weights::type_name(type), frozen->shape});
  }
  const unit::Parameter& embedding = model.units[model.embedding.front().unit].parameters.front();
  if (const std::string name = second_name(model, embedding.name); !name.empty()) {
    tensors.push_back({name, weights::type_name(type), embedding.shape});
  }
  return model.adapter ? weights::TensorFiles::create_file(folder / model::kAdapterWeightsFile, tensors)
                       : weights::TensorFiles::create_model(folder, tensors);
}

// Calls write(parameter, first element, values in fp32) for each tile of what the result holds and no step changed.
void stream_frozen(const ModelFiles& files, ops::Kernels& kernels, const shard::TileCallback& write) {
  constexpr int64_t kTile = 1 << 20;
  std::vector<float> stored;
  std::vector<float> widened;
  for (const unit::Parameter* parameter : frozen_in_result(files.architecture)) {
    const int64_t elements = weights::TensorInfo{.shape = parameter->shape}.elements();
    for (int64_t first = 0; first < elements; first += kTile) {
      stored.resize(std::min(kTile, elements - first));
      widened.resize(stored.size());
      const ops::Matrix as_stored =
          shard::as_vector(ops::host_matrix(std::span(stored)), parameter->stored, std::ssize(stored));
      files.weights.read(*parameter, first, as_stored);
      kernels.copy(as_stored, ops::host_matrix(std::span(widened)));
      write(*parameter, first, ops::host_matrix(std::span(widened)));
    }
  }
}

// How much of what training changed is lost by saving in a narrow type, judged by the start of each tile.
class RoundingLoss {
 public:
  RoundingLoss(const model::StartingWeights& start, ops::Kernels& kernels) : start_(start), kernels_(kernels) {}

  void add(const unit::Parameter& parameter, int64_t first, const ops::Matrix& trained, const ops::Matrix& rounded) {
    const int64_t count = std::min(trained.cols, kSampled);
    std::array<float, kSampled> stored;
    std::array<float, kSampled> before;
    std::array<float, kSampled> saved;
    const ops::Matrix as_stored = shard::as_vector(ops::host_matrix(std::span<float>(stored)), parameter.stored, count);
    start_.read(parameter, first, as_stored);
    kernels_.copy(as_stored, ops::host_matrix(std::span<float>(before).first(count)));
    kernels_.copy(rounded.col_range(0, count), ops::host_matrix(std::span<float>(saved).first(count)));
    for (int64_t i = 0; i < count; ++i) {
      learnt_ += std::pow(trained.row<float>(0)[i] - before[i], 2);
      lost_ += std::pow(trained.row<float>(0)[i] - saved[i], 2);
    }
  }

  void warn_if_large(DType type) const {
    if (learnt_ == 0 || lost_ < 0.25 * learnt_) return;
    log::warn(
        "rounding to {} moved the weights by {:.0f}% of what training did, so the saved model may score worse than the "
        "run's log; train.save_dtype=fp32 keeps it all",
        ops::name_of(type), 100 * std::sqrt(lost_ / learnt_));
  }

 private:
  static constexpr int64_t kSampled = 4096;

  const model::StartingWeights& start_;
  ops::Kernels& kernels_;
  double learnt_ = 0;
  double lost_ = 0;
};

// The result of fewer steps goes only once the new one is whole, and stays if someone has added to it.
void replace_folder(const fs::path& staged, const fs::path& folder) {
  if (!fs::exists(folder)) return publish_folder(staged, folder);
  std::string earlier = folder.string() + ".earlier";
  for (int number = 2; fs::exists(earlier); ++number) earlier = fmt::format("{}.earlier-{}", folder.string(), number);
  fs::rename(folder, earlier);
  publish_folder(staged, folder);
  const auto is_replaced = [&](const fs::directory_entry& entry) {
    return fs::exists(folder / entry.path().filename());
  };
  if (std::ranges::all_of(fs::directory_iterator(earlier), is_replaced)) {
    fs::remove_all(earlier);
  } else {
    log::info("kept the earlier result as {}, since it has files that no run wrote", earlier);
  }
}

void check_finite(const unit::Parameter& parameter, const ops::Matrix& values, DType type) {
  // Just under these, a value still rounds to the type's largest.
  const float limit = type == DType::kF16 ? 65520.0F : type == DType::kBF16 ? 0x1.ffp127F : INFINITY;
  const std::span all(values.row<float>(0), values.cols);
  if (std::ranges::all_of(all, [&](float value) { return std::abs(value) < limit; })) return;
  throw RunError("{} has values that are not finite in {}, so nothing was saved; lower optimizer.lr", parameter.name,
                 ops::name_of(type));
}

}  // namespace

void check_result_can_be_described(const TrainingInputs& inputs) {
  generation_config({inputs.recipe, inputs.settings.source, inputs.format});
}

void save_result(const PreparedRun& run, Engine& engine, comm::Group& group) {
  if (group.rank() != 0) {
    engine.store.stream_trained({});
    return;
  }
  const fs::path folder = run.result();
  const fs::path staged = folder.string() + ".partial";
  const DType type = save_type(run.recipe, run.files.architecture);
  try {
    const weights::TensorFiles files = start_folder(run, type, staged);
    RoundingLoss rounding(run.files.weights, *engine.kernels);
    std::vector<std::byte> memory;
    const auto write = [&](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
      check_finite(parameter, values, type);
      memory.resize(values.cols * bytes_of(type));
      const ops::Matrix rounded{memory.data(), type, ops::Place::kHost, 1, values.cols, values.cols};
      engine.kernels->copy(values, rounded);
      files.write(parameter.name, first, rounded);
      const std::string also = second_name(run.files.architecture, parameter.name);
      if (!also.empty()) files.write(also, first, rounded);
      if (type != DType::kF32 && parameter.trained) rounding.add(parameter, first, values, rounded);
    };
    engine.store.stream_trained(write);
    stream_frozen(run.files, *engine.kernels, write);
    replace_folder(staged, folder);
    rounding.warn_if_large(type);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(staged, ignored);
    throw;
  }
}

}  // namespace shardtune::job
