#!/usr/bin/env bash
# Runs the quick tests on the newest Python and torch that accel is tested with, without its optional libraries.
# Arguments replace the default selection: `scripts/test-newest.sh tests/trainer -k resume`.
# NEWEST_PYTHON and NEWEST_TORCH choose others. On Linux the first run builds 5.6 GB, since PyPI's torch brings CUDA.
set -euo pipefail
cd "$(dirname "$0")/.."
environment="$PWD/.venv-newest"
. scripts/environment.sh

conda_install "$environment" "python=${NEWEST_PYTHON:-3.14}" pip
install_core "torch==${NEWEST_TORCH:-2.14.1}"

if [ $# -gt 0 ]; then
    exec "$python" -m pytest "$@"
fi
test_core
