#include "shadow/survey.h"

#include <algorithm>

#include "base/json.h"
#include "base/log.h"

namespace shardtune::shadow {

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
  for (int rank = 0; const std::string& name : group.gather_texts(greeting.keeper)) {
    const bool is_new = !name.empty() && std::ranges::count(greeting.keepers, name) == 0;
    if (is_new) greeting.keepers.push_back(name);
    if (rank++ == group.rank()) greeting.speaks_for_host = is_new;
  }
  greeting.epoch = std::ranges::max(group.gather(greeting.epoch));
  return greeting;
}

Survey survey_keepers(const KeeperAddress& address, comm::Group& group) {
  constexpr uint64_t kBetweenGenerations = 0;
  Greeting greeting = Greeting::exchange(address, kBetweenGenerations, group);
  if (!greeting.failure.empty()) log::warn("this host has no keeper for the shadows: {}", greeting.failure);
  Survey survey{.address = address,
                .has_keepers = !greeting.keepers.empty(),
                .has_history = greeting.epoch > 0,
                .kept_bytes = greeting.bytes_in_memory};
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

}  // namespace shardtune::shadow
