"""Configs and flags in LightningCLI's forms."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml

import accel
from accel.cli import main
from accel.config.loading import load_config
from accel.profilers import SimpleProfiler
from tests.cli.helpers import in_new_process, refusal, results
from tests.config import project

BASE = "trainer: {accelerator: cpu, max_epochs: 4}\nmodel: {class_path: project.Model}\ndata: project.Data\n"


def printed(capsys, *words, command="fit"):
    capsys.readouterr()
    assert main([command, *words, "--print_config"]) == 0, capsys.readouterr().err
    Path("printed.yaml").write_text(capsys.readouterr().out)
    return yaml.safe_load(Path("printed.yaml").read_text())


@pytest.mark.parametrize(
    ("scheduler", "plain"),
    [
        ("{class_path: StepLR, init_args: {step_size: 1}}", lambda o: torch.optim.lr_scheduler.StepLR(o, 1)),
        (
            "{class_path: lightning.pytorch.cli.ReduceLROnPlateau, init_args: {monitor: flat, patience: 0}}",
            lambda o: torch.optim.lr_scheduler.ReduceLROnPlateau(o, patience=0),
        ),
    ],
)
@pytest.mark.parametrize("model", ["Bare", "Model"])
def test_a_top_level_optimizer_and_scheduler_train_as_a_plain_loop(write, capsys, model, scheduler, plain):
    write({"a.yaml": f"{BASE}optimizer: {{class_path: Adam, init_args: {{lr: 0.1}}}}\nlr_scheduler: {scheduler}"})
    layer = project.layer()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    steps = plain(optimizer)
    for _ in range(4):
        optimizer.zero_grad()
        (layer(project.POINTS) - 1).square().mean().backward()
        optimizer.step()
        steps.step(*[1.0] * ("Plateau" in scheduler))
    first = results(capsys, "fit", "-c", "a.yaml", "--model", f"project.{model}")
    for run in (first, results(capsys, "fit", first["config"])):
        torch.testing.assert_close(torch.load(run["checkpoint"])["state_dict"]["layer.weight"], layer.weight)


def test_an_optimizer_that_the_model_refers_to_is_the_models(write):
    refers = "model: {class_path: project.Model, optimizer: '${optimizer}'}"
    write({"a.yaml": "optimizer: {class_path: Adam, lr: 0.5}\n" + refers})
    model = load_config(["a.yaml"]).build_model()
    assert "configure_optimizers" not in vars(model)
    assert model.configure_optimizers().defaults["lr"] == 0.5


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightnings_class_paths_need_no_lightning(write, monkeypatch, capsys, package):
    for name in ("lightning", "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, name, None)
    text = f"""
trainer:
  accelerator: cpu
  logger: {{class_path: {package}.loggers.csv_logs.CSVLogger, init_args: {{save_dir: logs}}}}
  plugins: [{{class_path: {package}.plugins.environments.SLURMEnvironment, init_args: {{auto_requeue: false}}}}]
  callbacks:
  - {{class_path: {package}.callbacks.ModelCheckpoint, init_args: {{train_time_interval: "1 day, 0:30:00"}}}}
