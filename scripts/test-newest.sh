#!/usr/bin/env bash
# Runs the core's quick tests on the newest Python and torch that accel is tested with, without its optional libraries.
# Arguments replace the default selection: `scripts/test-newest.sh tests/trainer -k resume`.
set -euo pipefail
cd "$(dirname "$0")/.."
python_version=3.13
torch_version=2.14.1
environment="$PWD/.venv-newest"
python="$environment/bin/python"

# Each stamp is written last, so that an interrupted install starts again.
stamp="$environment/.python-$python_version-torch-$torch_version"
if [ ! -f "$stamp" ]; then
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is not on PATH. It installs a CPU build of torch $torch_version in .venv-newest; install it and retry." >&2
        exit 1
    fi
    rm -rf "$environment"
    micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge \
        "python=$python_version" pip "pytorch=$torch_version=cpu_generic*"
    touch "$stamp"
fi
if [ ! "$environment/.packages" -nt pyproject.toml ] || [ ! "$environment/.packages" -nt constraints.txt ]; then
    grep -v '^torch==' constraints.txt > "$environment/constraints.txt"
    "$python" -m pip install --quiet --disable-pip-version-check --constraint "$environment/constraints.txt" \
        "torch==$torch_version" pytest pytest-timeout pytest-xdist torchmetrics --editable '.[digits]'
    touch "$environment/.packages"
fi

if [ $# -gt 0 ]; then
    exec "$python" -m pytest "$@"
fi
exec bash scripts/test-core.sh "$python"
