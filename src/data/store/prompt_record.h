#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/quantity.h"
#include "data/prompt.h"
#include "data/sample.h"

// A Prompt as a sample file stores it: a header, all but the place as CBOR, the place, and padding for the next tokens.
namespace shardtune::data {

struct PromptHeader {
  int64_t record_bytes() const {
    return round_up(int64_t{sizeof(PromptHeader)} + contents_bytes + place_bytes, alignof(TokenId));
  }

  uint32_t contents_bytes = 0;
  uint32_t place_bytes = 0;
};

std::string record_of(const Prompt& prompt);
Prompt prompt_in(std::string_view record);

// The CBOR, which stays the same if the row's file is moved.
std::string_view contents_of(std::string_view record);

}  // namespace shardtune::data
