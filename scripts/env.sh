# shellcheck shell=bash
# Sourced by the other scripts: moves to the checkout, and installs the Python packages.
# Everything that is built or downloaded goes to one cache outside the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 1
export MEMWAL_CACHE="${MEMWAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/memwal}"
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$MEMWAL_CACHE/target}"

# Installs Debian packages, or says what to install.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "Please install: $*" >&2
        return 1
    fi
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "$@" >&2
}

use_python() {
    local venv="$MEMWAL_CACHE/venv"
    if ! cmp -s scripts/requirements.txt "$venv/requirements.txt"; then
        python3 -c 'import ensurepip' 2>/dev/null || install_packages python3 python3-venv
        python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements.txt
        cp scripts/requirements.txt "$venv/"
    fi
    export PATH="$venv/bin:$PATH"
}
