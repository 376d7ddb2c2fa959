import io
import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from shutil import copytree

import pytest
import torch
import torch.utils.serialization

import accel
from accel.callbacks import ModelCheckpoint
from accel.cli import main
from accel.loggers import CSVLogger, TensorBoardLogger
from tests.callbacks.runs import Scripted, fit
from tests.cli.helpers import PROJECT, refusal, results, write_project
from tests.loggers.resuming import EXPECTED, crash_and_resume

pytest.importorskip("plotext")
STORED = Path(__file__).parents[1] / "checkpoint"


def shown(capsys, *words, status=0):
    capsys.readouterr()
    assert main(["show", *map(str, words)]) == status
    return capsys.readouterr()


def checkpoint(capsys, path):
    (report,) = results(capsys, "show", path)["checkpoints"]
    assert report["whole"] is True
    return report


def log(folder, hparams, **curves):
    logger = CSVLogger(folder, name="", version="")
    logger.log_hyperparams(hparams)
    for name, values in curves.items():
        for step, value in enumerate(values):
            logger.log_metrics({name: value}, step)
    logger.save()


def flip(path, where):
    data = bytearray(path.read_bytes())
    data[data.index(where) + len(where)] ^= 1
    path.write_bytes(data)


def test_a_checkpoint_shows_its_step_hyperparameters_scores_and_sizes(capsys):
    fit(ModelCheckpoint("c", monitor="score", save_last=True), model=Scripted([3, 5]))
    report = checkpoint(capsys, "c/last.ckpt")
    assert (report["step"], report["format"], report["hyperparameters"]) == (8, 2, {"metric": "score"})
    assert (report["scores"]["score"], report["scores"]["score (best so far)"]) == (5, 3)
    assert (report["parts"]["weights/layer"], report["parts"]["optimizers"]) == (12, 12)
    assert report["bytes"] == os.path.getsize("c/last.ckpt")
    assert shown(capsys, "c").out.count(": whole") == 2


@pytest.mark.parametrize("name", ["format_1.ckpt", "format_2.ckpt", "format_1_sharded.ckpt"])
def test_every_stored_format_is_read(capsys, name):
    report, path = checkpoint(capsys, STORED / name), STORED / name
    saved = torch.load(path / "meta.ckpt" if path.is_dir() else path, weights_only=True)
    assert (report["step"], report["format"], report["sharded"]) == (saved["global_step"], int(name[7]), path.is_dir())
    assert any(part.startswith("weights/") for part in report["parts"])


def test_the_engines_checkpoint_counts_tied_weights_once(capsys):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    accel.Engine(accelerator="cpu").save("own.ckpt", {"model": model, "step": 7, "note": "hi"})
    report = checkpoint(capsys, "own.ckpt")
    assert (report["step"], report["values"], report["parts"]["model"]) == (7, {"note": "hi"}, 64)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_lightnings_pickled_objects_are_not_run(capsys):
    saved = {
        "pytorch-lightning_version": "2.6.0",
        "global_step": 9,
        "state_dict": {"net.weight": torch.ones(5, dtype=torch.bfloat16)},
        "callbacks": {"saver": {"monitor": "loss", "best_model_score": torch.tensor([1.0, 0.25])[1]}},
        "hyper_parameters": {"own": MakesAFolder(), "args": Namespace(lr=0.5), "root": Path("/a/b")},
    }
    torch.save(saved, "theirs.ckpt")
    report = checkpoint(capsys, "theirs.ckpt")
    assert not Path("ran").exists()
    assert (report["step"], report["holds_pickles"], report["scores"]) == (9, True, {"loss (best so far)": 0.25})
    assert report["hyperparameters"].items() >= {("args/lr", 0.5), ("root", "/a/b")}
    assert report["parts"]["weights/net"] == 10


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_lightnings_sharded_folder_is_read(capsys):
    from torch.distributed.checkpoint import save

    state = {"state_dict": {"net.weight": torch.ones(5)}, "optimizer_0": {"lr": 0.1}}
    save(state, checkpoint_id="theirs.ckpt", no_dist=True)
    torch.save({"global_step": 3, "pytorch-lightning_version": "2.6.0"}, "theirs.ckpt/meta.pt")
    report = checkpoint(capsys, "theirs.ckpt")
    assert (report["step"], report["parts"]) == (3, {"weights/net": 20})


