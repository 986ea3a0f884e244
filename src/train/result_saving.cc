#include "train/result_saving.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <random>

#include "base/log.h"
#include "checkpoint/screening.h"
#include "export/rounding.h"
#include "run/result_settings.h"
#include "run/result_tensors.h"
#include "train/result_routes.h"

namespace shardtune::training {
namespace {

using ops::DType;
using ops::Matrix;

// The same for processes that reach the file through one kernel and one mount. 0 if this one cannot write to it.
uint64_t host_that_reaches(const fs::path& file) {
  struct stat status{};
  if (access(file.c_str(), W_OK) != 0 || stat(file.c_str(), &status) != 0) return 0;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return std::hash<std::string>()(fmt::format("{} {} {}", name.data(), boot, status.st_dev)) | 1;
}

// A rank may have no folder of that name, or one of its own, so rank 0 puts a file with a new name in it.
ResultHosts find_hosts(comm::Group& group, const fs::path& folder) {
  std::random_device random;
  const std::string name = fmt::format(".probe-{:08x}{:08x}", random(), random());
  if (group.rank() == 0) write_file_atomically(folder / name, "");
  std::vector<uint64_t> hosts = group.gather(host_that_reaches(folder / group.broadcast(name)));
  if (group.rank() == 0) fs::remove(folder / name);
  // If the folder has just been renamed, rank 0 finds that out as it opens its files.
  hosts.front() |= 1;
  return ResultHosts(hosts);
}

void check_finite(const unit::Parameter& parameter, std::span<const float> values, DType type) {
  // Just under these, a value still rounds to the type's largest.
  const float limit = type == DType::kF16 ? 65520.0F : type == DType::kBF16 ? 0x1.ffp127F : INFINITY;
  if (std::ranges::all_of(values, [&](float value) { return std::abs(value) < limit; })) return;
  throw RunError("{} has values that are not finite in {}, so nothing was saved; lower optimizer.lr", parameter.name,
                 ops::name_of(type));
}

// One rank's share of writing the tensors into a folder that rank 0 has just made.
class ResultShare {
 public:
  ResultShare(const PreparedRun& run, planning::Engine& engine, comm::Group& group, const fs::path& folder)
      : run_(run),
        engine_(engine),
        group_(group),
        hosts_(find_hosts(group, folder)),
        files_(run.files, run.plan.save_type) {
    attempt([&] {
      if (group.rank() == 0) files_.output().write_index(folder);
      for (int file = 0; file < files_.output().file_count(); ++file) {
        if (std::ranges::count(hosts_.writers_of(file), group.rank()) > 0) files_.output().open(folder, file);
      }
    });
  }

  // Every rank makes these calls in the same order.
  void write_trained() {
    ResultRoutes routes(hosts_, group_.rank());
    for (const auto& [range, first_rank, stride] : engine_.store.trained_weights())
      add_tiles(routes, *range.parameter, {range.first_element, range.count}, {first_rank, stride});
    deliver(routes, [&](const ResultTile& tile, const Matrix& values) {
      engine_.store.read_state({tile.parameter, 0, tile.first_element, tile.count}, values, *engine_.kernels);
    });
  }

  void write_trained_from(const fs::path& folder) {
    checkpoint::with_screening(group_, /*threads=*/1, [&](const checkpoint::Screening& screening) {
      checkpoint::Checkpoint::open(folder, /*threads=*/1, screening);
    });
    std::optional<checkpoint::SavedState> state;
    deliver(routes_for_all_to_read(/*trained=*/true), [&](const ResultTile& tile, const Matrix& values) {
      attempt([&] {
        if (!state) state.emplace(folder, checkpoint::SavedState::kOpenFilesOfARank);
        state->read_weights(*tile.parameter, tile.first_element, values);
      });
    });
  }

  void write_frozen() {
    const model::StartingWeights& base = run_.files.weights;
    const bool has_other_parts = !files_.other_parts().empty();
    if (!has_other_parts && run::frozen_in_result(run_.files.architecture).empty()) return;
    if (std::ranges::count(group_.gather(char{base.overwritten().has_value()}), 1) == 0)
      return write_frozen_from_files();
    if (!has_other_parts && run_.plan.engine.store.offload != shard::Offload::kDisk) return write_frozen_from_memory();
    attempt([] {
      throw RunError("the base's weights were overwritten, so no result was saved; restore them, and run again");
    });
  }

