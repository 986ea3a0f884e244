#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/address.h"
#include "infer/decoding.h"
#include "infer/inference.h"

// The verb `serve`, and what the studio shares with it: the HTTP server, its guard and OpenAI's API.
namespace shardtune::serve {

struct Options {
  comm::Address bind{"127.0.0.1", 8000};
  std::vector<std::string> host_names;           // By which clients may call it, beside the usual ones.
  std::string name;                              // Of the model, in requests.
  infer::Decoding decoding{.max_tokens = 2048};  // For what a request leaves out.
  int64_t batch = infer::kUsualBatch;
};

// Answers requests until a signal ends the process. `on_ready` gets the address once the weights are read. Throws
// InputError.
void serve_model(const infer::ModelInUse& model, const Options& options,
                 const std::function<void(const std::string& url)>& on_ready);

}  // namespace shardtune::serve
