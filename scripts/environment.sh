# Sourced by the other scripts: makes or refreshes .venv with the extra named in $1.
# With TORCH set to a version, that version gets an environment of its own.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
torch=${TORCH:-2.13.0}
venv=${SHARDTENSOR_VENV:-$root/.venv${TORCH:+-$TORCH}}
if [[ ! $venv/installed-$1 -nt $root/pyproject.toml ]]; then
    echo "Setting up $venv" >&2
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "torch==$torch" >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "torch==$torch" -e "$root[$1]" >&2
    touch "$venv/installed-$1"
fi
export PATH=$venv/bin:$PATH
