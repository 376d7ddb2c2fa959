"""Configs in Hydra's forms."""

import sys
from pathlib import Path

import pytest
import torch
from omegaconf import DictConfig

from accel.config.loading import load_config
from accel.errors import MisconfigurationException
from tests.cli.helpers import in_new_process, refusal, results
from tests.config import project
from tests.manual import printed_arguments

FLAT = """
seed: 7
tags: [dev]
train: true
model_name: small
for_the_script: ${its_resolver:1}
model: {_target_: project.Model, optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.1}}
data: {_target_: project.Data}
trainer: {_target_: lightning.Trainer, accelerator: cpu, max_epochs: 1, default_root_dir: "${hydra:runtime.output_dir}"}
callbacks:
  best: {_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: "${trainer.default_root_dir}/best"}
  unused: null
logger:
  csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: "${trainer.default_root_dir}", name: csv}
  wandb: {tags: "${tags}"}
"""
GROUPS = {
    "repo/.project-root": "",
    "repo/conf/train.yaml": "defaults:\n- _self_\n- model: small\n- data: points\n- hydra: default\n- logger: null\n"
    "- experiment: null\n- optional local: default\n"
    "trainer: {accelerator: cpu, max_epochs: 1, default_root_dir: '${hydra:runtime.output_dir}'}\n",
    "repo/conf/model/small.yaml": "_target_: project.Model\nname: 1.10\nsizes: [1]\n",
    "repo/conf/model/large.yaml": "defaults: [small, {net: drop}, _self_]\nsizes: [9]\n",
    "repo/conf/model/net/drop.yaml": "_target_: torch.nn.Dropout\np: 1e-1\n",
    "repo/conf/model/net/relu.yaml": "_target_: torch.nn.ReLU\n",
    "repo/conf/data/points.yaml": "_target_: project.Data\nroot: ${oc.env:PROJECT_ROOT}/data\n",
    "repo/conf/logger/csv.yaml": "csv: {_target_: CSVLogger, save_dir: '${hydra:runtime.output_dir}', name: csv}\n",
    "repo/conf/hydra/default.yaml": "defaults:\n- override job_logging: colorlog\n"
    "run: {dir: 'logs/${hydra.job.name}/${hydra:runtime.choices.model}/${now:%H-%M-%S-%f}'}\n"
    "sweep: {subdir: '${hydra.job.num}'}\n",
    "repo/conf/experiment/big.yaml": "# @package _global_\ndefaults:\n- override /model: large\nseed: 5\n",
}
TRAIN = "repo/conf/train.yaml"


@pytest.fixture
def groups(write, monkeypatch):
    pytest.importorskip("hydra")
    monkeypatch.delenv("PROJECT_ROOT", raising=False)
    write(GROUPS)


