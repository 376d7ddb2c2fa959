# Sourced, from the repository's root, by the scripts that build an environment of their own. They set $environment first.
# Each stamp is written last, so that an interrupted install starts again.
python="$environment/bin/python"

# Most files of these packages are never imported. So installs compile nothing, and imports keep what they compile.
unset PYTHONDONTWRITEBYTECODE

# conda_install FOLDER PACKAGE...: makes the folder anew unless it holds these packages.
conda_install() {
    local folder="$1"
    shift
    [ "$(cat "$folder/.conda-packages" 2> /dev/null)" != "$*" ] || return 0
    if ! command -v micromamba > /dev/null; then
        echo "micromamba is not on PATH. These tests take $* from conda-forge: install micromamba and run again." >&2
        exit 1
    fi
    rm -rf "$folder"
    micromamba create --yes --quiet --no-pyc --prefix "$folder" --override-channels --channel conda-forge "$@"
    echo "$*" > "$folder/.conda-packages"
}

# pip_install ARGUMENT...: installs pytest and the arguments, unless they and the files that they name are as before.
pip_install() {
    local argument stamp files=(pyproject.toml)
    for argument; do
        [ ! -f "$argument" ] || files+=("$argument")
    done
    stamp="$(cat "${files[@]}" | cksum) $PWD $*"
    if [ "$(cat "$environment/.pip-packages" 2> /dev/null)" != "$stamp" ]; then
        [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$environment"
        "$python" -m pip install --quiet --disable-pip-version-check --no-compile pytest pytest-timeout "$@"
        echo "$stamp" > "$environment/.pip-packages"
    fi
    "$python" scripts/spare_gc.py
}

# install_core ARGUMENT...: accel and what test_core needs, with the torch that the arguments name.
install_core() {
    grep -v '^torch==' constraints.txt > "$environment/constraints.txt"
    pip_install --constraint "$environment/constraints.txt" pytest-xdist torchmetrics --editable '.[digits]' "$@"
}

# The quick suite, less the files that are about libraries which are missing here. Single tests skip themselves.
test_core() {
    "$python" -m pytest -n "${WORKERS:-2}" --dist loadfile \
        --ignore-glob='*_parity.py' --ignore=tests/loggers/test_libraries.py --ignore=tests/test_wheel.py \
        -m 'not slow and not xla and not vgf and not ecosystem and not cluster' "$@"
}