"""
    write({"a.yaml": text})
    write({"b.yaml": load_config(["a.yaml"]).to_yaml()})
    trainer = load_config(["b.yaml"]).build_trainer()
    assert type(trainer.logger) is accel.loggers.CSVLogger
    assert repr(timedelta(days=1, minutes=30)) in trainer.checkpoint_callback.state_key
    assert "SLURMEnvironment is left out" in capsys.readouterr().err
    assert "torch.nn.utils.prune" in refusal(
        capsys, "fit", "a.yaml", f"--trainer.callbacks+={package}.callbacks.ModelPruning"
    )


def test_flags_build_a_whole_config(write, capsys):
    words = """--model project.Model --model.optimizer.lr 0.5 --model.sizes+=2 --model.net torch.nn.Dropout
        --model.net.p=0.25 --data=project.Data --data.train.batch_size 2 --seed_everything 3 --trainer.max_steps -1
        --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=a --trainer.callbacks+=EarlyStopping
        --trainer.callbacks.init_args.monitor=b --trainer.logger CSVLogger --trainer.logger.save_dir=here
        --trainer.accelerator cpu --lr_scheduler ExponentialLR --lr_scheduler.gamma=0.5 --optimizer Adam
        --optimizer.lr=0.25 --optimizer AdamW"""
    printed(capsys, *words.split())
    config = load_config(["printed.yaml"])
    model, trainer = config.build_model(), config.build_trainer()
    assert (model.make.keywords, model.sizes, model.net.p) == ({"lr": 0.5}, [1, 2], 0.25)
    assert (config.build_data().train, config.seed_everything) == (project.Split(2), 3)
    assert [callback.monitor for callback in trainer.callbacks[:2]] == ["a", "b"]
    assert Path(trainer.logger.save_dir).name == "here"
    configured = model.configure_optimizers()
    assert (type(configured["optimizer"]), configured["optimizer"].defaults["lr"]) == (torch.optim.AdamW, 0.25)
    assert configured["lr_scheduler"]["scheduler"].gamma == 0.5


@pytest.mark.parametrize(
    ("words", "epochs"),
    [
        ("--config a.yaml --trainer.max_epochs=9", 9),
        ("--trainer.max_epochs=9 --config=a.yaml", 4),
        ("--trainer.max_epochs=9 a.yaml", 9),
        ("trainer.max_epochs=9 -c a.yaml", 9),
        ("-c a.yaml b.yaml", 5),
        ("-c a.yaml --trainer parts/trainer.yaml", 6),
        ("-c parts/whole.yaml", 6),
        ("-c stages.yaml", 7),
    ],
)
def test_the_order_of_flags_and_files(write, capsys, words, epochs):
    write({"a.yaml": BASE, "b.yaml": "trainer: {max_epochs: 5}", "parts/trainer.yaml": "max_epochs: 6"})
    write({"parts/whole.yaml": "trainer: trainer.yaml", "stages.yaml": "fit: {trainer: {max_epochs: 7}}\ntest: {}"})
    assert printed(capsys, *words.split())["trainer"]["max_epochs"] == epochs


def test_a_file_can_add_to_a_list_and_other_keys_keep_their_plus(write):
    write({"a.yaml": "trainer: {callbacks: Timer}\nmodel: {class_path: project.Model, spec: {C+: 1}}"})
    write({"b.yaml": "trainer: {accelerator: cpu, callbacks+: [LearningRateMonitor]}"})
    config = load_config(["a.yaml", "b.yaml"])
    assert [type(each).__name__ for each in config.build_trainer().callbacks[:2]] == ["Timer", "LearningRateMonitor"]
    assert config.build_model().spec == {"C+": 1}


def test_a_mapping_argument_gets_a_class_path_as_it_is_written(write):
    spec = {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.1}}
    write({"a.yaml": yaml.safe_dump({"model": {"class_path": "project.Model", "init_args": {"spec": spec}}})})
    write({"b.yaml": load_config(["a.yaml"]).to_yaml()})
    assert [load_config([name]).build_model().spec for name in ("a.yaml", "b.yaml")] == [spec, spec]


def test_the_arguments_of_each_command(write, capsys):
    write({"a.yaml": BASE + "optimizer: null\nlr_scheduler: null\nweights_only: null\nverbose: true"})
    saved = results(capsys, "fit", "a.yaml")
    assert (
        results(capsys, "validate", "-c", "a.yaml", "--ckpt_path", saved["checkpoint"])["metrics"] == saved["metrics"]
    )
    assert "output" not in results(capsys, "predict", "-c", "a.yaml", "--return_predictions=false")


def test_all_faults_are_in_one_message(write, capsys):
    text = """trainer:
  max_epoch: 1
  accelerator: cdua
  precision: 17
  log_every_n_steps: often
  callbacks: [{class_path: ModelCheckpoint, mode: mid}, Timmer]
