#include <unistd.h>

#include <catch2/catch.hpp>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "dist/launcher.h"
#include "dist/protocol.h"
#include "dist/world.h"

namespace finetune {
namespace {

// The whole environment, for its lifetime.
class OnlyVariables {
 public:
  explicit OnlyVariables(const Variables& variables) {
    for (const auto& [name, value] : variables) entries_.push_back(name + "=" + value);
    for (std::string& entry : entries_) pointers_.push_back(entry.data());
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }
  OnlyVariables(const OnlyVariables&) = delete;
  OnlyVariables& operator=(const OnlyVariables&) = delete;
  ~OnlyVariables() { environ = before_; }

 private:
  char** before_ = environ;
  std::vector<std::string> entries_;
  std::vector<char*> pointers_;
};

Variables srun(Variables changes = {}) {
  changes.merge(Variables{{"SLURM_JOB_ID", "4711"},
                          {"SLURM_STEP_ID", "0"},
                          {"SLURM_NTASKS", "11"},
                          {"SLURM_NNODES", "3"},
                          {"SLURM_PROCID", "9"},
                          {"SLURM_LOCALID", "1"},
                          {"SLURM_NODEID", "2"},
                          {"SLURM_STEP_NODELIST", "gpu[08-09],big1"},
                          {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3"}});
  return changes;
}

std::optional<World> world_in(const Variables& variables, const LaunchOptions& options = {}) {
  const OnlyVariables environment(variables);
  return given_world(options);
}

Layout layout_in(const Variables& variables, const LaunchOptions& options = {}) {
  const OnlyVariables environment(variables);
  REQUIRE(!given_world(options));
  return plan_layout(options, 8);
}

TEST_CASE("mpirun's processes are the ranks, or start those of their machine") {
  const Variables open_mpi = {{"OMPI_COMM_WORLD_RANK", "5"},
                              {"OMPI_COMM_WORLD_SIZE", "8"},
                              {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
                              {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"}};
  CHECK_THROWS_WITH(world_in(open_mpi), Catch::Contains("--master_addr"));
  const World world = world_in(srun(open_mpi), {.master_addr = "big1"}).value_or(World());
  CHECK(std::tuple(world.rank, world.size, world.local_rank, world.local_size) == std::tuple(5, 8, 1, 4));
  CHECK(world.master.address == "big1");

  CHECK(world_in({{"PMI_RANK", "1"}, {"PMI_SIZE", "2"}}).value_or(World()).local_rank == 1);
  CHECK(world_in(srun({{"PMI_RANK", "9"}, {"PMI_SIZE", "11"}})).value_or(World()).local_size == 3);
  const Layout layout = layout_in({{"PMI_RANK", "1"},
                                   {"PMI_SIZE", "2"},
                                   {"MPI_LOCALRANKID", "0"},
                                   {"MPI_LOCALNRANKS", "1"},
                                   {"MASTER_ADDR", "big1"}});
  CHECK(std::tuple(layout.nproc, layout.nnodes, layout.node_rank) == std::tuple(8, 2, 1));
}

TEST_CASE("one machine takes a rank a GPU, on a free loopback port") {
  const Layout layout = layout_in({{"MASTER_ADDR", "elsewhere"}, {"MASTER_PORT", "1234"}});
  CHECK(layout.size() == 8);
  CHECK(layout.master.address == "127.0.0.1");
  CHECK(layout.master.port == 0);
  CHECK(!layout_in({}, {.nproc = 1}).needs_launcher());
  CHECK(layout_in({}, {.nproc = 1, .max_restarts = 1}).needs_launcher());
}

TEST_CASE("srun's tasks are ranks when a node has several") {
  const World world = world_in(srun({{"SLURM_CPUS_PER_TASK", "6"}})).value();
  CHECK(std::vector{world.rank, world.size, world.local_rank, world.local_size, world.node} ==
        std::vector{9, 11, 1, 3, 2});
  CHECK(world.cores == 6);
  CHECK(world.master.address == "gpu08");
  CHECK(world_in(srun({{"SLURM_NODEID", "1"}}))->local_size == 4);
  CHECK(world_in(srun({{"SLURM_STEP_ID", "1"}}))->master.port != world.master.port);
  CHECK(world_in(srun({{"SLURM_JOB_ID", "4712"}}))->master.port != world.master.port);
  CHECK(world_in(srun({{"MASTER_PORT", "1234"}}))->master.port == 1234);
  CHECK(world_in(srun(), {.master_addr = "fast-net"})->master.address == "fast-net");
}

TEST_CASE("the master is the first of Slurm's nodes") {
  const Variables first_hosts{{"a", "a"}, {"a-1,b", "a-1"}, {"n[10,20]", "n10"}, {"r[1-2]n[03]-ib,x[1]", "r1n03-ib"}};
  for (const auto& [list, first] : first_hosts) {
    CHECK(world_in(srun({{"SLURM_STEP_NODELIST", list}}))->master.address == first);
  }
  CHECK_THROWS_AS(world_in(srun({{"SLURM_STEP_NODELIST", "n[1"}})), ConfigError);
}

TEST_CASE("srun's only task on a node starts that node's workers") {
  const Layout layout =
      layout_in(srun({{"SLURM_NTASKS", "3"}, {"SLURM_PROCID", "2"}, {"SLURM_STEP_TASKS_PER_NODE", "1(x3)"}}));
  CHECK(std::vector{layout.nproc, layout.nnodes, layout.node_rank} == std::vector{8, 3, 2});
  CHECK(layout.master.address == "gpu08");
}

TEST_CASE("a batch script, an interactive shell and a step of one task are not ranks") {
  CHECK(layout_in(srun({{"SLURM_STEP_ID", ""}, {"SLURM_STEP_NODELIST", ""}})).nnodes == 1);
  CHECK(layout_in(srun({{"SLURM_STEP_ID", "4294967290"}})).nnodes == 1);
  CHECK(layout_in(srun({{"SLURM_STEP_NUM_TASKS", "1"}})).nnodes == 1);
}

TEST_CASE("a Kubeflow pod starts its own workers, whatever RANK says") {
  const Variables pod{{"PET_NNODES", "2:2"},       {"PET_NPROC_PER_NODE", "4"}, {"PET_NODE_RANK", "1"}, {"RANK", "1"},
                      {"PET_MASTER_ADDR", "pod0"}, {"PET_MASTER_PORT", "2345"}, {"WORLD_SIZE", "8"}};
  const Layout layout = layout_in(pod);
  CHECK(std::vector{layout.nproc, layout.nnodes, layout.node_rank, layout.master.port} == std::vector{4, 2, 1, 2345});
  CHECK(layout.master.address == "pod0");
  CHECK(layout_in(pod, {.nproc = 2}).nproc == 2);
  CHECK(layout_in({{"PET_NPROC_PER_NODE", "auto"}}).nproc == 8);
}

TEST_CASE("torchrun's variables win over those of the scheduler above it") {
  const World world = world_in(srun({{"PET_NNODES", "2"},
                                     {"RANK", "3"},
                                     {"WORLD_SIZE", "4"},
                                     {"LOCAL_RANK", "1"},
                                     {"LOCAL_WORLD_SIZE", "2"},
                                     {"MASTER_ADDR", "pod0"},
                                     {"TORCHELASTIC_RESTART_COUNT", "2"},
                                     {"TORCHELASTIC_USE_AGENT_STORE", "True"}}))
                          .value();
  CHECK(std::vector{world.rank, world.size, world.local_size, world.restart_count} == std::vector{3, 4, 2, 2});
  CHECK(world.master.agent_store);
}

TEST_CASE("values that make no sense are refused by name") {
  using Catch::Contains;
  CHECK_THROWS_WITH(layout_in({}, {.nproc = 0}), Contains("--nproc"));
  CHECK_THROWS_WITH(layout_in({}, {.nnodes = 0}), Contains("--nnodes"));
  CHECK_THROWS_WITH(layout_in({}, {.nnodes = 2, .node_rank = 2}), Contains("--node_rank"));
  CHECK_THROWS_WITH(layout_in({}, {.nnodes = 2, .master_port = 0}), Contains("--master_port"));
  CHECK_THROWS_WITH(layout_in({}, {.master_port = 65536}), Contains("--master_port"));
  CHECK_THROWS_WITH(layout_in({}, {.max_restarts = -1}), Contains("--max_restarts"));
  CHECK_THROWS_WITH(layout_in({}, {.stall_timeout = NAN}), Contains("--stall_timeout"));
  CHECK_THROWS_WITH(layout_in({{"PET_NNODES", "1:4"}}), Contains("PET_NNODES"));
  CHECK_THROWS_WITH(world_in({{"RANK", "1x"}, {"WORLD_SIZE", "2"}}), Contains("RANK"));
  CHECK_THROWS_WITH(world_in({{"RANK", "2"}, {"WORLD_SIZE", "2"}}), Contains("RANK"));
}

TEST_CASE("the laggards are at the end of the chain of waiting") {
  using Ranks = std::vector<int>;
  CHECK(laggards({{.collectives = 3}, {.collectives = 3}}).empty());
  CHECK(laggards({{.collectives = 2}, {.collectives = 3}, {.collectives = 2}}) == Ranks{0, 2});
  CHECK(laggards({{.collectives = 1}, {.receives = {{2, 1}}}, {}}) == Ranks{2});
  CHECK(laggards({{.sends = {{1, 2}}}, {.receives = {{0, 1}}}}) == Ranks{1});
  CHECK(laggards({{}, {.finished = true}}) == Ranks{0});
  CHECK(laggards({{.receives = {{1, 1}}}, {.receives = {{0, 1}}}, {}}) == Ranks{0, 1});
}

}  // namespace
}  // namespace finetune
