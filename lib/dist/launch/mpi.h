#pragma once

#include <optional>

namespace finetune {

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
