import subprocess
import sys

import pytest

from accel.cli import COMMANDS, main
from tests.cli.helpers import refusal


def test_help_does_not_import_torch():
    script = (
        "import sys; from accel.cli import main\n"
        "for words in ['--help'], ['--version'], ['fit', '--help'], ['devices', '-h'], ['plan', '-h']:\n"
        "    assert main(words) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_that_touch_a_device_can_simulate_one(command, capsys):
    assert main([command, "--help"]) == 0
    assert ("--simulate" in capsys.readouterr().out) == (command not in ("scan", "rules", "show"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "commands:"),
        (["fitt"], "Did you mean 'fit'?"),
        (["fit"], "CONFIG"),
        (["fit", "txet"], "Did you mean 'text'?"),
        (["fit", "model.lr=1"], "Name a config"),
        (["fit", "."], "is a folder"),
        (["fit", "text", "--max_epochs=3"], "An override is like"),
        (["fit", "text", "--trainer.max_epochs", "--json"], "needs a value"),
        (["fit", "text", "=3"], "is not like"),
        (["fit", "text", "model.lrr=3"], "command line: model.lrr"),
        (["fit", "text", "model.heads=5"], "command line: model: "),
        (["fit", "text", "model.lr=[1"], "command line: model.lr: this is not valid YAML"),
        (["fit", "text", "--simulate", "hpu:0"], "NAME:COUNT"),
        (["fit", "text", "--simulate", "abacus"], "abacus"),
        (["test", "text", "--ckpt", "absent.ckpt"], "'absent.ckpt' does not exist"),
        (["predict", "text", "--output", "absent/out.pt"], "--output"),
        (["devices", "cdua"], "Did you mean 'cuda'?"),
    ],
)
def test_bad_usage_exits_with_2(words, message, capsys):
    assert message in refusal(capsys, *words)
