#include "dist/launch/mpi.h"

#include <array>

#include "dist/launch/environment.h"
#include "dist/launch/slurm.h"

namespace finetune {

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
