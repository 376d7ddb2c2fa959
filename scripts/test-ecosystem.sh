#!/usr/bin/env bash
# Runs libraries that are built on Lightning under `accel run --lightning`. Arguments go to pytest.
# The first run builds .venv-ecosystem; later runs reuse it until the requirements change.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="$PWD/.venv-ecosystem"
tests=tests/compat/ecosystem

stamp="$(cat pyproject.toml "$tests/requirements.txt" | cksum) $PWD"
if [ "$(cat "$venv/.requirements" 2>/dev/null)" != "$stamp" ]; then
    "${PYTHON:-python3}" -m venv "$venv"
    # Most of these packages' files are never imported, so compiling them would be wasted.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
        torch==2.13.0 --requirement "$tests/requirements.txt" --editable .
    echo "$stamp" >"$venv/.requirements"
fi

export RAY_USAGE_STATS_ENABLED=0 DO_NOT_TRACK=1
exec "$venv/bin/python" -m pytest -m ecosystem "$tests" "$@"