def test_damage_exits_1_and_the_other_paths_are_still_shown(capsys):
    data = (STORED / "format_2.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(data[:-100])
    Path("flipped.ckpt").write_bytes(data)
    flip(Path("flipped.ckpt"), b"global_step")
    flip(next(copytree(STORED / "format_1_sharded.ckpt", Path("shards.ckpt")).glob("*.distcp")), b"_rebuild_tensor")
    output = shown(capsys, "cut.ckpt", "flipped.ckpt", "shards.ckpt", STORED / "format_2.ckpt", "--json", status=1)
    assert [report["whole"] for report in json.loads(output.out)["checkpoints"]] == [False, False, False, True]
    assert "cut.ckpt is truncated" in output.err


def test_what_cannot_be_checked_is_called_neither_whole_nor_damaged(capsys):
    torch.save({"step": 3}, "old.pt", _use_new_zipfile_serialization=False)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"step": 3}, "fast.pt")
    Path("model.safetensors").write_text("another format")
    reports = json.loads(shown(capsys, "old.pt", "fast.pt", "model.safetensors", "--json", status=1).out)["checkpoints"]
    assert [(report["whole"], report["step"]) for report in reports] == [(None, 3), (None, 3), (None, None)]


def test_odd_files_cost_only_their_own_part(capsys):
    circle = {"step": 3}
    circle["self"] = circle
    torch.save(circle, "circle.pt")
    assert checkpoint(capsys, "circle.pt")["step"] == 3
    log("run", {}, loss=[1e308, -1e308, 2, 1])
    Path("run/hparams.yaml").write_text("flag: !!bool maybe")
    output = shown(capsys, "run", status=1)
    assert "hparams.yaml is damaged" in output.err and "not drawn: 2 of" in output.out
    Path("run/hparams.yaml").unlink()
    Path("run/metrics.csv").write_text(",step,loss\n0,1,0.5\n")
    assert list(results(capsys, "show", "run")["runs"][0]["metrics"]) == ["loss"]
    Path("run/metrics.csv").write_text("step,loss,loss\n1,0.5,2\n")
    assert "several columns named 'loss'" in shown(capsys, "run", status=1).err


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_a_folder_of_links_to_runs_shows_each_once(capsys):
    log("run", {}, loss=[1])
    Path("chosen").mkdir()
    for name, target in {"a": "../run", "b": "../run", "circle": "."}.items():
        Path("chosen", name).symlink_to(target)
    assert len(results(capsys, "show", "chosen")["runs"]) == 1


def test_secrets_that_another_program_saved_are_not_shown(capsys):
    options = {"storage_options": {"secret": "hidden", "region": "north"}}
    torch.save({**options, "https://me:hidden@host": options}, "theirs.pt")
    log("run", {}, loss=[1])
    Path("run/config.yaml").write_text(json.dumps({"trainer": options}))
    Path("run/hparams.yaml").write_text("storage_options: {secret: hidden ]")
    output = shown(capsys, "theirs.pt", "run", status=1)
    assert "hidden" not in "".join(output) and output.out.count("north") == 3