  // Returns why this rank's share is not whole on disk, or nothing.
  std::string finish() {
    attempt([&] { files_.output().sync(); });
    return failure_;
  }

 private:
  // A rank that fails goes on with its transfers, so that all can end together and leave nothing behind.
  template <typename Work>
  void attempt(const Work& work) {
    try {
      if (failure_.empty()) work();
    } catch (const RunError& error) {
      failure_ = error.what();
    }
  }

  void add_tiles(ResultRoutes& routes, const unit::Parameter& parameter, shard::Range elements,
                 ResultRoutes::Readers readers) {
    const model::StoredForm& form = files_.form_of(parameter.name);
    const DType type = files_.type_of(parameter.name);
    const auto add_piece = [&](const std::string& name, int64_t /*first*/, int64_t offset, int64_t count) {
      shard::for_each_range(count, shard::kTileElements, [&](shard::Range tile) {
        routes.add({&parameter, elements.first + offset + tile.first, tile.count, type}, files_.output().file_of(name),
                   readers, /*one_writer=*/form.experts_last > 0);
      });
    };
    form.for_each_piece(elements.first, elements.count, add_piece);
  }

  ResultRoutes routes_for_all_to_read(bool trained) {
    ResultRoutes routes(hosts_, group_.rank());
    for (const unit::Unit& unit : run_.files.architecture.units) {
      for (const unit::Parameter& parameter : unit.parameters) {
        if (parameter.trained == trained && files_.has(parameter.name))
          add_tiles(routes, parameter, {parameter.first_element(), parameter.size()}, {});
      }
    }
    return routes;
  }

  // `read` gives a tile in fp32.
  void deliver(const ResultRoutes& routes, const ResultRoutes::Handler& read) {
    std::vector<float> values;
    const auto read_and_round = [&](const ResultTile& tile, const Matrix& rounded) {
      values.resize(tile.count);
      read(tile, ops::host_matrix(std::span(values)));
      attempt([&] { round(tile, values, rounded); });
    };
    routes.deliver(group_, read_and_round, [&](const ResultTile& tile, const Matrix& rounded) {
      attempt([&] { files_.write(tile.parameter->name, tile.first_element, rounded); });
    });
  }

  // Changes `values`.
  void round(const ResultTile& tile, std::span<float> values, const Matrix& rounded) const {
    const unit::Parameter& parameter = *tile.parameter;
    if (parameter.trained) {
      run::to_result_units(parameter.name, run_.plan.objective, values);
      // By the files' names, as an export rounds them.
      const auto round_piece = [&](const std::string& name, int64_t first, int64_t offset, int64_t count) {
        exporting::StochasticRounding(name, tile.type).apply(first, values.subspan(offset, count));
      };
      files_.form_of(parameter.name).for_each_piece(tile.first_element, tile.count, round_piece);
    }
    check_finite(parameter, values, tile.type);
    engine_.kernels->copy(ops::host_matrix(values), rounded);
  }

  void write_frozen_from_files() {
    std::vector<float> memory;
    deliver(routes_for_all_to_read(/*trained=*/false), [&](const ResultTile& tile, const Matrix& values) {
      memory.resize(tile.count);
      const Matrix stored = shard::as_vector(ops::host_matrix(std::span(memory)), tile.parameter->stored, tile.count);
      attempt([&] { run_.files.weights.read(*tile.parameter, tile.first_element, stored); });
      engine_.kernels->copy(stored, values);
    });
    for (size_t index = 0; index < files_.other_parts().size(); ++index) {
      const std::vector<int>& writers = hosts_.writers_of(files_.output().file_of(files_.other_parts()[index].name));
      if (writers[index % writers.size()] == group_.rank())
        attempt([&] { files_.copy_other_part(index, *engine_.kernels); });
    }
  }

