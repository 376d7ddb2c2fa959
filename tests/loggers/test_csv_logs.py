import os
import random
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

from accel.errors import MisconfigurationException
from accel.loggers import CSVLogger
from tests.callbacks.runs import Scripted, column, fit, names, rows
from tests.loggers.resuming import EXPECTED, crash_and_resume

FILE = Path("lightning_logs/version_0/metrics.csv")


def test_each_run_has_its_folder():
    first, second = CSVLogger("."), CSVLogger(".")
    assert os.listdir() == []
    fit(logger=first)
    fit(logger=second)
    assert (first.version, second.version) == (0, 1)
    assert column("score", second.log_dir) == [(3, -4), (7, -8)]


def test_rows_survive_columns_that_come_and_go():
    rng, logger, logged = random.Random(0), CSVLogger(".", prefix="p", flush_logs_every_n_steps=3), []
    choices = ["a", "b,c", 'd"e', "f\ng", "é", "h\ri", " j "]
    for step in range(60):
        row = {name: rng.random() for name in rng.sample(choices[: 2 + step // 10], 2)}
        logger.log_metrics({name: torch.tensor([v], dtype=torch.float64) for name, v in row.items()}, step)
        logged.append({"step": step, **{f"p-{name}": value for name, value in row.items()}})
    logger.finalize("success")
    assert [{name: float(cell) for name, cell in row.items() if cell} for row in rows()] == logged


def test_names_and_text_are_not_formulas():
    logger = CSVLogger(".")
    logger.log_metrics({"=1+1": -1.0, "-x": 2, "@y": "+SUM(A1)", " =z": 3, "'=1+1": 4}, 0)
    logger.save()
    assert rows() == [{"'=1+1": "-1.0", "'-x": "2", "'@y": "'+SUM(A1)", "' =z": "3", "''=1+1": "4", "step": "0"}]


def test_hyperparameters_are_plain_yaml():
    CSVLogger(".").log_hyperparams(Namespace(p=Path("é"), n=np.float32(0.5), c=OmegaConf.create({"a": [1]}), k=int))
    saved = yaml.safe_load(FILE.with_name("hparams.yaml").read_text(encoding="utf-8"))
    assert saved == {"p": "é", "n": 0.5, "c": {"a": [1]}, "k": "int"}


@pytest.mark.parametrize("every", [3, 4])
def test_a_resumed_run_has_the_rows_of_one_that_never_stopped(every):
    crash_and_resume(lambda: CSVLogger("."), every)
    assert names("lightning_logs") == ["version_0"]
    assert {name: [step for step, _ in column(name)] for name in EXPECTED} == EXPECTED
    assert FILE.with_name("metrics.csv.dropped-1").exists()


def test_a_moved_run_goes_on_and_a_strangers_log_is_left_alone():
    fit(default_root_dir="a", max_epochs=1)
    shutil.move("a", "moved")
    checkpoint = next(Path("moved").rglob("*.ckpt"))
    fit(default_root_dir="moved", ckpt_path=checkpoint)
    assert [step for step, _ in column("loss", "moved/lightning_logs/version_0")] == list(range(8))

    fit()
    before = FILE.read_bytes()
    assert fit(ckpt_path=checkpoint).logger.version == 1
    assert FILE.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_that_was_cut_or_saved_by_an_editor_goes_on(encoding):
    fit(max_epochs=1)
    FILE.write_bytes((FILE.read_text() + "1,0.5").encode(encoding))
    fit(ckpt_path="last")
    assert [step for step, _ in column("loss")] == list(range(8))
    assert [step for step, _ in column("epoch")] == [int(row["step"]) for row in rows()]


def test_a_version_used_again_sets_the_old_rows_aside():
    fit(logger=CSVLogger(".", version=0))
    before = FILE.read_bytes()
    fit(logger=CSVLogger(".", version=0), max_epochs=1)
    assert len(column("loss")) == 4
    assert FILE.with_name("metrics.csv.dropped-1").read_bytes() == before


def test_a_killed_run_leaves_whole_rows():
    code = """
from accel.loggers import CSVLogger
logger = CSVLogger(".", flush_logs_every_n_steps=1)
for step in range(10**9):
    logger.log_metrics({"loss": 0.5, f"new{step // 3}": 1}, step)
    if step == 100:
        print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert len(rows()) > 100
    assert column("loss") == [(step, 0.5) for step in range(len(rows()))]


def test_a_folder_that_cannot_be_made_is_named():
    Path("file").touch()
    with pytest.raises(MisconfigurationException, match="Cannot write logs to file"):
        fit(logger=CSVLogger("file"))


def test_another_jobs_record_is_never_overwritten():
    def job(*records):
        logger = CSVLogger(".", version=0)
        for record in records:
            logger.log_hyperparams(record)
        return {path.name: yaml.safe_load(path.read_text()).get("lr") for path in FILE.parent.glob("*.yaml")}

    alike = [object(), object()]
    assert job({"lr": 9}, {"lr": 1, "o": alike[0], "n": float("nan")}) == {"hparams.yaml": 1}
    first = FILE.with_name("hparams.yaml").read_bytes()
    assert job({"lr": 1}, {"o": alike[1], "n": float("nan")}) == {"hparams.yaml": 1}
    for _ in range(2):
        assert job({"lr": 2}) == {"hparams.yaml": 1, "hparams-2.yaml": 2}
    assert job({"lr": 1, "more": 0})["hparams-3.yaml"] == 1
    assert FILE.with_name("hparams.yaml").read_bytes() == first


def test_a_job_that_resumes_anothers_run_is_warned_and_loses_nothing_of_it():
    fit(model=Scripted(), max_epochs=1)
    record, before = FILE.with_name("hparams.yaml").read_bytes(), column("score")
    with pytest.warns(UserWarning, match="metric \\('score' there, 'other' here\\)"):
        fit(model=Scripted(metric="other"), ckpt_path="last")
    assert (FILE.with_name("hparams.yaml").read_bytes(), column("score")) == (record, before)
    assert FILE.with_name("hparams-2.yaml").read_text() == "metric: other\n"


def test_two_jobs_in_one_file_keep_their_columns():
    first, second = CSVLogger(".", version=0), CSVLogger(".", version=0)
    for step, (logger, name) in enumerate([(first, "b"), (second, "a"), (first, "b")]):
        if logger is second:
            logger.resume({}, step)
        logger.log_metrics({name: step}, step)
        logger.save()
    assert (column("a"), column("b")) == ([(1, 1)], [(0, 0), (2, 2)])


@pytest.mark.parametrize("argument", ["save_dir", "name", "version"])
def test_a_nul_in_the_folder_is_named(argument):
    with pytest.raises(MisconfigurationException, match="NUL character"):
        CSVLogger(**{"save_dir": ".", argument: "a\0"})
