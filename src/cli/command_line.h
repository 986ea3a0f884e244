#pragma once

// The command line: parses the arguments, calls the layers below, and prints what they return.
namespace shardtune::cli {

// Runs the verb that the arguments name. Returns 0, 2 for input that the user must correct, or 1 for a stopped run or
// any failure.
int run(int argc, const char* const* argv) noexcept;

}  // namespace shardtune::cli
