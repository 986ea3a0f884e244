#pragma once

#include "serve/fields.h"
#include "serve/http.h"

// The words of HTTP, which the studio shares with `serve` and uses throughout.
namespace shardtune::studio {

using serve::Abandoned;
using serve::field_of;
using serve::flag_field;
using serve::Handler;
using serve::integer_field;
using serve::number_field;
using serve::object_field;
using serve::Refusal;
using serve::refuse_field;
using serve::refuse_other_fields;
using serve::Request;
using serve::Response;
using serve::Server;
using serve::Sink;
using serve::Status;
using serve::text_field;
using serve::text_or_null;
using serve::to_text;

}  // namespace shardtune::studio
