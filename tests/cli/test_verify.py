import json
from pathlib import Path

import pytest

from accel.cli import main
from tests.cli.helpers import in_new_process, refusal

PROGRAMS = "tests.testing.programs"


@pytest.fixture(autouse=True)
def _find_the_programs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def config(model, data="Points", **trainer):
    sections = {"model": f"{PROGRAMS}.{model}", "data": f"{PROGRAMS}.{data}", "trainer": {"max_epochs": 3, **trainer}}
    Path("run.yaml").write_text(json.dumps(sections))
    return "run.yaml"


def checks(capsys, *words, status):
    assert main(["verify", *words, "--json"]) == status, capsys.readouterr()
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] == (status == 0)
    return {check["name"]: check for check in report["checks"]}


def test_a_bad_config_exits_with_2(capsys):
    assert "model.lrr" in refusal(capsys, "verify", "text", "model.lrr=3")


@pytest.mark.slow
@pytest.mark.parametrize("words", [["text"], ["ddp"], ["digits", "--simulate", "hpu:2"]])
def test_the_shipped_configs_pass(words):
    if "digits" in words:
        pytest.importorskip("sklearn")
    lines = in_new_process("verify", *words).stdout.splitlines()
    assert [line.split()[:2] for line in lines if line.startswith(("pass", "skip"))] == [
        ["pass", name] for name in ("repeatable", "resume", "accumulate", "ranks")
    ]
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_config_for_a_cluster_runs_here_and_writes_nothing(capsys, tmp_path):
    logger = {"class_path": f"{PROGRAMS}.Service", "init_args": {"save_dir": str(tmp_path / "logs")}}
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "${trainer.logger.init_args.save_dir}/best"}}
    cluster = {"accelerator": "hpu", "devices": 8, "num_nodes": 4, "strategy": "fsdp", "precision": "bf16-mixed"}
    path = config("Validated", logger=logger, callbacks=[saver], default_root_dir=str(tmp_path / "root"), **cluster)
    found = checks(capsys, path, "ckpt_path=last", status=0)
    assert [check["status"] for check in found.values()] == ["pass"] * 4
    assert "two ranks" in found["repeatable"]["detail"]
    assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "data", "trainer", "name", "cause"),
    [
        ("CountsInClass", "Points", {}, "resume", "CountsInClass.epochs_done"),
        ("ManualSum", "Points", {}, "ranks", "is a sum"),
        ("DividesByRanks", "Points", {}, "ranks", "number of ranks"),
        ("Net", "Stream", {"devices": 2, "max_steps": 100}, "ranks", "does not shard itself"),
    ],
)
def test_a_fault_exits_with_1_and_its_cause(model, data, trainer, name, cause, capsys):
    found = checks(capsys, config(model, data, accelerator="cpu", **trainer), status=1)
    assert [check["name"] for check in found.values() if check["status"] == "fail"] == [name], found
    assert cause in found[name]["cause"]
