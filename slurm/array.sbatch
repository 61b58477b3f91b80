#!/bin/bash
# A sweep: element N trains with the seed N, in a run directory of its own, and is requeued alone.
#
#   sbatch slurm/array.sbatch train config.toml
#
# Options given to sbatch override those below.

#SBATCH --job-name=ddpl
#SBATCH --array=0-3
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Outlive Slurm's signals, so that srun can pass on ddpl's last lines.
trap : TERM USR1 USR2

# Slurm 22.05 does not pass --cpus-per-task on to srun by itself, and does pass on --export=NONE.
srun --kill-on-bad-exit --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" ddpl "$@" --set seed="$SLURM_ARRAY_TASK_ID" ||
    # Requeues the job if that is still due, and exits with 0 only if the work is finished.
    ddpl conclude $? "$@" --set seed="$SLURM_ARRAY_TASK_ID" || exit

# Commands added here run once, when the work is finished.
