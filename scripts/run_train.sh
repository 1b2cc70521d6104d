#!/usr/bin/env bash
# Usage: scripts/run_train.sh [RECIPE] [flags]
# Sets up on first use, then trains. RECIPE defaults to cosyvoice3; with no flags, a small model learns a voice.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

recipe=cosyvoice3
if [[ $# -gt 0 && $1 != -* ]]; then
    recipe=$1
    shift
fi
[[ $recipe == cosyvoice3 && $# -eq 0 ]] && set -- --preset small
set_up
exec "$PYTHON" -m tunebook "$recipe" train "$@"
