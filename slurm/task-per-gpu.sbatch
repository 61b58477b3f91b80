#!/bin/bash
# One task for each GPU. --gres, unlike --gpus-per-task, lets NCCL see all the GPUs of a node.
#
#   sbatch slurm/task-per-gpu.sbatch run train.py --epochs 90
#   sbatch slurm/task-per-gpu.sbatch train config.toml
#
# Options given to sbatch override those below.

#SBATCH --job-name=ddpl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Outlive Slurm's signals, so that srun can pass on ddpl's last lines.
trap : TERM USR1 USR2

# Slurm 22.05 does not pass --cpus-per-task on to srun by itself, and does pass on --export=NONE.
srun --kill-on-bad-exit --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" ddpl "$@" ||
    # Requeues the job if that is still due, and exits with 0 only if the work is finished.
    ddpl conclude $? "$@" || exit

# Commands added here run once, when the work is finished.
