#include "dist/launch/schedulers.h"

#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/strings.h"
#include "dist/launch/environment.h"

namespace finetune {
namespace {

constexpr uint64_t kFirstSpecialStep = 0xfffffff0;  // the batch, external and interactive steps
constexpr int kFirstPort = 20000;                   // below Linux's ephemeral ports
constexpr int kPorts = 9001;

// "gpu[08-11,14],big1" gives "gpu08".
std::string first_host(const std::string& list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const size_t close = list.find(']', at);
    if (close == std::string::npos) throw ConfigError("Slurm's list of nodes, '{}', lacks a ']'.", list);
    host += list.substr(at + 1, list.find_first_of(",-]", at) - at - 1);
    at = close;
  }
  return host;
}

// "4(x2),3" means 4, 4 and 3.
int tasks_on_node(const std::string& counts, int node) {
  constexpr const char* kSource = "Slurm's count of tasks on a node";
  int covered = 0;
  for (const std::string& part : split(counts, ',')) {
    const size_t times = part.find("(x");
    covered += times == std::string::npos ? 1 : parse_integer(part.substr(times + 2, part.size() - times - 3), kSource);
    if (node < covered) return parse_integer(part.substr(0, times), kSource);
  }
  throw ConfigError("Slurm's tasks per node, '{}', leave out node {} (SLURM_NODEID).", counts, node);
}

uint64_t id_variable(const char* name) { return std::strtoull(environment(name).value_or("0").c_str(), nullptr, 10); }

// A step's own value, else the job's.
std::optional<std::string> step_variable(const char* of_step, const char* of_job) {
  return environment(environment(of_step) ? of_step : of_job);
}

// A controlling terminal, which nohup and pipes leave in place.
bool has_terminal(const std::string& process) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));  // after the name, which may hold anything
  std::string skipped;
  int64_t terminal = 0;
  fields >> skipped >> skipped >> skipped >> skipped >> terminal;  // the state, parent, group and session come first
  return terminal != 0;
}

// `srun --pty` gives its first task a terminal, and shells that are its other tasks end at once. The tasks of an srun
// in that shell inherit SLURM_PTY_PORT, but no terminal. The task is asked too, for a process that has left the
// terminal.
bool in_pty_shell() {
  if (!environment("SLURM_PTY_PORT")) return false;
  const std::string task = std::to_string(id_variable("SLURM_TASK_PID"));
  return task != std::to_string(getpid()) && (has_terminal("self") || has_terminal(task));
}

}  // namespace

std::optional<SlurmStep> slurm_step() {
  const uint64_t step_id = id_variable("SLURM_STEP_ID");
  const bool in_step = environment("SLURM_STEP_ID") || environment("SLURM_STEP_NODELIST");
  if (!in_step || in_pty_shell() || step_id >= kFirstSpecialStep) return std::nullopt;

  SlurmStep step;
  step.tasks = integer_variable("SLURM_STEP_NUM_TASKS").value_or(integer_variable("SLURM_NTASKS").value_or(1));
  if (step.tasks <= 1) return std::nullopt;
  step.nodes = integer_variable("SLURM_STEP_NUM_NODES").value_or(integer_variable("SLURM_NNODES").value_or(1));
  step.task = integer_variable("SLURM_PROCID").value_or(0);
  step.local_task = integer_variable("SLURM_LOCALID").value_or(0);
  step.node = integer_variable("SLURM_NODEID").value_or(0);
  const auto counts = step_variable("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE");
  step.local_tasks = counts ? tasks_on_node(*counts, step.node) : (step.tasks - 1) / std::max(step.nodes, 1) + 1;
  step.cores_per_task = integer_variable("SLURM_CPUS_PER_TASK");
  step.first_host = first_host(step_variable("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST").value_or("localhost"));

  const uint64_t job_id = id_variable("SLURM_JOB_ID");
  step.id = fmt::format("{}.{}", job_id, step_id);
  step.port = kFirstPort + static_cast<int>((job_id * 64 + step_id) % kPorts);
  return step;
}

std::optional<MpiProcess> mpi_process() {
  using Names = std::array<const char*, 4>;
  constexpr std::array kLaunchers = {
      Names{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
      Names{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"},
      Names{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"}};
  for (const auto& [rank_name, size_name, local_rank_name, local_size_name] : kLaunchers) {
    const std::optional<int> rank = integer_variable(rank_name);
    const int size = integer_variable(size_name).value_or(1);
    const std::optional<int> local_size = integer_variable(local_size_name);
    if (!rank || size <= 1 || (!local_size && slurm_step())) continue;  // srun sets PMI's too, and says more itself
    return MpiProcess{*rank, size, integer_variable(local_rank_name).value_or(*rank), local_size.value_or(size)};
  }
  return std::nullopt;
}

}  // namespace finetune
