#include "data/store/prompt_record.h"

#include <cstring>
#include <utility>

namespace shardtune::data {
namespace {

PromptHeader header_of(std::string_view record) {
  PromptHeader header;
  std::memcpy(&header, record.data(), sizeof(header));
  return header;
}

}  // namespace

std::string record_of(const Prompt& prompt) {
  std::string record(sizeof(PromptHeader), '\0');
  Json::to_cbor(
      Json::array({prompt.prompt, prompt.expected, prompt.row, prompt.continues, prompt.alternatives, prompt.decimals}),
      record);
  const PromptHeader header{static_cast<uint32_t>(record.size() - sizeof(PromptHeader)),
                            static_cast<uint32_t>(prompt.place.size())};
  std::memcpy(record.data(), &header, sizeof(header));
  record += prompt.place;
  record.resize(header.record_bytes());
  return record;
}

std::string_view contents_of(std::string_view record) {
  return record.substr(sizeof(PromptHeader), header_of(record).contents_bytes);
}

Prompt prompt_in(std::string_view record) {
  const PromptHeader header = header_of(record);
  Json parts = Json::from_cbor(contents_of(record));
  return {.prompt = std::move(parts[0]),
          .expected = parts[1].get<std::string>(),
          .row = std::move(parts[2]),
          .place = std::string(record.substr(sizeof(header) + header.contents_bytes, header.place_bytes)),
          .continues = parts[3].get<bool>(),
          .alternatives = parts[4].get<std::vector<std::string>>(),
          .decimals = parts[5].get<Decimals>()};
}

}  // namespace shardtune::data
