#!/usr/bin/env bash
# sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh --config run.yaml
#
# Five minutes before the time limit the ranks get SIGUSR1, save and stop, and the job queues itself again.
# On pre-emption they get SIGTERM and save, and Slurm requeues the job.
#SBATCH --job-name=pretrain
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
set -uo pipefail

# Slurm is ending the job and decides whether it returns. Stay until the ranks have saved.
is_ending=false
trap 'is_ending=true' TERM

srun --kill-on-bad-exit=1 pretrain "$@"
status=$?
if [[ $status -eq 75 && $is_ending == false ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
