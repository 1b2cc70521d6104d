#!/usr/bin/env bash
# Usage: scripts/test.sh [--quick | --lowest] [pytest flags]
# Sets up on first use, then checks style and types and runs the tests.
# --quick leaves out mypy, and the tests marked launch or slow but for three short runs, and fuzzes less.
# --lowest runs the quick tests on requirements-lowest.txt, in an environment of its own.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

if [[ ${1:-} == --lowest ]]; then
    VENV=$ROOT/.venv/lowest REQUIREMENTS=requirements-lowest.txt TUNEBOOK_ASCEND=0
    set -- --quick "${@:2}"
fi
set_up requirements-dev.txt
# Off the path, so that only the tests of 8-bit training import torchao.
[[ -n ${TUNEBOOK_PYTHON:-} ]] || install requirements-float8.txt --no-deps --upgrade --target "$VENV/float8"
cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE # many images set it, and each process would compile our modules again
"$PYTHON" -m ruff check
"$PYTHON" -m ruff format --check
if [[ ${1:-} == --quick ]]; then
    set -- -m "smoke or not (launch or slow)" "${@:2}"
    export TUNEBOOK_FUZZ_CASES=${TUNEBOOK_FUZZ_CASES:-20}
else
    "$PYTHON" -m mypy
fi
exec "$PYTHON" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
