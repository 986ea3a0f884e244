#include "shadow/inventory.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/json.h"

namespace shardtune::shadow {
namespace {

using UpdateWords = std::array<uint32_t, sizeof(optim::Update) / sizeof(uint32_t)>;
static_assert(sizeof(UpdateWords) == sizeof(optim::Update) && std::is_trivially_copyable_v<optim::Update>);

std::vector<Source> sources_of(const Version& version, std::span<const Inventory> inventories) {
  std::vector<Source> sources;
  for (const Inventory& inventory : inventories) {
    std::vector<Range> ranges;
    for (const Part& part : inventory.parts) {
      if (part.reaches(version)) ranges.push_back(part.range);
    }
    if (!ranges.empty()) sources.push_back({inventory.keeper, merged(std::move(ranges))});
  }
  return sources;
}

}  // namespace

// No rank commits a step until every copy has its whole gradient. So if any keeper has the record, an earlier state
// is no more complete than that one.
std::optional<Recovery> choose_recovery(std::span<const Inventory> inventories) {
  const auto recency = [](const Inventory& of) { return std::pair(of.epoch, of.commit ? of.commit->version.step : 0); };
  const auto newest = std::ranges::max_element(inventories, {}, recency);
  if (newest == inventories.end()) return std::nullopt;
  const std::optional<Commit>& commit = newest->commit;
  if (!commit || commit->version.step == 0) return std::nullopt;

  Recovery recovery{*commit, "", sources_of(commit->version, inventories)};
  if (recovery.sources.empty()) return std::nullopt;
  // The newest may be a newcomer, which has the record and nothing else.
  const Inventory& holder = *std::ranges::find(inventories, recovery.sources.front().keeper, &Inventory::keeper);
  recovery.run = holder.run;
  std::vector<Range> held;
  for (const Source& source : recovery.sources) held.insert(held.end(), source.ranges.begin(), source.ranges.end());
  if (!gaps_in({0, holder.elements}, std::move(held)).empty()) return std::nullopt;
  return recovery;
}

Json describe(const Version& version) { return Json::array({version.step, version.generation}); }

Version version_from(const Json& json) { return {json.at(0), json.at(1)}; }

Json describe(const Commit& commit) {
  UpdateWords words{};
  std::memcpy(words.data(), &commit.update, sizeof(words));
  return {{"version", describe(commit.version)}, {"update", words}, {"line", commit.line}};
}

Commit commit_from(const Json& json) {
  return {version_from(json.at("version")), std::bit_cast<optim::Update>(json.at("update").get<UpdateWords>()),
          json.at("line")};
}

Json describe(const std::vector<Range>& ranges) {
  Json json = Json::array();
  for (const Range& range : ranges) json.push_back(Json::array({range.first, range.count}));
  return json;
}

std::vector<Range> ranges_from(const Json& json) {
  std::vector<Range> ranges;
  for (const Json& range : json) ranges.push_back({range.at(0), range.at(1)});
  return ranges;
}

Json describe(const Inventory& inventory) {
  Json parts = Json::array();
  for (const Part& part : inventory.parts) {
    parts.push_back(Json::array(
        {part.range.first, part.range.count, describe(part.version), part.next ? describe(*part.next) : Json()}));
  }
  return {{"keeper", inventory.keeper},
          {"epoch", inventory.epoch},
          {"run", inventory.run},
          {"elements", inventory.elements},
          {"commit", inventory.commit ? describe(*inventory.commit) : Json()},
          {"parts", parts}};
}

Inventory inventory_from(const Json& json) {
  Inventory inventory{json.at("keeper"), json.at("epoch"), json.at("run"), json.at("elements")};
  if (!json.at("commit").is_null()) inventory.commit = commit_from(json.at("commit"));
  for (const Json& part : json.at("parts")) {
    inventory.parts.push_back({{part.at(0), part.at(1)}, version_from(part.at(2))});
    if (!part.at(3).is_null()) inventory.parts.back().next = version_from(part.at(3));
  }
  return inventory;
}

Json describe(const Recovery& recovery) {
  Json sources = Json::array();
  for (const Source& source : recovery.sources)
    sources.push_back({{"keeper", source.keeper}, {"ranges", describe(source.ranges)}});
  return {{"commit", describe(recovery.commit)}, {"run", recovery.run}, {"sources", sources}};
}

Recovery recovery_from(const Json& json) {
  Recovery recovery{commit_from(json.at("commit")), json.at("run")};
  for (const Json& source : json.at("sources"))
    recovery.sources.push_back({source.at("keeper"), ranges_from(source.at("ranges"))});
  return recovery;
}

}  // namespace shardtune::shadow
