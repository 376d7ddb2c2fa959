#!/usr/bin/env bash
# Runs the tests marked `xla` with the real torch_xla on its CPU device, and then the quick tests, on the oldest Python and
# torch that accel accepts. Arguments replace the default selection: `scripts/test-xla.sh tests/strategies/test_xla.py`.
set -euo pipefail
cd "$(dirname "$0")/.."
environment="$PWD/.venv-xla"
. scripts/environment.sh

if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "torch_xla has builds for x86-64 Linux only, and this is $(uname -sm)." >&2
    exit 1
fi

conda_install "$environment" python=3.10 pip 'pytorch=2.9.1=cpu_generic*'
install_core torch==2.9.1 torch_xla==2.9.0

# Without TPU_SKIP_MDS_QUERY, torch_xla may ask a cloud metadata server about TPUs. Its extension links to libpython.
export PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1
export LD_LIBRARY_PATH="$environment/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"

if [ $# -gt 0 ]; then
    exec "$python" -m pytest "$@"
fi
mapfile -t marked < <(grep -rl --include='test_*.py' 'mark\.xla' tests)

status=0
"$python" -m pytest -n "${WORKERS:-2}" --dist loadfile -m xla "${marked[@]}" || status=1
test_core || status=1
exit $status
