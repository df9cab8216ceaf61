#!/usr/bin/env bash
# sbatch deploy/slurm.sh CONFIG RUN, from a shared file system, with asyncrl on the PATH.
# The server and the learner run on the first node, and workers on every node.
# It asks for a GPU on each node. For none, run sbatch --gres=none deploy/slurm.sh CONFIG RUN.
#SBATCH --job-name=asyncrl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -euo pipefail

config=$1
run=$2
port=${ASYNCRL_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # Jobs may share a node.
# Slurm's name for a node need not be a host name. There is a line for each of its partitions.
host=$(sinfo --noheader --Node --nodes="$SLURMD_NODENAME" --format=%o | sort -u)
workers=$((SLURM_CPUS_PER_TASK > 2 ? SLURM_CPUS_PER_TASK - 2 : 1))
ASYNCRL_SECRET=$(asyncrl secret)
export ASYNCRL_SECRET

asyncrl serve "$config" --resume "$run" --bind "${ASYNCRL_BIND:-0.0.0.0}:$port" &
server=$!
# Since Slurm 22.05, srun may not inherit --cpus-per-task.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    asyncrl rollout "$config" --workers "$workers" --connect "$host:$port" --timeout 300 &
rollout=$!

stop_server() {
    kill -TERM "$server" 2>/dev/null || true
}

# Pre-emption sends TERM, and Slurm requeues the job. Before the time limit, we requeue it.
timed_out=false
trap stop_server TERM
trap 'timed_out=true; stop_server' USR1

# If the workers fail, the server would idle until the time limit.
while kill -0 "$server" 2>/dev/null && kill -0 "$rollout" 2>/dev/null; do
    sleep 0.2 || true
done
if ! kill -0 "$rollout" 2>/dev/null && ! wait "$rollout"; then
    stop_server
fi

while kill -0 "$server" 2>/dev/null; do
    wait "$server" || true # A trap ends the wait before the checkpoint is written.
done
wait "$server" && status=0 || status=$?
kill -TERM "$rollout" 2>/dev/null || true
wait || true
if $timed_out; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
