# Sourced by the other scripts: makes .venv on first use, and puts it on PATH.
# TUNEBOOK_PYTHON=/path/to/python uses an environment of your own, into which nothing is installed.
# On an Ascend host it loads CANN and installs torch_npu; TUNEBOOK_ASCEND=1 or 0 overrules the detection.
# pip's own settings, such as PIP_INDEX_URL, apply.
# shellcheck shell=bash

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
REQUIREMENTS=requirements.txt

fail() {
    echo "error: $*" >&2
    exit 2
}

# Usage: set_up [further requirement files]
set_up() {
    local files=("$REQUIREMENTS" "$@")
    if is_ascend; then
        load_cann
        files=(requirements-npu.txt "${files[@]}") # first, or pip would fetch torch's CUDA build
    fi
    if [[ -n ${TUNEBOOK_PYTHON:-} ]]; then
        PYTHON=$(command -v "$TUNEBOOK_PYTHON") || fail "TUNEBOOK_PYTHON: $TUNEBOOK_PYTHON was not found"
        "$PYTHON" -c 'import tunebook' 2>/dev/null ||
            fail "tunebook is not installed for $PYTHON: run '$PYTHON -m pip install -e $ROOT'"
    else
        PYTHON=$VENV/bin/python
        [[ -x $VENV/bin/pip ]] || make_venv
        for file in "${files[@]}"; do install "$file"; done
    fi
    PATH=$(dirname "$PYTHON"):$PATH
}

is_ascend() {
    case ${TUNEBOOK_ASCEND:-} in
        1) true ;;
        0) false ;;
        "") [[ -e /dev/davinci_manager ]] || command -v npu-smi >/dev/null ;;
        *) fail "TUNEBOOK_ASCEND must be 1 or 0, not $TUNEBOOK_ASCEND" ;;
    esac
}

# Without CANN's libraries on the path, torch_npu makes `import torch` fail.
load_cann() {
    [[ -n ${ASCEND_HOME_PATH:-} && -n ${ASCEND_OPP_PATH:-} ]] && return
    local folder folders=({"${HOME:-}",/usr/local}/Ascend/{cann,ascend-toolkit})
    [[ -n ${ASCEND_HOME_PATH:-} ]] && folders=("$ASCEND_HOME_PATH" "$(dirname "$ASCEND_HOME_PATH")")
    for folder in "${folders[@]}"; do
        if [[ -f $folder/set_env.sh ]]; then
            source_leniently "$folder/set_env.sh"
            return
        fi
    done
    fail "this is an Ascend host, but CANN's set_env.sh is in none of: ${folders[*]}." \
        "Install CANN, or source that file first; to do without the NPU, set TUNEBOOK_ASCEND=0."
}

# Another's script may read unset variables, or take our arguments for its own.
source_leniently() {
    local - script=$1
    set +eu +o pipefail --
    # shellcheck disable=SC1090
    source "$script" >&2
    return 0
}

make_venv() {
    for python in python3 python3.11 python3.12 python3.13; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" -m venv "$VENV" || fail "could not make $VENV; on Debian, install python3-venv"
            return
        fi
    done
    fail "tunebook needs Python 3.11 or newer"
}

# Usage: install FILE [pip flags]. Installs again only when the requirements have changed.
install() {
    local stamp=$VENV/installed-$1 wanted
    wanted=$(cat "$ROOT/$1" "$ROOT/pyproject.toml" | cksum)
    [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && return
    echo "Installing $1 into $VENV; the first time, this takes a few minutes." >&2
    (cd "$ROOT" && "$PYTHON" -m pip install --quiet --requirement "$1" "${@:2}" >&2) || fail "pip could not install $1"
    echo "$wanted" >"$stamp"
}
