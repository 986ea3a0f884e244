#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/directory.h"
#include "run/run_folder.h"

namespace shardtune::run {

// A run that a new one must be a continuation of: the one in its output folder, or one that wrote a checkpoint.
struct Predecessor {
  static Predecessor of(const fs::path& checkpoint_folder, const checkpoint::Manifest& manifest);

  // Throws InputError, naming the difference. `now` has the digest of the new run's data, and its classes. `weights` is
  // null until they are open.
  void check_continued_by(const planning::Training& training, const Fingerprint& now, const WeightsAtHand* weights,
                          const RunFolder& folder) const;

  std::string place;
  Fingerprint fingerprint;
  bool is_checkpoint = false;
  int64_t step = 0;  // Of a checkpoint.
};

// `checkpoint.resume`, or auto if the folder's run began from that very checkpoint and has saved since: the same
// command again must continue the run, not rewind it.
std::string resume_in_effect(const recipe::Recipe& recipe, const RunFolder& folder,
                             const checkpoint::Directory& checkpoints);

std::vector<Predecessor> find_predecessors(const std::string& resume, const RunFolder& folder);

// The checkpoint to continue from, checked in full. A `screening` serves only for the run's own, since each host may
// have a copy of one that is named.
std::optional<checkpoint::Checkpoint> choose_checkpoint(const std::string& resume, checkpoint::Directory& checkpoints,
                                                        int threads, const checkpoint::Screening& screening);

// What `auto` chose when the run began holds on any machine and day.
recipe::Recipe with_earlier_choices(recipe::Recipe recipe, const Fingerprint& earlier);

// What a fingerprint records as `automatic`. Resuming from the run's own recipe.yaml does not shorten the list.
std::vector<std::string> automatic_keys(const recipe::Recipe& given, std::span<const Predecessor> predecessors);

}  // namespace shardtune::run
