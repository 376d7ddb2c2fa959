#!/usr/bin/env bash
# Runs the tests marked `vgf` against ExecuTorch and a software Vulkan driver. Arguments go to pytest.
# The first run builds .venv-vgf (2.2 GB); later runs reuse it until the requirements change.
set -euo pipefail
cd "$(dirname "$0")/.."
venv="$PWD/.venv-vgf"
vulkan="$venv/vulkan"

if [ "$(uname -s)" != Linux ]; then
    echo "The VGF tests need Linux, for the software Vulkan driver." >&2
    exit 1
fi
# Debian 12's own lavapipe is too old for Arm's emulation layers.
if [ ! -e "$vulkan/.ready" ] && ! command -v micromamba >/dev/null; then
    echo "The VGF tests take their Vulkan driver from conda-forge. Install micromamba, put it on PATH and run again." >&2
    exit 1
fi

requirements="$(cat pyproject.toml constraints.txt | cksum) $PWD"
if [ "$(cat "$venv/.requirements" 2>/dev/null)" != "$requirements" ]; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt \
        -e ".[vgf,digits]" pytest pytest-timeout
    echo "$requirements" >"$venv/.requirements"
fi
if [ ! -e "$vulkan/.ready" ]; then
    rm -rf "$vulkan"
    micromamba create --yes --quiet --prefix "$vulkan" -c conda-forge mesa-lavapipe libvulkan-loader
    touch "$vulkan/.ready"
fi

export LD_LIBRARY_PATH="$vulkan/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export VK_DRIVER_FILES="$vulkan/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
# Only this folder is collected: other tests import packages that this environment lacks.
exec "$venv/bin/python" -m pytest -m vgf tests/export "$@"