def test_runs_stand_side_by_side_with_only_the_settings_that_differ(capsys):
    log("runs/v10", {"lr": 0.1, "width": 8}, val_loss=[3, 1, float("nan")], val_acc=[0.25, 0.75, 0.5], norm=[1, 3, 2])
    log("runs/v2", {"lr": 0.01, "width": 8}, val_loss=[4, 3, 2])
    found = results(capsys, "show", "runs")
    assert (found["differing"], [Path(run["path"]).name for run in found["runs"]]) == (["lr"], ["v2", "v10"])
    metrics = found["runs"][1]["metrics"]
    best = [metrics[name]["best"] for name in ("val_loss", "val_acc", "norm")]
    assert best == [{"step": 1, "value": 1}, {"step": 1, "value": 0.75}, None]
    lines = [" ".join(line.split()) for line in shown(capsys, "runs").out.splitlines()]
    assert {"lr 0.01 0.1", "val_loss, best 2 at 2 1 at 1", "val_loss, last 2 at 2 nan at 2"} <= set(lines)
    assert {"norm, max - 3 at 1", "val_loss by step * v2 o v10"} <= set(lines)
    assert "norm" not in shown(capsys, "runs", "--metric", "val_*").out


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_a_resumed_run_shows_each_step_once(capsys, logger):
    if logger is TensorBoardLogger:
        pytest.importorskip("tensorboard")
    crash_and_resume(lambda: logger("."), 3)
    (run,) = results(capsys, "show", "lightning_logs")["runs"]
    assert {name: [step for step, _ in metric["curve"]] for name, metric in run["metrics"].items()} == EXPECTED


def test_logs_that_a_spreadsheet_saved_read_the_same_and_a_cut_one_exits_1(capsys):
    Path("run").mkdir()
    for text, encoding in [("step,loss\r\n1,0.5", "utf-8-sig"), ("Step;loss\n1;0,5\n;\n", "utf-16")]:
        Path("run/metrics.csv").write_bytes(text.encode(encoding))
        assert results(capsys, "show", "run")["runs"][0]["metrics"]["loss"]["curve"] == [[1, 0.5]]
    Path("run/metrics.csv").write_text("step,loss\n1,0.5\n2,#VALUE!\n")
    assert "#VALUE!" in shown(capsys, "run").err
    Path("run/hparams.yaml").write_text("own: !!python/object/apply:os.mkdir [ran]\n")
    Path("run/metrics.csv").write_text("loss,step\n0.5,1\n0.2")
    output = shown(capsys, "run/metrics.csv", status=1)
    assert "line 3" in output.err and "0.5 at 1" in output.out
    assert not Path("ran").exists()


def test_a_users_text_stays_text_in_the_terminal_and_the_image(capsys):
    pytest.importorskip("matplotlib")
    log("[red]$a^$", {"[/b]": ":smile:\x1b[2J"}, **{"=[bold]$x^$": [1, 2]})
    text = shown(capsys, "[red]$a^$").out
    assert all(part in text for part in ("[red]$a^$", "[/b]", ":smile:\\x1b[2J", "\n=[bold]$x^$ by step"))
    assert "\x1b" not in text
    shown(capsys, "[red]$a^$", "--plot", "curves.png")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def test_urls_are_read(capsys, tmp_path):
    url = f"memory://{tmp_path.name}"
    fit(default_root_dir=url)
    found = results(capsys, "show", url, f"{url}/lightning_logs/version_0/checkpoints")
    assert (found["runs"][0]["last_step"], found["checkpoints"][0]["step"]) == (7, 8)


def test_bad_usage_exits_2(capsys):
    log("run", {}, loss=[1])
    Path("empty").mkdir()
    assert "does not exist" in refusal(capsys, "show", "missing")
    assert "holds no checkpoint" in refusal(capsys, "show", "empty")
    assert "'loss'" in refusal(capsys, "show", "run", "--metric", "los")
    assert ".png" in refusal(capsys, "show", "run", "--plot", "run/metrics.csv")
    assert "have none" in refusal(capsys, "show", STORED / "format_2.ckpt", "--plot", "a.png")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_fit_ends_with_the_loss_curve_on_a_terminal(monkeypatch, is_terminal):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", stream)
    assert main(["fit", write_project(PROJECT), "trainer.enable_progress_bar=false"]) == 0
    text = stream.buffer.getvalue()
    assert (b" by step" in text and b"+-----" in text) == is_terminal
    assert b"\\u" not in text
