#include "dist/world.h"

#include <unistd.h>

#include <array>
#include <cmath>
#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "telemetry/socket.h"

namespace finetune {
namespace {

constexpr int kDefaultPort = 29500;
constexpr int kLastPort = 65535;
constexpr int kMostRanks = 1 << 15;

template <typename T, typename... Others>
std::optional<T> first_set(const std::optional<T>& first, const Others&... others) {
  if constexpr (sizeof...(others) > 0) {
    if (!first) return first_set(others...);
  }
  return first;
}

int parse_integer(std::string_view text, std::string_view source) {
  if (const auto value = spelled_number<int>(text)) return *value;
  throw ConfigError("{} must be a whole number, not '{}'.", source, text);
}

void require_within(int value, int lowest, int highest, const char* what) {
  if (value < lowest || value > highest) {
    throw ConfigError("{} is {}, but must be from {} to {}.", what, value, lowest, highest);
  }
}

double checked_timeout(double seconds) {
  if (std::isfinite(seconds) && seconds >= 1) return seconds;
  throw ConfigError("--stall_timeout is {}, but must be at least 1 (second).", seconds);
}

void settle_address(MasterAddress& master, bool single_machine) {
  require_within(master.port, single_machine ? 0 : 1, kLastPort, "--master_port (or MASTER_PORT)");
  if (single_machine || master.address == "localhost") master.address = kLoopback;
}

// Kubeflow's PyTorchJob sets RANK and WORLD_SIZE too, but for a pod that must start its own workers.
bool has_rank_variables(const LaunchOptions& options) {
  if (!environment("RANK") || !environment("WORLD_SIZE")) return false;
  if (environment("LOCAL_RANK")) return true;
  return !environment("PET_NNODES") && !options.nnodes && integer_variable("WORLD_SIZE") != 1;
}

World world_from_variables(const LaunchOptions& options) {
  World world;
  world.rank = integer_variable("RANK").value_or(0);
  world.size = integer_variable("WORLD_SIZE").value_or(1);
  world.node = integer_variable("GROUP_RANK").value_or(0);
  world.master.address = first_set(environment("MASTER_ADDR"), options.master_addr).value_or(kLoopback);
  world.master.port = first_set(integer_variable("MASTER_PORT"), options.master_port).value_or(kDefaultPort);
  const bool all_here = is_loopback(world.master.address);
  world.local_rank = integer_variable("LOCAL_RANK").value_or(all_here ? world.rank : 0);
  world.local_size = integer_variable("LOCAL_WORLD_SIZE").value_or(all_here ? world.size : world.local_rank + 1);
  world.restart_count =
      first_set(integer_variable(kRestartVariable), integer_variable("TORCHELASTIC_RESTART_COUNT")).value_or(0);
  world.master.agent_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  world.master.run =
      world.master.agent_store ? fmt::format("torchrun {}", world.master.port) : environment(kRunVariable).value_or("");
  return world;
}

// The flags, then Kubeflow's variables, then torchrun's, override the scheduler's `defaults`.
MasterAddress master_address(const LaunchOptions& options, const MasterAddress& defaults = {.port = kDefaultPort}) {
  const auto address = first_set(options.master_addr, environment("PET_MASTER_ADDR"), environment("MASTER_ADDR"));
  const auto port =
      first_set(options.master_port, integer_variable("PET_MASTER_PORT"), integer_variable("MASTER_PORT"));
  return {.address = address.value_or(defaults.address), .port = port.value_or(defaults.port), .run = defaults.run};
}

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

// Whether the process has a controlling terminal, which nohup and pipes leave in place.
bool has_terminal(const std::string& process) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), status);
  std::istringstream fields(status.substr(status.rfind(')') + 1));  // after the name, which may hold anything
  std::string skipped;
  int64_t terminal = 0;
  fields >> skipped >> skipped >> skipped >> skipped >> terminal;  // the state, parent, group and session come first
  return terminal != 0;
}

// `srun --pty` gives its first task a terminal, and its other tasks, if shells, end at once. The tasks of an srun
// in that shell inherit SLURM_PTY_PORT, but no terminal. The task's own process is checked too, in case this process
// has detached from the terminal.
bool in_pty_shell() {
  if (!environment("SLURM_PTY_PORT")) return false;
  const std::string task = std::to_string(id_variable("SLURM_TASK_PID"));
  return task != std::to_string(getpid()) && (has_terminal("self") || has_terminal(task));
}

