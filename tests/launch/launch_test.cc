#include "launch/launch.h"

#include <cstdlib>
#include <map>

#include "support/support.h"

namespace shardtune::launch {
namespace {

using shardtune::testing::input_error_of;
using ::testing::HasSubstr;
using Variables = std::map<std::string, std::string>;

// What a process finds that has only these variables.
Launch detect_in(const Variables& variables, const LaunchFlags& flags = {}) {
  clearenv();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  return Launch::detect(flags);
}

Variables slurm_task(Variables changes = {}) {
  changes.insert({{"SLURM_JOB_ID", "120345"},
                  {"SLURM_STEP_ID", "0"},
                  {"SLURM_PROCID", "4"},
                  {"SLURM_NTASKS", "5"},
                  {"SLURM_NODEID", "2"},
                  {"SLURM_TASKS_PER_NODE", "2(x2),1"},
                  {"SLURM_JOB_NODELIST", "n[07-09]"}});
  return changes;
}

TEST(Launch, ReadsSlurmLists) {
  EXPECT_EQ(first_slurm_host("solo"), "solo");
  EXPECT_EQ(first_slurm_host("a,b"), "a");
  EXPECT_EQ(first_slurm_host("n[07-09,12],m1"), "n07");
  EXPECT_EQ(first_slurm_host("rack[1,2]-n[3-4]x"), "rack1-n3x");
  EXPECT_EQ(slurm_tasks_on_node("2(x3),1", 2), 2);
  EXPECT_EQ(slurm_tasks_on_node("2(x3),1", 3), 1);
  EXPECT_EQ(slurm_tasks_on_node("2(x3),1", 4), 0);
}

TEST(Launch, ASlurmTaskMeetsAtTheFirstHostOnItsJobsPort) {
  const Launch launch = detect_in(slurm_task());
  EXPECT_EQ(launch.first_rank, 4);
  EXPECT_EQ(launch.ranks, 5);
  EXPECT_EQ(launch.local_ranks, 1);
  EXPECT_EQ(launch.rendezvous.host, "n07");
  EXPECT_EQ(launch.rendezvous.port, 20345);
  EXPECT_FALSE(launch.rendezvous.single_host);
}

TEST(Launch, ASlurmStepMayBeSmallerThanItsJob) {
  const Launch launch = detect_in(slurm_task({{"SLURM_PROCID", "1"},
                                              {"SLURM_NODEID", "0"},
                                              {"SLURM_STEP_NUM_TASKS", "2"},
                                              {"SLURM_STEP_TASKS_PER_NODE", "2"},
                                              {"SLURM_STEP_NODELIST", "n08"}}));
  EXPECT_EQ(launch.ranks, 2);
  EXPECT_TRUE(launch.rendezvous.single_host);
  EXPECT_EQ(launch.rendezvous.host, comm::kLoopback);
}

TEST(Launch, ABatchScriptOrInteractiveShellIsAlone) {
  EXPECT_EQ(detect_in(slurm_task({{"SLURM_STEP_ID", ""}, {"ENVIRONMENT", "BATCH"}})).ranks, 1);
  EXPECT_EQ(detect_in(slurm_task({{"SLURM_STEP_ID", "4294967290"}})).ranks, 1);
}

TEST(Launch, FlagsComeFirstAndThenTheInnermostLauncher) {
  const Variables both =
      slurm_task({{"RANK", "1"}, {"WORLD_SIZE", "8"}, {"LOCAL_WORLD_SIZE", "4"}, {"MASTER_ADDR", "head"}});
  EXPECT_EQ(detect_in(both).ranks, 8);
  EXPECT_EQ(detect_in(both).rendezvous.host, "head");
  EXPECT_EQ(detect_in(both, {.ranks_per_host = 3}).ranks, 3);
}

TEST(Launch, HostsThatMeetOnLoopbackAreOne) {
  const Launch launch = detect_in({}, {.hosts = 2, .host_index = 1, .master_address = "localhost"});
  EXPECT_TRUE(launch.rendezvous.single_host);
  EXPECT_EQ(launch.local_ranks, 2);
}

TEST(Launch, OnlyHostsThatRestartTheRunThemselvesHaveSeats) {
  LaunchFlags flags{.ranks_per_host = 3, .hosts = 4, .host_index = 1, .master_address = "head"};
  EXPECT_FALSE(detect_in({}, flags).seat);
  flags.max_restarts = 1;
  flags.fewest_ranks = flags.fewest_hosts = 2;
  Launch launch = detect_in({}, flags);
  EXPECT_EQ(launch.seat.value_or(Seat()).fewest_hosts, 2);
  for (int losses = 0; losses < 2; ++losses) launch.shrink(1);
  EXPECT_EQ(launch.own_ranks, 2);

  const Launch worker = detect_in({{"RANK", "0"}, {"WORLD_SIZE", "1"}, {"TORCHELASTIC_MAX_RESTARTS", "1"}});
  EXPECT_TRUE(worker.is_restarted());
  EXPECT_FALSE(worker.seat);
}

TEST(Launch, NamesWhatIsWrong) {
  const auto error_of = [](const Variables& variables, const LaunchFlags& flags = {}) {
    return input_error_of([&] { detect_in(variables, flags); });
  };
  EXPECT_THAT(error_of({}, {.hosts = 2}), HasSubstr("--master-addr"));
  EXPECT_THAT(error_of({}, {.hosts = 2, .host_index = 2}), HasSubstr("below --nnodes"));
  EXPECT_THAT(error_of({}, {.hosts = 2, .fewest_hosts = 3, .master_address = "a"}), HasSubstr("MIN from 1 to MAX"));
  EXPECT_THAT(error_of({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), HasSubstr("rank 2 of 2"));
  EXPECT_THAT(error_of({{"RANK", "one"}, {"WORLD_SIZE", "2"}}), HasSubstr("RANK is \"one\""));
  EXPECT_THAT(error_of({{"OMPI_COMM_WORLD_SIZE", "2"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}}),
              HasSubstr("--master-addr"));
  EXPECT_THAT(error_of(slurm_task({{"MASTER_PORT", "70000"}})), HasSubstr("MASTER_PORT is 70000"));
}

}  // namespace
}  // namespace shardtune::launch
