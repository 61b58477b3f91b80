#!/bin/bash
# ddpl inside an Apptainer or Singularity image, which need not have ddpl or Slurm's commands.
#
#   sbatch slurm/container.sbatch pytorch.sif run train.py --epochs 90
#
# In there ddpl cannot ask for the time limit, so Slurm signals it, and this script requeues.
#
# Options given to sbatch override those below.

#SBATCH --job-name=ddpl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --signal=USR1@120
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Outlive Slurm's signals, so that srun can pass on ddpl's last lines.
trap : TERM USR1 USR2

# Slurm 22.05 does not pass --cpus-per-task on to srun by itself, and does pass on --export=NONE.
srun --kill-on-bad-exit --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    singularity exec --nv --bind "$(command -v ddpl):/opt/ddpl" "$1" /opt/ddpl "${@:2}" ||
    # Requeues the job if that is still due, and exits with 0 only if the work is finished.
    ddpl conclude $? "${@:2}" || exit

# Commands added here run once, when the work is finished.
