#!/bin/bash
# Runs a command with one task per GPU, and requeues the job when it stops with status 75.
#
#     sbatch --nodes=2 tools/launch_slurm.sh rsnet train --data DATA --workdir RUN --config.train.batch=64
#
# Options given to sbatch override these. The signal comes two minutes before the time limit, so that the run can save.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# This script gets SIGTERM only when the job is cancelled, or when Slurm is about to requeue it by itself.
is_ending=false
trap 'is_ending=true' TERM

# --wait ends the other tasks if one dies before it has joined them.
srun --wait=120 "$@" --distributed
status=$?

# 143 is a SIGTERM that came before Python had started.
if [[ $is_ending == false && ($status == 75 || $status == 143) ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