model:
  class_path: project.Model
  nam: a
  sizes: [1, x]
  extra: ${nowhere}
  extra: ${nowhere}
data: {class_path: project.Data, root: '???', train: {batch_siz: 1}}
optimiser: Adam
"""
    write({"a.yaml": text})
    heading, *faults = refusal(capsys, "fit", "a.yaml").splitlines()
    assert sorted(int(fault.split(":")[1]) for fault in faults) == [2, 3, 4, 5, 6, 6, 9, 10, 11, 12, 13, 13, 14]
    assert "13 faults" in heading


def test_what_constructors_reject_is_in_one_message(write, capsys):
    write({"a.yaml": BASE})
    words = ["trainer.precision=17", "trainer.max_epochs=-5", "model.net={class_path: torch.nn.Dropout, p: 2}"]
    assert "3 faults" in refusal(capsys, "fit", "a.yaml", *words)


@pytest.mark.slow
def test_a_project_that_is_built_on_lightning_trains_on_two_ranks(write):
    pytest.importorskip("lightning")
    source = Path(project.__file__).read_text().replace("import accel", "import lightning as L")
    write({"theirs.py": source.replace("accel.", "L.Lightning"), "a.yaml": BASE.replace("project", "theirs")})
    done = in_new_process("fit", "-c", "a.yaml", "--trainer.devices=2", "--data.train.batch_size=4", "--optimizer=SGD")
    assert "stand in" in done.stderr
    assert torch.load(next(Path().rglob("*.ckpt")))["global_step"] == 4


def test_the_idle_arguments_that_lightning_prints_for_its_classes(write):
    text = """
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning.pytorch.strategies.DDPStrategy
    init_args: {parallel_devices: null, start_method: popen, timeout: "0:05:00", bucket_cap_mb: null, dim: 0}
  profiler: {class_path: lightning.pytorch.profilers.PyTorchProfiler, init_args: {emit_nvtx: false}}
  callbacks:
  - {class_path: lightning.pytorch.callbacks.EMAWeightAveraging, init_args: {multi_avg_fn: null}}
  - {class_path: lightning.pytorch.callbacks.RichProgressBar, init_args: {theme: {time: dim}}}
"""
    write({"a.yaml": text})
    assert load_config(["a.yaml"]).build_trainer().strategy.timeout == timedelta(minutes=5)
    with pytest.raises(ValueError, match="no argument 'start_method'"):
        load_config(["a.yaml"], ["trainer.strategy.start_method=fork"]).build_trainer()


def test_a_flag_takes_json_without_spaces(write, capsys):
    write({"a.yaml": BASE})
    flags = '--model={"class_path":"project.Model","init_args":{"sizes":[2,3]}}', '--trainer.max_time={"minutes":3}'
    config = printed(capsys, "a.yaml", *flags)
    assert (config["model"]["init_args"], config["trainer"]["max_time"]) == ({"sizes": [2, 3]}, {"minutes": 3})


@pytest.mark.parametrize("name", ["SimpleProfiler", "lightning.pytorch.profilers.SimpleProfiler"])
def test_a_class_may_stand_where_a_word_could(write, capsys, name):
    write({"a.yaml": BASE})
    printed(capsys, "a.yaml", f"--trainer.profiler={name}", "--trainer.strategy=DDPStrategy")
    trainer = load_config(["printed.yaml"]).build_trainer()
    assert (type(trainer.profiler), type(trainer.strategy)) == (SimpleProfiler, accel.strategies.DDPStrategy)


def test_a_schedule_in_json_has_whole_numbers_as_keys(write):
    write({"a.yaml": BASE})
    flags = ["trainer.callbacks+=GradientAccumulationScheduler", 'trainer.callbacks.scheduling={"0": 4, "2": 1}']
    assert load_config(["a.yaml"], flags).build_trainer().callbacks[0].scheduling == {0: 4, 2: 1}
