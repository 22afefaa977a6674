#include "dist/launch/world.h"

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "dist/launch/environment.h"
#include "dist/launch/schedulers.h"
#include "dist/supervise/socket.h"

namespace finetune {
namespace {

constexpr int kDefaultPort = 29500;
constexpr int kMostRanks = 1 << 15;

template <typename T, typename... Others>
std::optional<T> first_set(const std::optional<T>& first, const Others&... others) {
  if constexpr (sizeof...(others) > 0) {
    if (!first) return first_set(others...);
  }
  return first;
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

MasterAddress master_address(const LaunchOptions& options, const std::optional<SlurmStep>& step) {
  const auto address = first_set(options.master_addr, environment("PET_MASTER_ADDR"), environment("MASTER_ADDR"));
  const auto port =
      first_set(options.master_port, integer_variable("PET_MASTER_PORT"), integer_variable("MASTER_PORT"));
  return {.address = address.value_or(step ? step->first_host : kLoopback),
          .port = port.value_or(step ? step->port : kDefaultPort),
          .run = step ? step->id : ""};
}

World world_from_slurm(const LaunchOptions& options, const SlurmStep& step) {
  return {.rank = step.task,
          .size = step.tasks,
          .local_rank = step.local_task,
          .local_size = step.local_tasks,
          .node = step.node,
          .cores = step.cores_per_task,
          .master = master_address(options, step)};
}

// MPI does not say where rank 0 is.
MasterAddress mpi_master_address(const LaunchOptions& options, const MpiProcess& process) {
  if (process.local_size < process.size && !options.master_addr && !environment("MASTER_ADDR")) {
    throw ConfigError(
        "mpirun started processes on several machines. Pass --master_addr, the address of the one with rank 0.");
  }
  return master_address(options, std::nullopt);
}

World world_from_mpi(const LaunchOptions& options, const MpiProcess& process) {
  return {.rank = process.rank,
          .size = process.size,
          .local_rank = process.local_rank,
          .local_size = process.local_size,
          .node = process.rank / std::max(process.local_size, 1),
          .master = mpi_master_address(options, process)};
}

void note_overruled_flags(const LaunchOptions& options, const World& world) {
  if (world.rank != 0 || environment(kReportVariable)) return;
  if (options.nproc.value_or(world.local_size) != world.local_size || options.nnodes || options.node_rank) {
    log::note("another launcher started these {} ranks, so --nproc, --nnodes and --node_rank do not apply.",
              world.size);
  }
  if (options.max_restarts.value_or(0) > 0) {
    log::note(
        "another launcher started these ranks, so --max_restarts does not apply. Give it to torchrun, or have srun "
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

std::optional<World> given_world(const LaunchOptions& options) {
  World world;
  if (has_rank_variables(options)) {
    world = world_from_variables(options);
  } else if (const auto process = mpi_process()) {
    if (process->local_size == 1 && process->local_rank == 0 && process->size > 1)
      return std::nullopt;  // one on each machine, which starts that machine's ranks
    world = world_from_mpi(options, *process);
  } else if (const auto step = slurm_step(); step && step->tasks > step->nodes) {
    world = world_from_slurm(options, *step);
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
  auto step = slurm_step();  // of one task on each node
  if (const auto process = mpi_process(); process && process->local_size == 1) {
    const MasterAddress master = mpi_master_address(options, *process);
    step = SlurmStep{.task = process->rank, .nodes = process->size, .first_host = master.address, .port = master.port};
  }
  Layout layout;
  layout.nproc = options.nproc ? *options.nproc : pet_nproc().value_or(auto_nproc);
  layout.nnodes = options.nnodes ? *options.nnodes : pet_nnodes().value_or(step ? step->nodes : 1);
  const int implied_node = layout.nnodes == 1 ? 0 : integer_variable("PET_NODE_RANK").value_or(step ? step->task : 0);
  layout.node_rank = options.node_rank.value_or(implied_node);
  layout.max_restarts = first_set(options.max_restarts, integer_variable("PET_MAX_RESTARTS")).value_or(0);
  layout.stall_timeout = checked_timeout(options.stall_timeout);
  layout.master =
      layout.nnodes == 1 ? MasterAddress{.port = options.master_port.value_or(0)} : master_address(options, step);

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
