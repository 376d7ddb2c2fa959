#!/usr/bin/env bash
# Runs the tests marked `vgf` against ExecuTorch and a software Vulkan driver. Arguments go to pytest.
# The first run builds .venv-vgf (2.2 GB); later runs reuse it until the requirements change.
set -euo pipefail
cd "$(dirname "$0")/.."
environment="$PWD/.venv-vgf"
vulkan="$environment/vulkan"
. scripts/environment.sh

if [ "$(uname -s)" != Linux ]; then
    echo "The VGF tests need Linux, for the software Vulkan driver." >&2
    exit 1
fi

# Debian 12's own lavapipe is too old for Arm's emulation layers.
conda_install "$vulkan" mesa-lavapipe libvulkan-loader
pip_install --constraint constraints.txt --editable '.[vgf,digits]'

export LD_LIBRARY_PATH="$vulkan/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export VK_DRIVER_FILES="$vulkan/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
# Only this folder is collected: other tests import packages that this environment lacks.
exec "$python" -m pytest -m vgf tests/export "$@"
