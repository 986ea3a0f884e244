#pragma once

#include <functional>
#include <string>
#include <string_view>

// A job takes over its process: it catches signals, and cannot fork ranks once a kernel has run. So in someone else's
// program each gets a process of its own.
namespace shardtune::api {

using Sender = std::function<void(std::string_view)>;

// Both may be empty, and run on the calling thread.
struct Listeners {
  Sender on_piece;
  std::function<bool()> should_stop;
};

// Returns what `work` returns in a forked process. What it sends meanwhile goes to `on_piece`. Its failure is thrown as
// one of the public errors. The process gets SIGTERM if `should_stop` says so, a listener throws or the caller dies.
std::string call_isolated(const std::function<std::string(const Sender&)>& work, const Listeners& listeners = {});

}  // namespace shardtune::api
