#pragma once

#include <optional>
#include <string>

namespace finetune {

// The job step that srun started this process in.
struct SlurmStep {
  int task = 0;
  int tasks = 1;
  int local_task = 0;
  int local_tasks = 1;
  int node = 0;
  int nodes = 1;
  std::optional<int> cores_per_task;
  std::string first_host;
  std::string id;  // "job.step"
  int port = 0;    // Slurm reserves none, so it is derived from the id
};

// Empty unless srun started several tasks. A batch script and an interactive shell have some of the variables too.
std::optional<SlurmStep> slurm_step();

// The process that mpirun or mpiexec started.
struct MpiProcess {
  int rank;
  int size;
  int local_rank;
  int local_size;
};

// Empty unless it started several. Knows Open MPI, MPICH, Intel MPI and MVAPICH.
std::optional<MpiProcess> mpi_process();

}  // namespace finetune
