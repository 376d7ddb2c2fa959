import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.manual import printed_arguments

CHECKOUT = Path(__file__).parents[1]
SOURCES = ("accel", "strategies", "configs")


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout():
    # From a copy, so that the build neither writes into the checkout nor picks up an earlier build's files.
    for name in SOURCES:
        shutil.copytree(
            CHECKOUT / name, Path("source", name), symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, "source")
    run(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "source"
    )  # The wheel comes from the sdist.
    (wheel,) = Path("dist").glob("*.whl")

    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path.relative_to("source") for name in SOURCES for path in Path("source", name).rglob("*.*")]
    assert shipped == {"accel/" + path.as_posix().removeprefix("accel/") for path in files}
    shutil.rmtree("source")

    venv.create("environment", symlinks=os.name != "nt")
    scripts = Path("environment", "Scripts" if os.name == "nt" else "bin").resolve()
    run(sys.executable, "-m", "pip", "--python", "environment", "install", "--no-deps", "--no-index", wheel)
    # A path file lends it torch. Python does not read the path files in there, so the editable accel stays out.
    packages = Path(run(scripts / "python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    where = (
        "import accel, importlib.util as u; print(accel.__file__, u.find_spec('strategies'), u.find_spec('configs'))"
    )
    assert run(scripts / "python", "-c", where).strip() == f"{packages / 'accel' / '__init__.py'} None None"
    results = json.loads(
        run(scripts / "accel", *printed_arguments("README.md", "accel fit"), "trainer.max_steps=3", "--json")
    )
    assert results["step"] == 3
    assert Path(results["checkpoint"]).is_file()
