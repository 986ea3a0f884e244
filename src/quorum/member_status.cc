#include "quorum/member_status.h"

#include <fmt/format.h>

#include "base/json.h"
#include "base/user_secret.h"

namespace shardtune::quorum {
namespace {

constexpr int kProtocolVersion = 4;
// Every version keeps this key and the next two, so that replicas of different ones can tell who was first.
constexpr const char* kVersionKey = "shardtune_protocol";
constexpr const char* kStartedKey = "started_ms";
constexpr const char* kEstablishedKey = "veteran";
constexpr const char* kPeerServersKey = "peer_servers";
constexpr const char* kRequestIdKey = "request_id";
constexpr const char* kParticipantsKey = "participants";
constexpr const char* kShareKey = "share";

Json json_of(const Team& team) { return {{"name", team.name}, {"size", team.size}}; }
Team team_in(const Json& json) { return {json.at("name"), json.at("size")}; }

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

void read_details(const Json& json, const Secret& secret, MemberStatus& status) {
  for (const Json& peer_server : json.at(kPeerServersKey))
    status.peer_servers.push_back(comm::Address::parse(peer_server.get<std::string>()).value_or(comm::Address()));
  for (const Json& setting : Json::parse(secret.decrypt(json.at("settings").get<std::string>())))
    status.settings.push_back({setting.at(0), setting.at(1), setting.at(2)});
  status.map = json.at("map");
  status.weight = json.at("weight");
  status.share = json.at(kShareKey);
  status.request_id = json.at(kRequestIdKey);
  if (json.contains("lineage")) status.state = {json.at("step"), json.at("lineage")};
  status.saved_step = json.at("saved_step");
  status.participants = team_in(json.at(kParticipantsKey));
  status.link = team_in(json.at("link"));
}

}  // namespace

std::optional<MemberStatus> MemberStatus::of(const Member& member, const Secret& secret) {
  try {
    Json json = Json::parse(member.data);
    MemberStatus status{.id = member.id, .started_ms = json.at(kStartedKey), .established = json.at(kEstablishedKey)};
    if (const int version = json.at(kVersionKey); version != kProtocolVersion) {
      status.foreign = fmt::format("speaks version {} of the protocol, not {}; install the same shardtune everywhere",
                                   version, kProtocolVersion);
      return status;
    }
    const std::string proof = json.at("proof");
    json.erase("proof");
    if (secret.accepts(member.id + text_of(json), proof)) {
      read_details(json, secret, status);
    } else {
      status.foreign = fmt::format("has another {}; give every replica the same one", kSecretVariable);
    }
    return status;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::optional<double> MemberStatus::share_of(const Member& member) {
  const Json json = Json::parse(member.data, nullptr, /*allow_exceptions=*/false);
  const auto share = json.find(kShareKey);
  return share != json.end() && share->is_number() ? std::optional(share->get<double>()) : std::nullopt;
}

Member MemberStatus::as_member(const Secret& secret) const {
  Json json = {{kVersionKey, kProtocolVersion},
               {kStartedKey, started_ms},
               {kEstablishedKey, established},
               {kPeerServersKey, Json::array()},
               {kRequestIdKey, request_id},
               {"saved_step", saved_step},
               {"link", json_of(link)},
               {kParticipantsKey, json_of(participants)},
               {"map", map},
               {"weight", weight},
               {kShareKey, share}};
  for (const comm::Address& peer_server : peer_servers) json[kPeerServersKey].push_back(peer_server.text());
  // They include texts such as data.system, and whoever holds the lighthouse's port gets them.
  Json rows = Json::array();
  for (const auto& [key, value, is_digest] : settings) rows.push_back(Json::array({key, value, is_digest}));
  json["settings"] = secret.encrypt(text_of(rows));
  if (state) {
    json["step"] = state->step;
    json["lineage"] = state->lineage;
  }
  const std::string proof = secret.prove(id + text_of(json));
  json["proof"] = proof;
  return {.id = id,
          .address = peer_servers.front().url(),
          .store_address = peer_servers.front().text(),
          .step = state ? state->step : -1,
          .ranks = peer_servers.size(),
          .data = text_of(json)};
}

}  // namespace shardtune::quorum
