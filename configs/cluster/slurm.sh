#!/usr/bin/env bash
# From the checkout:  sbatch configs/cluster/slurm.sh --config configs/qlora.yaml --dataset data.jsonl
# First run `scripts/finetune download` with the same arguments, on a machine with a network. That command also builds
# the program. The nodes must see the checkout and the caches.
# To shard a large model within each of the two nodes, add:  --backend fsdp --set backend.replicas=2
#SBATCH --job-name=finetune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

# Each node's one task starts a rank for each GPU. SIGUSR1 saves a checkpoint two minutes before the time limit.
# A requeued job keeps its id, and so resumes; to continue in a new job, set RUN_DIRECTORY to the old job's.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" build/bin/finetune train \
  --run_directory "${RUN_DIRECTORY:-results/job_$SLURM_JOB_ID}" --resume --max_restarts 3 "$@"
