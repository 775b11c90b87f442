#include "shoal/backend/launch.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <map>
#include <stdexcept>
#include <string>

namespace shoal {
namespace {

using Settings = std::map<std::string, std::string>;

Launch launch_from(const Settings& settings) {
  return read_launch([&](const std::string& name) {
    return settings.contains(name) ? std::optional(settings.at(name)) : std::nullopt;
  });
}

std::string complaint_about(const Settings& settings) {
  try {
    launch_from(settings);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

TEST(Launch, IsAWorldOfOneWithoutALauncher) {
  EXPECT_EQ(launch_from({}).size, 1);
  EXPECT_EQ(launch_from({{"RANK", ""}, {"MASTER_ADDR", "elsewhere"}}).launcher, "none");
}

TEST(Launch, TorchrunWinsOverTheSlurmJobAroundIt) {
  const Launch launch = launch_from({{"RANK", "5"},
                                     {"WORLD_SIZE", "8"},
                                     {"LOCAL_RANK", "1"},
                                     {"MASTER_ADDR", "head"},
                                     {"MASTER_PORT", "1234"},
                                     {"TORCHELASTIC_USE_AGENT_STORE", "True"},
                                     {"TORCHELASTIC_RESTART_COUNT", "2"},
                                     {"SLURM_PROCID", "1"},
                                     {"SLURM_NTASKS", "2"}});
  EXPECT_EQ(std::tie(launch.launcher, launch.rank, launch.size, launch.local_rank), std::tuple("torchrun", 5, 8, 1));
  EXPECT_EQ(std::tie(launch.store_host, launch.store_port, launch.attempt), std::tuple("head", 1234, 2));
  EXPECT_TRUE(launch.launcher_serves_store);
}

TEST(Launch, SlurmMeetsOnTheFirstNodeAtAPortOfItsStep) {
  Settings step{{"SLURM_PROCID", "3"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_NTASKS", "64"}, {"SLURM_JOB_ID", "77"}};
  for (const auto& [list, first] : Settings{{"alone", "alone"},
                                            {"node-a,node-b", "node-a"},
                                            {"n[07-09,12],spare", "n07"},
                                            {"rack[2,4]-n[3-5]x", "rack2-n3x"}}) {
    step["SLURM_STEP_NODELIST"] = list;
    EXPECT_EQ(launch_from(step).store_host, first);
  }
  const Launch launch = launch_from(step);
  EXPECT_EQ(launch.size, 4);
  step["SLURM_STEP_ID"] = "1";
  EXPECT_NE(launch_from(step).store_port, launch.store_port);
}

TEST(Launch, ASlurmBatchScriptIsAlone) {
  EXPECT_EQ(launch_from({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "64"}, {"SLURM_TASK_PID", "9"}}).size, 1);
}

TEST(Launch, WorldSizeAloneLeavesTheRankToTheLauncher) {
  Settings step{{"WORLD_SIZE", "4"}, {"SLURM_PROCID", "3"}, {"SLURM_STEP_NUM_TASKS", "4"}, {"MASTER_ADDR", "head"}};
  const Launch launch = launch_from(step);
  EXPECT_EQ(std::tie(launch.launcher, launch.rank, launch.size), std::tuple("slurm", 3, 4));
  step["WORLD_SIZE"] = "8";
  EXPECT_TRUE(complaint_about(step).starts_with("WORLD_SIZE is 8, but SLURM_STEP_NUM_TASKS is 4"));
  EXPECT_TRUE(
      complaint_about({{"WORLD_SIZE", "4"}, {"SLURM_PROCID", "0"}, {"SLURM_TASK_PID", "9"}}).starts_with("RANK"));
}

TEST(Launch, ASlurmShellIsAloneButNotTheStepsThatItStarts) {
  Settings shell{{"SLURM_PROCID", "0"},
                 {"SLURM_STEP_NUM_TASKS", "4"},
                 {"SLURM_STEP_ID", "0"},
                 {"SLURM_PTY_PORT", "44"},
                 {"MASTER_ADDR", "head"}};
  EXPECT_EQ(launch_from(shell).size, 1);
  shell["SLURM_STEP_ID"] = "1";
  EXPECT_EQ(launch_from(shell).size, 4);
  shell["SLURM_STEP_ID"] = "0";
  shell["SLURM_TASK_PID"] = std::to_string(getpid());
  EXPECT_EQ(launch_from(shell).size, 4) << "the task itself was not typed into a shell";
}

TEST(Launch, MpichsPortModeIsNeverAWorldOfOneByMistake) {
  Settings job{{"PMI_PORT", "no port"}, {"PMI_ID", "1"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}};
  EXPECT_TRUE(complaint_about(job).starts_with("PMI_PORT"));
  job["WORLD_SIZE"] = "2";
  const Launch launch = launch_from(job);
  EXPECT_EQ(std::tie(launch.rank, launch.size, launch.store_host), std::tuple(1, 2, "127.0.0.1"));
}

TEST(Launch, MpirunNeedsAnAddressOnlyAcrossMachines) {
  EXPECT_EQ(launch_from({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALNRANKS", "2"}}).store_host, "127.0.0.1");
  const Settings two_machines{
      {"OMPI_COMM_WORLD_RANK", "1"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  EXPECT_TRUE(complaint_about(two_machines).starts_with("MASTER_ADDR"));
}

TEST(Launch, ABadVariableIsNamed) {
  EXPECT_TRUE(complaint_about({{"RANK", "0"}}).starts_with("WORLD_SIZE"));
  EXPECT_TRUE(complaint_about({{"RANK", "2"}, {"WORLD_SIZE", "2"}}).starts_with("RANK"));
  EXPECT_TRUE(complaint_about({{"RANK", "0"}, {"WORLD_SIZE", "2x"}}).starts_with("WORLD_SIZE"));
  EXPECT_TRUE(complaint_about({{"RANK", "0"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "a"}, {"MASTER_PORT", "70000"}})
                  .starts_with("MASTER_PORT"));
}

}  // namespace
}  // namespace shoal
