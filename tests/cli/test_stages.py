import json
import re
import socket
import sys
from pathlib import Path

import pytest
import torch
import yaml

from accel.cli import main
from tests.cli.helpers import PROJECT, TINY, in_new_process, refusal, results, write_project, write_text
from tests.strategies.runner import run


@pytest.fixture(autouse=True)
def _keep_the_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def weights(run):
    return torch.load(run["checkpoint"])["state_dict"]


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def test_the_saved_config_repeats_a_run_that_had_no_seed(capsys, monkeypatch):
    words = ["fit", "text", *TINY, write_text(), "seed_everything=null", "trainer.max_steps=3"]
    first, second = results(capsys, *words), results(capsys, *words)
    assert first["metrics"] != second["metrics"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = results(capsys, "fit", first["config"])
    assert_same_weights(first, again)
    assert Path(again["config"]).read_text() == Path(first["config"]).read_text()
    assert Path(again["config"]).parent == Path(again["checkpoint"]).parents[1]


def test_one_command_serves_a_job_that_is_stopped(capsys):
    project = write_project()
    stopped = results(capsys, "fit", project, "ckpt_path=last", "trainer.max_steps=4")
    resumed = results(capsys, "fit", project, "ckpt_path=last")
    assert (stopped["step"], resumed["step"]) == (4, 6)
    assert Path(stopped["config"]).parent == Path(resumed["config"]).parent
    assert "max_steps: 4" in Path(stopped["config"]).read_text()
    assert_same_weights(resumed, results(capsys, "fit", resumed["config"]))


def test_evaluation_uses_the_weights_and_the_seed_of_the_checkpoint(capsys):
    project = write_project()
    fit = results(capsys, "fit", project)
    loss = pytest.approx(fit["metrics"]["val_loss"])
    assert results(capsys, "validate", "--ckpt", fit["checkpoint"], project)["metrics"] == {"val_loss": loss}
    tested = results(capsys, "test", project, "--ckpt", "last", "trainer.devices=1")
    assert tested["metrics"] == {"test_loss": loss}
    assert results(capsys, "test", tested["config"])["metrics"] == {"test_loss": loss}

    predicted = results(capsys, "predict", project, f"ckpt_path={fit['checkpoint']}")
    batches = torch.load(predicted["output"])
    assert (torch.cat(batches) - 1).square().mean().item() == loss
    assert predicted["predictions"] == [batch.tolist() for batch in batches]
    assert main(["predict", project, "--ckpt", "last", "--output", "mine.pt"]) == 0
    assert "Predictions: mine.pt" in capsys.readouterr().out
    torch.testing.assert_close(torch.load("mine.pt"), batches)


def test_evaluating_initial_weights_is_announced(capsys):
    assert main(["test", write_project()]) == 0
    assert "No checkpoint was given" in capsys.readouterr().err


def test_the_plans_lines_stay_together(capsys):
    words = ["fit", "text", *TINY, write_text(), "trainer.max_epochs=1", "--ckpt", "last"]
    for before in ("so training starts fresh", "Resuming from"):
        assert main(words) == 0
        assert re.search(rf"{before}.*\nPlan: .*\n(  .*\n)*  optimizer: AdamW", capsys.readouterr().err)


def test_a_damaged_checkpoint_fails_the_run(capsys):
    Path("bad.ckpt").write_text("not a checkpoint")
    assert "bad.ckpt" in refusal(capsys, "test", write_project(), "--ckpt", "bad.ckpt", status=1)


def test_a_run_without_a_logger_leaves_the_users_config_alone(capsys):
    text = "trainer: {logger: false}  # mine\n"
    Path("config.yaml").write_text(text)
    assert Path(results(capsys, "fit", write_project(), "config.yaml")["config"]).name == "config-2.yaml"
    assert Path("config.yaml").read_text() == text


def test_print_config_needs_no_device_and_writes_nothing(capsys):
    assert main(["fit", "text", "--print-config", "trainer.accelerator=hpu", "data.context=7"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["context"] == 7
    assert not list(Path().iterdir())


def test_plan_builds_no_model_and_touches_no_data(capsys):
    plan = results(capsys, "plan", "ddp", "model.width=0", "data.path=absent.txt", "trainer.precision=bf16")
    assert (plan["strategy"], plan["backend"], plan["precision"]) == ("ddp", "gloo", "bf16-mixed")
    assert not list(Path().iterdir())


def test_a_file_with_an_equals_sign_is_a_config(capsys):
    Path("lr=1.yaml").write_text("trainer: {precision: 64, accelerator: cpu}")
    assert results(capsys, "plan", "text", "lr=1.yaml")["precision"] == "64-true"


def test_an_error_in_a_step_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        main(["fit", write_project(PROJECT.replace("- 1).square()", "- 1 / 0).square()"))])


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--nproc-per-node=2"]], ids=["own", "torchrun"]
)
def test_two_ranks_share_a_drawn_seed_and_report_once(launcher, capsys):
    if launcher:
        launcher = [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    two = json.loads(in_new_process("fit", write_project(), "ddp", "--json", launcher=launcher).stdout)
    assert list(Path().resolve().rglob("config*.yaml")) == [Path(two["config"]).resolve()]
    sys.path.insert(0, "project")
    one = ["trainer.devices=1", "trainer.strategy=auto", "trainer.accumulate_grad_batches=2"]
    torch.testing.assert_close(weights(two), weights(results(capsys, "fit", two["config"], *one)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_text_model_on_two_ranks(strategy, capsys):
    words = [*TINY, write_text(), "trainer.max_epochs=1"]
    two = json.loads(in_new_process("fit", "ddp", *words, f"trainer.strategy={strategy}", "--json").stdout)
    one = results(capsys, "fit", "text", *words, "trainer.accumulate_grad_batches=2")
    assert two["metrics"]["val_loss"] == pytest.approx(one["metrics"]["val_loss"], abs=1e-5)
    assert len(two["report"]["sample"]) > 100


@pytest.mark.slow
def test_a_mistake_that_all_ranks_find_is_shown_once():
    project = write_project(PROJECT.replace("def test_step", "def other_step"))
    errors = in_new_process("test", project, "ddp", status=2).stderr
    assert errors.count("accel: error") == 1 and "Traceback" not in errors


@pytest.mark.slow
def test_a_cuda_model_is_built_under_migration():
    project = write_project(PROJECT.replace("Linear(2, 1)", "Linear(2, 1).cuda()") + "ONE = torch.ones(1).cuda()\n")
    assert json.loads(in_new_process("fit", project, "trainer.migrate=true", "--json").stdout)["step"] == 6


def test_accented_text_is_printed_in_an_ascii_locale():
    Path("text.txt").write_text("éèàçé éèà " * 200, encoding="utf-8")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": None}
    result = run(["-m", "accel", "fit", "text", "data.path=text.txt", "trainer.max_steps=1"], locale)
    assert result.status == 0, result.output
    assert "\\xe9" in result.output
