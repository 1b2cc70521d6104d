# Sourced by the other scripts: makes .venv on first use, and puts it on PATH.
# TUNEBOOK_PYTHON=/path/to/python uses an environment of your own, into which nothing is installed.
# pip's own settings, such as PIP_INDEX_URL, apply.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fail() {
    echo "error: $*" >&2
    exit 2
}

# Usage: set_up [further requirement files]
set_up() {
    if [[ -n ${TUNEBOOK_PYTHON:-} ]]; then
        PYTHON=$(command -v "$TUNEBOOK_PYTHON") || fail "TUNEBOOK_PYTHON: $TUNEBOOK_PYTHON was not found"
        "$PYTHON" -c 'import tunebook' 2>/dev/null ||
            fail "tunebook is not installed for $PYTHON: run '$PYTHON -m pip install -e $ROOT'"
    else
        PYTHON=$ROOT/.venv/bin/python
        [[ -x $ROOT/.venv/bin/pip ]] || make_venv
        for file in requirements.txt "$@"; do install "$file"; done
    fi
    PATH=$(dirname "$PYTHON"):$PATH
}

make_venv() {
    for python in python3 python3.11 python3.12 python3.13; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" -m venv "$ROOT/.venv" || fail "could not make $ROOT/.venv; on Debian, install python3-venv"
            return
        fi
    done
    fail "tunebook needs Python 3.11 or newer"
}

# Installs again only when the requirements have changed.
install() {
    local stamp=$ROOT/.venv/installed-$1 wanted
    wanted=$(cat "$ROOT/$1" "$ROOT/pyproject.toml" | cksum)
    [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && return
    echo "Installing $1 into $ROOT/.venv; the first time, this takes a few minutes." >&2
    (cd "$ROOT" && "$PYTHON" -m pip install --quiet --requirement "$1" >&2) || fail "pip could not install $1"
    echo "$wanted" >"$stamp"
}
