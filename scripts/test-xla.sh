#!/usr/bin/env bash
# Runs the tests marked `xla`, and the core's tests, on torch 2.9 with the real torch_xla on its CPU device.
# Arguments replace the default selection: `scripts/test-xla.sh tests/strategies/test_xla.py -k resume`.
set -euo pipefail
cd "$(dirname "$0")/.."
environment="$PWD/.venv-xla"
python="$environment/bin/python"

if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "torch_xla has builds for x86-64 Linux only, and this is $(uname -sm)." >&2
    exit 1
fi

# Each stamp is written last, so that an interrupted install starts again.
if [ ! -f "$environment/.torch" ]; then
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is not on PATH. It installs a CPU build of torch 2.9 in .venv-xla; install it and retry." >&2
        exit 1
    fi
    rm -rf "$environment"
    micromamba create --yes --quiet --prefix "$environment" --override-channels --channel conda-forge \
        python=3.11 pip 'pytorch=2.9.1=cpu_generic*'
    touch "$environment/.torch"
fi
if [ ! "$environment/.packages" -nt pyproject.toml ] || [ ! "$environment/.packages" -nt constraints.txt ]; then
    grep -v '^torch==' constraints.txt > "$environment/constraints.txt"
    "$python" -m pip install --quiet --disable-pip-version-check --constraint "$environment/constraints.txt" \
        torch==2.9.1 torch_xla==2.9.0 pytest pytest-timeout pytest-xdist torchmetrics --editable '.[digits]'
    touch "$environment/.packages"
fi

# Without TPU_SKIP_MDS_QUERY, torch_xla may ask a cloud metadata server about TPUs. Its extension links to libpython.
export PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1
export LD_LIBRARY_PATH="$environment/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

if [ $# -gt 0 ]; then
    exec "$python" -m pytest "$@"
fi
# Files are named, because collecting the others would import packages that are not installed here.
mapfile -t marked < <(grep -rl --include='test_*.py' 'mark\.xla' tests)

status=0
"$python" -m pytest -n 2 --dist loadfile -m xla "${marked[@]}" || status=1
bash scripts/test-core.sh "$python" || status=1
exit $status
