#pragma once

#include <memory>
#include <optional>
#include <string>

// Where a process stands in a run, from the flags and from what torchrun, Slurm or Kubeflow put in the environment.
// Values that make no sense are ConfigErrors.
namespace finetune {

class Monitor;

constexpr double kDefaultStallTimeout = 600;

// The flags. What is left unset comes from the environment, else from a default.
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
  int port = 0;              // 0: any free one
  bool agent_store = false;  // torchrun serves that port, and rank 0 posts its own there
  std::string run;           // tells apart runs that might meet at one port
};

// One rank's place. The default is a world of one.
struct World {
  int rank = 0;
  int size = 1;
  int local_rank = 0;  // on this machine
  int local_size = 1;
  int node = 0;
  std::optional<int> cores;  // that a scheduler gave to this rank alone
  int restart_count = 0;     // above 0, resume. Inside run_rank it is the same on every rank
  double stall_timeout = kDefaultStallTimeout;
  MasterAddress master;
  std::shared_ptr<Monitor> monitor;  // the line to the other ranks, which run_rank opens

  bool single_machine() const { return local_size == size; }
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

// This process's place if it is a rank already: a worker of ours, of torchrun, or one of srun's several on a machine.
std::optional<World> given_world(const LaunchOptions& options);

// For a process that is not. `auto_nproc` is what `auto` means here: the number of GPUs, or 1.
Layout plan_layout(const LaunchOptions& options, int auto_nproc);

}  // namespace finetune
