#!/usr/bin/env bash
# sbatch deploy/slurm.sh CONFIG RUN, from a shared file system, with asyncrl on the PATH.
# The server and the learner run on the first node, and workers on every node.
#SBATCH --job-name=asyncrl
#SBATCH --nodes=2
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -euo pipefail

config=$1
run=$2
port=${ASYNCRL_PORT:-7750}
workers=$((SLURM_CPUS_PER_TASK > 2 ? SLURM_CPUS_PER_TASK - 2 : 1))
ASYNCRL_SECRET=$(asyncrl secret)
export ASYNCRL_SECRET

asyncrl serve "$config" --resume "$run" --bind "0.0.0.0:$port" &
server=$!
srun --ntasks-per-node=1 \
    asyncrl rollout "$config" --workers "$workers" --connect "$SLURMD_NODENAME:$port" --timeout 300 &
rollout=$!

# Pre-emption sends TERM, and Slurm requeues the job. Before the time limit, we requeue it.
timed_out=false
trap 'kill -TERM "$server"' TERM
trap 'timed_out=true; kill -TERM "$server"' USR1

status=0
while kill -0 "$server" 2>/dev/null; do
    wait "$server" && status=0 || status=$?  # A trap ends the wait before the checkpoint is written.
done
kill -TERM "$rollout" 2>/dev/null || true
wait
if $timed_out; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
