#!/usr/bin/env bash
# Runs the tests marked `cluster` against real SLURM, MPI, torchrun, Ray and MLflow. Arguments go to pytest.
# The first run installs Debian packages, and builds .venv-cluster on top of .venv (or of $BASE_VENV).
set -euo pipefail
cd "$(dirname "$0")/.."
base="${BASE_VENV:-$PWD/.venv}"
venv="$PWD/.venv-cluster"
requirements=tests/cluster/requirements.txt
packages=(iproute2 mpich munge openmpi-bin slurm-client slurmctld slurmd)
isolated=(unshare --net --mount --uts --ipc --pid --fork --mount-proc --kill-child)

skip() {
    echo "Skipping the cluster tests: $1." >&2
    exit 0
}
[ "$(uname -s)" = Linux ] || skip "they need Linux"
[ "$(id -u)" = 0 ] || skip "they need root, to make hosts out of network namespaces"
"${isolated[@]}" true 2> /dev/null || skip "namespaces cannot be made here"

if ! hash ip mpiexec.mpich munged mpirun.openmpi sbatch slurmctld slurmd 2> /dev/null; then
    hash apt-get 2> /dev/null || skip "without apt-get, install what Debian calls ${packages[*]}"
    (
        # Debian starts a daemon when it installs one, unless this program forbids it.
        if [ ! -e /usr/sbin/policy-rc.d ]; then
            trap 'rm -f /usr/sbin/policy-rc.d' EXIT
            printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
            chmod +x /usr/sbin/policy-rc.d
        fi
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq -o DPkg::Lock::Timeout=600 --no-install-recommends \
            "${packages[@]}" > /dev/null
    )
fi
"${isolated[@]}" ip link add probe type bridge 2> /dev/null || skip "this kernel cannot join namespaces by a bridge"

[ -n "${BASE_VENV:-}" ] || make --no-print-directory .venv/.dev # Not before, so that a skip installs nothing.
stamp="$(cksum < "$requirements") $base $PWD"
if [ "$(cat "$venv/.requirements" 2> /dev/null)" != "$stamp" ]; then
    "$base/bin/python" -m venv --clear --without-pip "$venv"
    site='import sysconfig; print(sysconfig.get_path("purelib"))'
    echo "import site; site.addsitedir('''$("$base/bin/python" -c "$site")''')" > "$("$venv/bin/python" -c "$site")/base.pth"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --no-warn-conflicts \
        --requirement "$requirements"
    echo "$stamp" > "$venv/.requirements"
fi

export PATH="$venv/bin:$base/bin:$PATH" PYTHONPATH="$PWD" ACCEL_TEST_NAMESPACE=1
export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true DO_NOT_TRACK=1 AWS_EC2_METADATA_DISABLED=true
unset PYTHONDONTWRITEBYTECODE # Nothing was compiled when it was installed, and many processes import the same files.
# The tests get a network with only loopback. When the shell in there ends, however it does, the kernel removes every
# process, mount and network that they made.
exec "${isolated[@]}" bash -c 'ip link set lo up && python -m pytest -m cluster -o testpaths=tests/cluster "$@"; exit' - "$@"