  // As the model computed with them, which may be narrower than their files had them.
  void write_frozen_from_memory() {
    const std::vector<unit::Unit>& units = run_.files.architecture.units;
    std::map<const unit::Parameter*, std::vector<ResultTile>> own;
    for (const ResultTile& tile : routes_for_all_to_read(/*trained=*/false).own_tiles())
      own[tile.parameter].push_back(tile);
    std::vector<unit::Visit> visits(units.size());
    for (int index = 0; unit::Visit& visit : visits) visit.unit = index++;
    std::vector<float> values;
    std::vector<float> memory;
    engine_.store.begin_pass(visits);
    for (const unit::Visit& visit : visits) {
      const unit::UnitView& view = engine_.store.acquire(visit.unit);
      for (size_t slot = 0; const unit::Parameter& parameter : units[visit.unit].parameters) {
        const Matrix weight = view.parameters[slot++].weight.flat();
        for (const ResultTile& tile : own[&parameter]) {
          values.resize(tile.count);
          memory.resize(tile.count);
          engine_.kernels->copy(weight.col_range(tile.first_element - parameter.first_element(), tile.count),
                                ops::host_matrix(std::span(values)));
          const Matrix rounded = shard::as_vector(ops::host_matrix(std::span(memory)), tile.type, tile.count);
          attempt([&] {
            round(tile, values, rounded);
            files_.write(parameter.name, tile.first_element, rounded);
          });
        }
      }
      engine_.store.release();
    }
    engine_.store.end_pass();
  }

  const PreparedRun& run_;
  planning::Engine& engine_;
  comm::Group& group_;
  ResultHosts hosts_;
  run::ResultWriter files_;
  std::string failure_;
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

// Returns the first failure of any rank, or nothing, once all have closed their files.
std::string write_tensors(const PreparedRun& run, planning::Engine& engine, comm::Group& group, const fs::path& folder,
                          const std::optional<fs::path>& checkpoint) {
  std::optional<ResultShare> share(std::in_place, run, engine, group, folder);
  checkpoint ? share->write_trained_from(*checkpoint) : share->write_trained();
  share->write_frozen();
  const std::string own = share->finish();
  share.reset();
  const std::vector<char> failed = group.gather(char{!own.empty()});
  const auto first = std::ranges::find(failed, 1);
  return first == failed.end() ? "" : group.broadcast(own, static_cast<int>(first - failed.begin()));
}

}  // namespace

// No step's loss has seen the weights that the last one left. A few tokens show whether they blew up: some from the
// data, and some from all over the vocabulary, since an embedding that overflows a norm hides what comes after it.
void check_last_update(const PreparedRun& run, planning::Engine& engine) {
  constexpr size_t kTokens = 16;
  const std::span<const int32_t> ids = run.data.train[0].input_ids;
  const std::span<const int32_t> start = ids.first(std::min(ids.size(), kTokens));
  std::vector<int32_t> spread(start.size());
  for (size_t i = 0; i < spread.size(); ++i) {
    spread[i] = static_cast<int32_t>(i * run.files.architecture.config.vocabulary / spread.size());
  }
  std::vector<unit::Sample> probes = {{{start, start}}, {{spread, spread}}};
  if (run.plan.objective.has_head()) probes = {{{.ids = start}}, {{.ids = spread}}};
  if (std::ranges::all_of(engine.stepper.score(probes), [](double score) { return std::isfinite(score); })) return;
  throw RunError(
      "the loss is not finite after the last step, so no result was saved; lower optimizer.lr, and choose a new "
      "output");
}

void save_result(const PreparedRun& run, planning::Engine& engine, comm::Group& group, OutputWatch& output,
                 const std::optional<fs::path>& checkpoint) {
  const bool leads = group.rank() == 0;
  const auto staged = [&] { return run.result_in(output.path()) += ".partial"; };
  const auto clear_away = [&] {
    if (std::error_code ignored; leads && !output.has_moved()) fs::remove_all(staged(), ignored);
  };
  try {
    if (leads) {
      fs::remove_all(staged());
      create_folder(staged());
      run.result_settings.write(staged());
    }
    if (const std::string failure = write_tensors(run, engine, group, staged(), checkpoint); !failure.empty()) {
      clear_away();
      // A rank that left earlier would have the launcher kill rank 0 before it has tidied up.
      group.barrier();
      throw RunError("{}", failure);
    }
    output.follow();
    if (leads) replace_folder(staged(), run.result_in(output.path()));
  } catch (...) {
    clear_away();
    throw;
  }
}

}  // namespace shardtune::training
