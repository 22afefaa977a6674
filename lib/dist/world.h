#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

namespace finetune {

// A process's place among the ranks, from the flags and from the variables of torchrun, Slurm, MPI or Kubeflow. An
// invalid value is a ConfigError.

class Monitor;

constexpr double kDefaultStallTimeout = 600;

// What the launcher hands to a worker, beside torchrun's RANK, WORLD_SIZE and so on.
constexpr const char* kReportVariable = "FINETUNE_REPORT_FD";      // a file for the worker's Outcome
constexpr const char* kListenerVariable = "FINETUNE_LISTENER_FD";  // rank 0's socket, bound already
constexpr const char* kRestartVariable = "FINETUNE_RESTART_COUNT";
constexpr const char* kRunVariable = "FINETUNE_RUN";

// An environment variable. Anything but a whole number is a ConfigError.
std::optional<int> integer_variable(const char* name);

// The flags. An unset value comes from the environment, else from a default.
struct LaunchOptions {
  std::optional<int> nproc;  // unset for `auto`
  std::optional<int> nnodes;
  std::optional<int> node_rank;
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  std::optional<int> max_restarts;
  double stall_timeout = kDefaultStallTimeout;  // seconds
};

// Where the ranks meet: at rank 0.
struct MasterAddress {
  std::string address = "127.0.0.1";
  int port = 0;              // 0: any free port
  bool agent_store = false;  // torchrun serves that port, and rank 0 posts the supervisor's port there
  std::string run;           // tells apart runs that might meet at one port
};

// One rank's place. The default is a world of one.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // on this machine
  int local_size = 1;
  int node = 0;
  std::optional<int> cores;  // the cores that a scheduler gave to this rank alone
  int restart_count = 0;     // above 0, the run resumes. Inside run_rank, equal on all ranks
  double stall_timeout = kDefaultStallTimeout;
  MasterAddress master;
  std::shared_ptr<Monitor> monitor;  // the connection to the supervisor, which run_rank opens

  bool single_machine() const { return local_size == size; }
  // Seconds that ranks wait for each other at the start, which includes the time to load the program.
  double join_timeout() const { return std::max(stall_timeout, 30.0); }
};

// The workers that this machine's launcher is to start.
struct Layout {
  int nproc = 1;
  int nnodes = 1;
  int node_rank = 0;
  int max_restarts = 0;
  double stall_timeout = kDefaultStallTimeout;
  MasterAddress master;

  int size() const { return nproc * nnodes; }
  bool needs_launcher() const { return size() > 1 || max_restarts > 0; }
};

// This process's place, if the process is already a rank: started by our launcher or by torchrun, or as one of several
// on a machine by srun or mpirun.
std::optional<World> given_world(const LaunchOptions& options);

// For a process that is not yet a rank. `auto_nproc` is what `auto` means here: the number of GPUs, or 1.
Layout plan_layout(const LaunchOptions& options, int auto_nproc);

}  // namespace finetune
