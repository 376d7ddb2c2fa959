#!/usr/bin/env bash
# Runs libraries that are built on Lightning under `accel run --lightning`. Arguments go to pytest.
# The first run builds .venv-ecosystem; later runs reuse it until the requirements change.
set -euo pipefail
cd "$(dirname "$0")/.."
environment="$PWD/.venv-ecosystem"
tests=tests/compat/ecosystem
. scripts/environment.sh

pip_install --requirement "$tests/requirements.txt" --editable .

export RAY_USAGE_STATS_ENABLED=0 DO_NOT_TRACK=1
exec "$python" -m pytest -m ecosystem "$tests" "$@"
