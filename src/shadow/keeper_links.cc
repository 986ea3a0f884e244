#include "shadow/keeper_links.h"

#include <algorithm>

#include "base/json.h"
#include "comm/admission.h"

namespace shardtune::shadow {
namespace {

uint64_t draw_generation(comm::Group& group) {
  constexpr int kDigits = 16;
  return std::stoull(group.broadcast(comm::random_token()).substr(0, kDigits), nullptr, kDigits) | 1U;
}

// The clock orders two generations that had no keeper in common.
int64_t epoch_after(int64_t last, comm::Group& group) {
  const auto now = std::chrono::duration_cast<comm::Duration>(std::chrono::system_clock::now().time_since_epoch());
  return std::max(last + 1, group.gather(int64_t{now.count()}).front());
}

}  // namespace

KeeperLinks::KeeperLinks(const KeeperAddress& address, const std::function<std::string()>& own_address,
                         const Schema& schema, const std::optional<Commit>& adopted, comm::Group& group,
                         const std::atomic<bool>& is_cancelled)
    : rank_(group.rank()),
      patience_{address.longest_silence, &is_cancelled},
      generation_(draw_generation(group)),
      greeting_(Greeting::exchange(address, generation_, group, &is_cancelled)),
      epoch_(epoch_after(greeting_.epoch, group)) {
  std::string own;
  try {
    if (greeting_.speaks_for_host) own = adopt(own_address, schema, adopted).dump();
  } catch (const ChannelLost& error) {
    greeting_.channel.reset();
    greeting_.failure = error.what();
  }
  for (const std::string& text : group.gather_texts(own)) {
    const Json contact = text.empty() ? Json() : Json::parse(text);
    if (contact.is_null()) continue;
    contacts_[contact.at("keeper")] = {{contact.at("address"), contact.at("port")}, contact.at("token")};
  }
}

// Returns how other hosts reach the keeper, if there are any.
Json KeeperLinks::adopt(const std::function<std::string()>& own_address, const Schema& schema,
                        const std::optional<Commit>& adopted) {
  Json request = {{"epoch", epoch_}, {"schema", schema.text()}};
  if (adopted) request["commit"] = describe(*adopted);
  to_own().ask(Request::kAdopt, request);
  if (greeting_.keepers.size() == 1) return {};
  Json contact = {{"keeper", greeting_.keeper}, {"address", own_address()}};
  contact.update(to_own().ask(Request::kListen, contact));
  return contact;
}

Channel& KeeperLinks::to(const std::string& keeper) {
  if (keeper == greeting_.keeper) {
    if (!greeting_.channel) throw ChannelLost("{}", greeting_.failure.empty() ? "there is none" : greeting_.failure);
    return *greeting_.channel;
  }
  if (const auto open = channels_.find(keeper); open != channels_.end()) return open->second;
  const auto contact = contacts_.find(keeper);
  if (contact == contacts_.end()) throw ChannelLost("it has ended");
  Channel channel = Channel::dial(contact->second.address, contact->second.token, patience_);
  say_hello(channel, generation_, rank_);
  return channels_.emplace(keeper, std::move(channel)).first->second;
}

Channel& KeeperLinks::to_shadow() {
  const std::vector<std::string>& keepers = greeting_.keepers;
  if (keepers.empty()) return to_own();
  const auto own = std::ranges::find(keepers, greeting_.keeper) - keepers.begin();
  return to(keepers[(own + 1) % std::ssize(keepers)]);
}

}  // namespace shardtune::shadow
