#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "base/file.h"
#include "recipe/report_options.h"
#include "report/delivery.h"

// Sends a run's settings and curves to the trackers in report.to. Each tracker has a process of its own, which reads
// the run's logs. The training loop knows nothing of it, and so cannot be held up.
namespace shardtune::report {

class Reporter {
 public:
  // Forks, so it must come before any kernel runs.
  Reporter(const recipe::ReportOptions& options, bool has_local_replicas);

  // Once the run has claimed its folder and rewound its logs. Any process that was forked since may call it, and only
  // the first call counts.
  void follow(const fs::path& folder, Start start) const;

  // Calls `train`, tells the trackers how that ended, and gives them a short while for the last steps.
  fs::path report(const std::function<fs::path()>& train);

 private:
  struct Sender {
    Sender(const std::string& tracker, const recipe::ReportOptions& options, const RunNews& news);

    std::string title;
    ForkedProcess process;
  };

  void finish(Ending ending);

  std::shared_ptr<RunNews[]> news_;
  std::list<Sender> senders_;
};

}  // namespace shardtune::report
