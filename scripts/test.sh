#!/usr/bin/env bash
# Usage: scripts/test.sh [pytest flags]
# Sets up on first use, then checks style and types and runs the tests.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

set_up requirements-dev.txt
cd "$ROOT"
"$PYTHON" -m ruff check
"$PYTHON" -m ruff format --check
"$PYTHON" -m mypy
exec "$PYTHON" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile "$@"