// The tasks that srun or mpirun started.
struct Tasks {
  World own;  // this task, as if every task were a rank
  int nodes = 1;
};

// Nothing unless srun started several tasks. A batch script and an interactive shell have some of the variables too.
std::optional<Tasks> slurm_step() {
  constexpr uint64_t kFirstSpecialStep = 0xfffffff0;  // the batch, external and interactive steps
  constexpr int kFirstPort = 20000;                   // below Linux's ephemeral ports
  constexpr int kPorts = 9001;
  const uint64_t step_id = id_variable("SLURM_STEP_ID");
  const bool in_step = environment("SLURM_STEP_ID") || environment("SLURM_STEP_NODELIST");
  if (!in_step || in_pty_shell() || step_id >= kFirstSpecialStep) return std::nullopt;

  World task;
  task.size = first_set(integer_variable("SLURM_STEP_NUM_TASKS"), integer_variable("SLURM_NTASKS")).value_or(1);
  if (task.size <= 1) return std::nullopt;
  const int nodes = first_set(integer_variable("SLURM_STEP_NUM_NODES"), integer_variable("SLURM_NNODES")).value_or(1);
  task.rank = integer_variable("SLURM_PROCID").value_or(0);
  task.local_rank = integer_variable("SLURM_LOCALID").value_or(0);
  task.node = integer_variable("SLURM_NODEID").value_or(0);
  const auto counts = first_set(environment("SLURM_STEP_TASKS_PER_NODE"), environment("SLURM_TASKS_PER_NODE"));
  task.local_size = counts ? tasks_on_node(*counts, task.node) : (task.size - 1) / std::max(nodes, 1) + 1;
  task.cores = integer_variable("SLURM_CPUS_PER_TASK");
  const auto hosts = first_set(environment("SLURM_STEP_NODELIST"), environment("SLURM_JOB_NODELIST"));
  const uint64_t job_id = id_variable("SLURM_JOB_ID");
  task.master = {.address = first_host(hosts.value_or("localhost")),
                 .port = kFirstPort + static_cast<int>((job_id * 64 + step_id) % kPorts),  // Slurm reserves no port
                 .run = fmt::format("{}.{}", job_id, step_id)};
  return Tasks{task, nodes};
}

