#pragma once

#include <vector>

#include "unit/unit.h"

namespace shardtune::unit {

// A store's units from `first_unit` on, numbered from 0, for a second model that lies there. Two models that share a
// store also share its buffers, and the one order of its collectives.
class ShiftedStore final : public UnitStore {
 public:
  ShiftedStore(UnitStore& whole, int first_unit) : whole_(whole), first_unit_(first_unit) {}

  void begin_pass(std::span<const Visit> visits) override {
    visits_ = shifted(visits);
    whole_.begin_pass(visits_);
  }

  const UnitView& acquire(int unit) override { return whole_.acquire(first_unit_ + unit); }
  void release() override { whole_.release(); }
  void end_pass() override { whole_.end_pass(); }

  // A second model is never sampled.
  void begin_round() override { expect(false, "no round of a second model"); }
  void end_round() override {}
  bool holds_round() const override { return false; }

  // As the whole store numbers them.
  std::vector<Visit> shifted(std::span<const Visit> visits) const {
    std::vector<Visit> all(visits.begin(), visits.end());
    for (Visit& visit : all) visit.unit += first_unit_;
    return all;
  }

 private:
  UnitStore& whole_;
  int first_unit_;
  std::vector<Visit> visits_;
};

}  // namespace shardtune::unit
