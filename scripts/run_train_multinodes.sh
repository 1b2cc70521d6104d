#!/usr/bin/env bash
# Usage, on every machine:
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-machine scripts/run_train_multinodes.sh [RECIPE] [flags]
# Optional: NPROC_PER_NODE (default: one per accelerator) and MASTER_PORT (29500). See docs/ascend.md#several-machines.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

[[ -n ${NNODES:-} && -n ${NODE_RANK:-} && -n ${MASTER_ADDR:-} ]] ||
    fail "set NNODES (how many machines), NODE_RANK (this one's number, from 0) and MASTER_ADDR (machine 0's address)"
for name in NNODES NODE_RANK NPROC_PER_NODE MASTER_PORT; do
    [[ ${!name:-0} =~ ^[0-9]+$ ]] || fail "$name must be a whole number, not ${!name}"
done
launch=(--num-machines "$NNODES" --machine-rank "$NODE_RANK")
launch+=(--main-process-ip "$MASTER_ADDR" --main-process-port "${MASTER_PORT:-29500}")
[[ -z ${NPROC_PER_NODE:-} ]] || launch+=(--num-processes $((10#$NNODES * 10#$NPROC_PER_NODE)))

recipe=cosyvoice3
if [[ $# -gt 0 && $1 != -* ]]; then
    recipe=$1
    shift
fi

# Machines that share this folder take turns, or they would all install into one .venv at once.
if [[ -z ${TUNEBOOK_PYTHON:-} ]] && mkdir -p "$ROOT/.venv" && [[ -w $ROOT/.venv ]]; then
    exec 9>"$ROOT/.venv/setup.lock"
    flock 9 || echo "warning: cannot lock $ROOT/.venv; if machines share it, set it up from one of them first" >&2
fi
set_up
exec 9>&-
exec "$PYTHON" -m tunebook "$recipe" train "${launch[@]}" "$@"
