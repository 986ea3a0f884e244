#include "base/json.h"
#include "launch/roll.h"

// Standings and decisions as they travel.
namespace shardtune::launch {
namespace {

Json json_of(const comm::Address& address) { return Json::array({address.host, address.port}); }

comm::Address address_from(const Json& json) { return {json.at(0), json.at(1)}; }

Json json_of(const Host& host) {
  return Json::array({host.index, host.name, host.token, host.address, host.port, host.ranks});
}

Host host_from(const Json& json) { return {json.at(0), json.at(1), json.at(2), json.at(3), json.at(4), json.at(5)}; }

Json json_of(const Roll& roll) {
  Json hosts = Json::array();
  for (const Host& host : roll.hosts) hosts.push_back(json_of(host));
  return {{"generation", roll.generation},    {"hosts", hosts},      {"meeting", json_of(roll.meeting)},
          {"restarts", roll.restarts},        {"cause", roll.cause}, {"newcomers", roll.newcomers},
          {"ranks_before", roll.ranks_before}};
}

Roll roll_from(const Json& json) {
  Roll roll{.generation = json.at("generation"),
            .meeting = address_from(json.at("meeting")),
            .restarts = json.at("restarts"),
            .cause = json.at("cause"),
            .newcomers = json.at("newcomers").get<std::set<int>>(),
            .ranks_before = json.at("ranks_before")};
  for (const Json& host : json.at("hosts")) roll.hosts.push_back(host_from(host));
  return roll;
}

// An error may quote bytes that are not UTF-8.
std::string dump_leniently(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace

std::string Standing::to_text() const {
  return dump_leniently({{"host", json_of(host)},
                         {"state", state},
                         {"error", error},
                         {"last", json_of(last)},
                         {"meeting", json_of(meeting)},
                         {"flags", flags}});
}

std::optional<Standing> Standing::parse(const std::string& text) {
  try {
    const Json json = Json::parse(text);
    return Standing{host_from(json.at("host")), json.at("state").get<State>(),    json.at("error"),
                    roll_from(json.at("last")), address_from(json.at("meeting")), json.at("flags")};
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::string Decision::to_text() const {
  return dump_leniently({{"kind", kind}, {"roll", json_of(roll)}, {"text", text}});
}

std::optional<Decision> Decision::parse(const std::string& text) {
  try {
    const Json json = Json::parse(text);
    return Decision{json.at("kind").get<Kind>(), roll_from(json.at("roll")), json.at("text")};
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace shardtune::launch
