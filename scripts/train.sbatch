#!/usr/bin/env bash
# Usage, from the checkout: sbatch [--nodes N --gres ... --partition ...] scripts/train.sbatch [RECIPE] [flags]
# Five minutes before the time limit the run saves, and the job queues itself again to go on from there.
#SBATCH --job-name=tunebook
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --gres=gpu:8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its own path says nothing.
export LAUNCHER=${TUNEBOOK_ROOT:-$SLURM_SUBMIT_DIR}/scripts/run_train_multinodes.sh
if [[ ! -x $LAUNCHER ]]; then
    echo "error: there is no $LAUNCHER: submit from the checkout, or set TUNEBOOK_ROOT to it" >&2
    exit 2
fi
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NNODES=$SLURM_JOB_NUM_NODES MASTER_ADDR=${MASTER_ADDR:-${hosts%%$'\n'*}}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export OUT_OF_TIME=200 # above any signal's status, as srun reports the highest

# Slurm signals every process of the step, but they must all live until the save. So they ignore USR1,
# and the launcher alone gets a SIGTERM, which it passes to the ranks.
run_node() {
    local launcher status=0 late=
    trap '' USR1
    NODE_RANK=$SLURM_NODEID "$LAUNCHER" "$@" &
    launcher=$!
    trap 'late=1; kill -TERM "$launcher"' USR1
    trap 'kill -TERM "$launcher"' TERM
    while true; do # a trap cuts `wait` short
        wait "$launcher"
        status=$?
        kill -0 "$launcher" 2>/dev/null || break
    done
    [[ -n $late && $status -gt 128 ]] && return "$OUT_OF_TIME"
    return "$status"
}

status=0
srun --wait=120 bash -c "$(declare -f run_node); run_node \"\$@\"" run_node "$@" || status=$?
[[ $status == "$OUT_OF_TIME" ]] || exit "$status"
if ((${SLURM_RESTART_COUNT:-0} >= ${MAX_REQUEUES:-20})); then
    echo "error: the run is unfinished after ${SLURM_RESTART_COUNT:-0} requeues; submit it again to go on" >&2
    exit 1
fi
scontrol requeue "$SLURM_JOB_ID"
