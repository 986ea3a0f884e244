#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

// Where one process's time goes. Costs one test of a flag until it is asked for.
namespace shardtune::profile {

enum class Kind : uint8_t {
  kStep,      // Holds other spans, and is in the trace alone.
  kKernel,    // Arithmetic.
  kPeers,     // Blocked on other ranks.
  kDisk,      // Reading or writing a file.
  kHandover,  // Blocked on a background thread. Counts as whatever those threads were doing meanwhile.
};

struct Event {
  std::string_view name;
  Kind kind;
  int thread;    // 0 called `start`.
  double begin;  // In seconds since `start`.
  double seconds;
};

struct KernelTotal {
  int64_t calls = 0;
  double seconds = 0;
  double operations = 0;  // Multiplications and additions, where the kernel counts them.
};

// Of the thread that called `start`.
struct Totals {
  std::map<std::string_view, KernelTotal> kernels;
  double on_peers = 0;
  double on_disk = 0;
  double on_background = 0;  // While the background threads converted and summed.
};

// Processes that are forked afterwards inherit the request.
void request();
bool requested();

// Forgets everything, and records from now on if that was requested.
void start();

// The totals since the last call, and the events since `start` as far as they fit a fixed number.
Totals take_totals();
std::vector<Event> stop();

// Times its own life. `name` must be a literal. Spans inside another one are part of it, unless that is a step.
class Span {
 public:
  Span(std::string_view name, Kind kind, double operations = 0);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span();

 private:
  std::string_view name_;
  Kind kind_;
  double operations_;
  double begin_ = -1;  // Unless it is recorded.
  std::array<double, 2> background_at_begin_{};
};

}  // namespace shardtune::profile
