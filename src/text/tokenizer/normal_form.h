#pragma once

#include "text/tokenizer/tracked_text.h"

namespace shardtune::text::tokenizer {

// NFD, NFC (composed), NFKD (compatible) or NFKC (both).
struct NormalForm {
  bool composed = false;
  bool compatible = false;
};

// Characters that are joined or reordered share their origins.
void apply_normal_form(NormalForm form, TrackedText& text);

}  // namespace shardtune::text::tokenizer