// Nothing unless mpirun or mpiexec started several processes. Knows Open MPI, MVAPICH, MPICH and Intel MPI.
std::optional<World> mpi_process(const LaunchOptions& options) {
  using Names = std::array<const char*, 4>;
  constexpr std::array kLaunchers = {
      Names{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
      Names{"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"},
      Names{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"}};
  for (const auto& [rank_name, size_name, local_rank_name, local_size_name] : kLaunchers) {
    const std::optional<int> rank = integer_variable(rank_name);
    const int size = integer_variable(size_name).value_or(1);
    const std::optional<int> local_size = integer_variable(local_size_name);
    if (!rank || size <= 1 || (!local_size && slurm_step())) continue;  // srun sets PMI_RANK too
    if (local_size.value_or(size) < size && !options.master_addr && !environment("MASTER_ADDR")) {
      throw ConfigError(  // MPI does not say where rank 0 is
          "mpirun started processes on several machines. Pass --master_addr, the address of the one with rank 0.");
    }
    return World{.rank = *rank,
                 .size = size,
                 .local_rank = integer_variable(local_rank_name).value_or(*rank),
                 .local_size = local_size.value_or(size),
                 .node = *rank / std::max(local_size.value_or(size), 1),
                 .master = master_address(options)};
  }
  return std::nullopt;
}

void note_overruled_flags(const LaunchOptions& options, const World& world) {
  if (world.rank != 0 || environment(kReportVariable)) return;
  if (options.nproc.value_or(world.local_size) != world.local_size || options.nnodes || options.node_rank) {
    log::note("another launcher started these {} ranks, so --nproc, --nnodes and --node_rank do not apply.",
              world.size);
  }
  if (options.max_restarts.value_or(0) > 0) {
    log::note(
        "another launcher started these ranks, so --max_restarts does not apply. Give the flag to torchrun, or have "
        "srun "
        "start one task on each node.");
  }
}

std::optional<int> pet_nproc() {
  const auto text = environment("PET_NPROC_PER_NODE");
  if (text == "auto" || text == "gpu" || text == "cpu") return std::nullopt;
  return integer_variable("PET_NPROC_PER_NODE");
}

std::optional<int> pet_nnodes() {
  const auto text = environment("PET_NNODES");
  if (!text) return std::nullopt;
  const std::vector<std::string> bounds = split(*text, ':');
  if (bounds.front() != bounds.back()) {
    throw ConfigError("PET_NNODES is the range {}. Give one number, or let torchrun start the ranks.", *text);
  }
  return parse_integer(bounds.front(), "the variable PET_NNODES");
}

}  // namespace

std::optional<int> integer_variable(const char* name) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  return parse_integer(*text, fmt::format("the variable {}", name));
}

std::optional<World> given_world(const LaunchOptions& options) {
  World world;
  if (has_rank_variables(options)) {
    world = world_from_variables(options);
  } else if (const auto process = mpi_process(options)) {
    if (process->local_size == 1 && process->local_rank == 0) return std::nullopt;  // starts its machine's ranks
    world = *process;
  } else if (const auto step = slurm_step(); step && step->own.size > step->nodes) {
    world = step->own;
    world.master = master_address(options, world.master);
  } else {
    return std::nullopt;
  }
  require_within(world.size, 1, kMostRanks, "WORLD_SIZE (or SLURM_NTASKS)");
  require_within(world.rank, 0, world.size - 1, "RANK (or SLURM_PROCID)");
  require_within(world.local_size, 1, world.size, "LOCAL_WORLD_SIZE (or Slurm's tasks on this node)");
  require_within(world.local_rank, 0, world.local_size - 1, "LOCAL_RANK (or SLURM_LOCALID)");
  if (world.size > 1) require_within(world.master.port, 1, kLastPort, "MASTER_PORT");
  settle_address(world.master, world.single_machine());
  world.stall_timeout = checked_timeout(options.stall_timeout);
  note_overruled_flags(options, world);
  return world;
}

Layout plan_layout(const LaunchOptions& options, int auto_nproc) {
  std::optional<Tasks> tasks = slurm_step();  // one task on each node
  if (const auto process = mpi_process(options); process && process->local_size == 1) tasks = {*process, process->size};
  const Tasks given = tasks.value_or(Tasks{{.master = {.port = kDefaultPort}}});
  Layout layout;
  layout.nproc = options.nproc ? *options.nproc : pet_nproc().value_or(auto_nproc);
  layout.nnodes = options.nnodes ? *options.nnodes : pet_nnodes().value_or(given.nodes);
  const int implied_node = layout.nnodes == 1 ? 0 : integer_variable("PET_NODE_RANK").value_or(given.own.rank);
  layout.node_rank = options.node_rank.value_or(implied_node);
  layout.max_restarts = first_set(options.max_restarts, integer_variable("PET_MAX_RESTARTS")).value_or(0);
  layout.stall_timeout = checked_timeout(options.stall_timeout);
  layout.master = layout.nnodes == 1 ? MasterAddress{.port = options.master_port.value_or(0)}
                                     : master_address(options, given.own.master);

  require_within(layout.nproc, 1, kMostRanks, "--nproc (or PET_NPROC_PER_NODE)");
  require_within(layout.nnodes, 1, kMostRanks / layout.nproc, "--nnodes (or PET_NNODES)");
  require_within(layout.node_rank, 0, layout.nnodes - 1, "--node_rank (or PET_NODE_RANK), which counts --nnodes,");
  if (layout.max_restarts < 0) throw ConfigError("--max_restarts is {}, but cannot be negative.", layout.max_restarts);
  if (layout.nnodes == 1 && options.master_addr && !is_loopback(*options.master_addr)) {
    log::note("--master_addr does not apply without --nnodes: a run on one machine stays on loopback.");
  }
  settle_address(layout.master, layout.nnodes == 1);
  return layout;
}

}  // namespace finetune
