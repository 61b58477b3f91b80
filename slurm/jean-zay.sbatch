#!/bin/bash
# Jean Zay's nodes with four V100s: one task and ten cores for each GPU, in runs of up to 20 hours.
# Submit from $WORK or $SCRATCH, since the run directory goes below the working directory, and
# load the modules that your program needs first.
#
#   sbatch --account=PROJECT@v100 slurm/jean-zay.sbatch run train.py --epochs 90
#   sbatch --account=PROJECT@v100 slurm/jean-zay.sbatch train config.toml
#
# Options given to sbatch override those below.

#SBATCH --job-name=ddpl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=10
#SBATCH --hint=nomultithread
#SBATCH --qos=qos_gpu-t3
#SBATCH --time=20:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Outlive Slurm's signals, so that srun can pass on ddpl's last lines.
trap : TERM USR1 USR2

# Slurm 22.05 does not pass --cpus-per-task on to srun by itself, and does pass on --export=NONE.
srun --kill-on-bad-exit --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" ddpl "$@" ||
    # Requeues the job if that is still due, and exits with 0 only if the work is finished.
    ddpl conclude $? "$@" || exit

# Commands added here run once, when the work is finished.
