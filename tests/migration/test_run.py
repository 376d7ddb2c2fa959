from pathlib import Path

import pytest

from accel.cli import main
from tests.migration.helpers import accel_run, python

SCRIPT = """\
import atexit, pickle, sys, threading
import torch
import neighbour

class Mine: pass

def late():
    threading.main_thread().join()
    print("thread", torch.ones(1).to(DEVICE).item())

DEVICE = open("device").read()
print(__name__, __file__, __spec__, sys.argv, sys.path[0], type(pickle.loads(pickle.dumps(Mine()))), __doc__)
atexit.register(lambda: print("exit handler", torch.ones(1, device=DEVICE).item()))
threading.Thread(target=late).start()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(3)",
        *(pytest.param(code, marks=pytest.mark.slow) for code in ("1 / 0", "raise KeyboardInterrupt")),
    ],
)
def test_a_script_behaves_as_under_python(ending):
    Path("project").mkdir()
    Path("project/neighbour.py").touch()
    Path("project/train.py").write_text(SCRIPT + ending, encoding="utf-8-sig", newline="\r\n")
    words = ["project/train.py", "--", "--to", "x", "--help", "--simulate", "", "a b"]
    Path("device").write_text("cpu")
    expected = python(*words, check=False)
    Path("device").write_text("cuda")
    done = accel_run("--to", "cpu", *words, check=False)
    as_a_shell_sees_it = expected.returncode if expected.returncode >= 0 else 128 - expected.returncode
    assert (done.returncode, done.stdout) == (as_a_shell_sees_it, expected.stdout)
    errors, _, report = done.stderr.partition("Migration to cpu")
    assert errors == expected.stderr
    assert "train.py:9: torch.Tensor.to x1" in report and "train.py:13: torch.ones x1" in report


@pytest.mark.slow
def test_a_simulated_cuda_card_is_a_target_too():
    Path("train.py").write_text("import torch; x = torch.ones(1).cuda().half(); print(x.device, x.is_cpu)")
    assert accel_run("--simulate", "cuda", "train.py").stdout == "cuda:0 False\n"


@pytest.mark.cuda
def test_on_cuda_nothing_changes():
    Path("train.py").write_text("import sys, torch; print(torch.ones(1).cuda().device, type(torch.cuda) is type(sys))")
    done = accel_run("train.py")
    assert done.stdout == "cuda:0 True\n" and "Migration" not in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the script"),
        (["missing.py"], "missing.py"),
        (["--to", "gpuu", "train.py"], "no accelerator 'gpuu'"),
        (["--log", "train.py", "train.py"], "would overwrite"),
        (["train.ipynb"], "accel.migrate"),
    ],
)
def test_bad_usage_runs_nothing(words, message, capsys):
    for name in ("train.py", "train.ipynb"):
        Path(name).write_text("open('ran', 'w')")
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("ran").exists() and Path("train.py").read_text() == "open('ran', 'w')"