def test_the_usual_template_trains_without_hydra(write, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra", None)
    write({"a.yaml": FLAT})
    assert load_config(["a.yaml"]).seed_everything == 7
    notices = capsys.readouterr().err
    assert "own keys train, model_name, for_the_script." in notices
    assert "logger.wandb is left out" in notices
    run = results(capsys, "fit", "a.yaml")
    (output,) = Path("outputs").resolve().glob("*/*")
    assert (Path(run["checkpoint"]).parent, Path(run["config"]).parent) == (output / "best", output / "csv/version_0")
    assert results(capsys, "fit", run["config"])["metrics"] == run["metrics"]


@pytest.mark.parametrize(("key", "slip"), [("trainer", "traner"), ("callbacks", "callback"), ("data", "dtaa")])
def test_a_near_miss_is_refused_only_where_the_known_key_is_absent(write, key, slip):
    write({"a.yaml": f"{FLAT}{slip}: 1", "b.yaml": FLAT.replace(f"\n{key}:", f"\n{slip}:")})
    load_config(["a.yaml"])
    with pytest.raises(MisconfigurationException, match=f"unknown key '{slip}'. Did you mean '{key}'"):
        load_config(["b.yaml"])


def test_an_override_makes_a_key_of_its_own_only_with_a_plus(write, capsys):
    write({"a.yaml": FLAT})
    load_config(["a.yaml"], ["+note=1", "model_name=large", "train=false"])
    assert "Did you mean 'trainer.max_epochs'" in refusal(capsys, "fit", "a.yaml", "max_epochs=2")


def test_the_notice_says_how_to_get_what_train_and_test_ask_for(write, capsys):
    write({"a.yaml": FLAT})
    load_config(["a.yaml"], ["train=false", "+test=true"])
    assert "trains despite `train: false`. `accel test`" in capsys.readouterr().err


def test_callbacks_that_the_trainer_refers_to_come_once(write):
    write({"a.yaml": FLAT})
    for reference in ("${callbacks}", "['${callbacks.best}']"):
        trainer = load_config(["a.yaml"], [f"trainer.callbacks={reference}", "trainer.logger=false"]).build_trainer()
        assert (len(trainer.checkpoint_callbacks), trainer.loggers) == (1, [])


def test_hydras_directions_for_building(write):
    text = """model:
  _target_: project.Model
  net: {_target_: torch.nn.Sequential, _args_: [{_target_: torch.nn.Linear, _args_: [2, 3]}]}
  cfg: {a: {b: 1}}
  extra: {width: {inner: 4}}
"""
    write({"a.yaml": text, "lazy.yaml": "model: {_recursive_: false, extra: {_target_: not.imported}}"})
    write({"b.yaml": load_config(["a.yaml"]).to_yaml(), "c.yaml": load_config(["a.yaml", "lazy.yaml"]).to_yaml()})
    for name in ("a.yaml", "b.yaml"):
        model = load_config([name]).build_model()
        assert (model.net[0].weight.shape, type(model.cfg), model.extra.width.inner) == ((3, 2), DictConfig, 4)
    assert load_config(["c.yaml"]).build_model().extra["_target_"] == "not.imported"
    assert type(load_config(["a.yaml"], ["model._convert_=all"]).build_model().extra) is dict


def test_hydra_composes_a_defaults_list(groups, capsys):
    config = load_config([TRAIN], ["experiment=big", "model.net.p=0.25"])
    model = config.build_model()
    assert (model.name, model.sizes, model.net.p, config.seed_everything) == ("1.10", [9], 0.25, 5)
    assert Path(config.build_data().root) == Path("repo/data").resolve()
    run = results(capsys, *printed_arguments("docs/configs.md", "model/net="))
    assert Path(run["config"]).parents[3] == Path("logs/train/large").resolve()
    model = load_config([run["config"]]).build_model()
    assert (type(model.net), model.name) == (torch.nn.ReLU, "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_groups_saved_on_windows_keep_their_package(groups, encoding):
    for name, text in GROUPS.items():
        Path(name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    renamed = Path(TRAIN).rename("repo/conf/train.YML")
    assert load_config([renamed], ["experiment=big"]).seed_everything == 5


def test_a_fault_in_a_group_is_named_at_its_line(groups, write, capsys):
    assert "small" in refusal(capsys, "fit", TRAIN, "model=smal")
    write({"repo/conf/model/net/drop.yaml": "_target_: torch.nn.Dropout\n\np: half"})
    assert "net/drop.yaml:3: model.net.p: expected a number" in refusal(capsys, "fit", TRAIN, "model=large")
    assert "not a sweep" in refusal(capsys, "fit", TRAIN, "hydra.mode=MULTIRUN")


def test_a_defaults_list_without_hydra_names_the_package(write, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "hydra", None)
    write(GROUPS)
    assert "pip install hydra-core" in refusal(capsys, "fit", TRAIN)


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher", [(), ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")]
)
def test_ranks_agree_on_the_output_folder(groups, write, launcher):
    marks = """
    def setup(self, stage):
        open(f"{self.trainer.default_root_dir}.{self.trainer.global_rank}", "w").close()
"""
    write({"repo/project.py": Path(project.__file__).read_text() + marks})
    in_new_process("fit", TRAIN, "trainer.devices=2", "hydra.run.dir=at${now:%f}", launcher=launcher)
    first, second = sorted(Path().glob("at*.?"))
    assert first.stem == second.stem


@pytest.mark.slow
def test_a_template_on_lightning_loads_the_objects_that_it_saved(write):
    pytest.importorskip("lightning")
    code = Path(project.__file__).read_text().replace("import accel", "import lightning as accel")
    code = code.replace("accel.", "accel.Lightning").replace("self.make,", "self.save_hyperparameters(); self.make,")
    write({"a.yaml": FLAT.replace("seed: 7", "seed: null").replace("project.", "own."), "own.py": code})
    in_new_process("fit", "a.yaml", "hydra.run.dir=run")
    in_new_process("fit", "a.yaml", "hydra.run.dir=run", "ckpt_path=last", "weights_only=False", "trainer.max_epochs=2")
    assert Path("run/best/epoch=1-step=2.ckpt").exists()
