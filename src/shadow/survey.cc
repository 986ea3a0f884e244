#include "shadow/survey.h"

#include <unistd.h>

#include <algorithm>

#include "base/json.h"
#include "base/log.h"

namespace shardtune::shadow {
namespace {

constexpr uint64_t kBetweenGenerations = 0;

}  // namespace

Json describe_folder(const fs::path& folder) {
  return std::vector<uint8_t>(folder.native().begin(), folder.native().end());
}

Json say_hello(Channel& channel, uint64_t generation, int rank) {
  return channel.ask(Request::kHello, {{"generation", generation}, {"rank", rank}});
}

Greeting Greeting::exchange(const KeeperAddress& address, uint64_t generation, comm::Group& group,
                            const std::atomic<bool>* is_cancelled) {
  Greeting greeting;
  try {
    if (!address.name.empty()) {
      Channel channel = Channel::dial(address.name, {address.longest_silence, is_cancelled});
      const Json reply = say_hello(channel, generation, group.rank());
      greeting = {.channel = std::move(channel),
                  .keeper = reply.at("keeper"),
                  .process = reply.at("process"),
                  .bytes_in_memory = reply.at("bytes"),
                  .epoch = reply.at("epoch")};
    }
  } catch (const ChannelLost& error) {
    greeting.failure = error.what();
  }
  greeting.keeper_of_rank = group.gather_texts(greeting.keeper);
  for (int rank = 0; const std::string& name : greeting.keeper_of_rank) {
    const bool is_new = !name.empty() && std::ranges::count(greeting.keepers, name) == 0;
    if (is_new) greeting.keepers.push_back(name);
    if (rank++ == group.rank()) greeting.speaks_for_host = is_new;
  }
  greeting.epoch = std::ranges::max(group.gather(greeting.epoch));
  return greeting;
}

Survey survey_keepers(const KeeperAddress& address, comm::Group& group) {
  Greeting greeting = Greeting::exchange(address, kBetweenGenerations, group);
  if (!greeting.failure.empty()) log::warn("this host has no keeper for the shadows: {}", greeting.failure);
  Survey survey{.address = address,
                .has_keepers = !greeting.keepers.empty(),
                .has_history = greeting.epoch > 0,
                .kept_bytes = greeting.bytes_in_memory};
  const std::vector<std::string>& keepers = greeting.keepers;
  if (const auto own = std::ranges::find(keepers, greeting.keeper); own != keepers.end()) {
    survey.ranks_here = std::ranges::count(greeting.keeper_of_rank, *own);
    survey.ranks_kept = std::ranges::count(greeting.keeper_of_rank, own == keepers.begin() ? keepers.back() : own[-1]);
  }
  if (!survey.has_history) return survey;
  std::string own;
  try {
    if (greeting.channel && greeting.speaks_for_host) own = greeting.channel->ask(Request::kSurvey, {}).dump();
  } catch (const ChannelLost&) {
    survey.kept_bytes = 0;
  }
  std::vector<Inventory> inventories;
  for (const std::string& text : group.collect(own)) {
    if (!text.empty()) inventories.push_back(inventory_from(Json::parse(text)));
  }
  survey.recovery = choose_recovery(inventories);
  return survey;
}

std::string move_shadows_to_disk(const KeeperAddress& address, const fs::path& folder, comm::Group& group) {
  Greeting greeting = Greeting::exchange(address, kBetweenGenerations, group);
  std::string failure;
  try {
    if (greeting.channel && greeting.speaks_for_host && !folder.empty())
      greeting.channel->ask(Request::kToDisk, {{"folder", describe_folder(folder)}});
  } catch (const ChannelLost& error) {
    failure = error.what();
  }
  return std::ranges::max(group.gather_texts(failure));
}

void end_keeper(const KeeperAddress& address) {
  if (address.name.empty()) return;
  try {
    Channel channel = Channel::dial(address.name, {address.longest_silence});
    say_hello(channel, kBetweenGenerations, /*rank=*/getpid());
    channel.ask(Request::kEnd, {});
  } catch (const ChannelLost&) {
    // Another rank has ended it.
    return;
  }
}

}  // namespace shardtune::shadow
