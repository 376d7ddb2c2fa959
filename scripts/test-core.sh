#!/usr/bin/env bash
# Runs the core's quick tests with the given Python. Of the optional libraries, it needs only torchmetrics and scikit-learn.
set -euo pipefail
cd "$(dirname "$0")/.."

# Folders are named, because collecting the others would import packages that are not installed.
core=(tests/test_*.py tests/{accelerators,callbacks,checkpoint,compat,config,data,distributed,engine,strategies,testing,trainer})
core+=(tests/loggers/test_csv_logs.py)
mapfile -t core < <(printf '%s\n' "${core[@]}" | grep -v test_wheel)
exec "$1" -m pytest -n 2 --dist loadfile -m 'not xla and not slow and not ecosystem' --ignore-glob="*_parity.py" "${core[@]}"
