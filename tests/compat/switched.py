"""Lightning code with no word of accel. `switched.py NAME...` saves what each scenario returns in results.pt."""

import itertools
import json
import multiprocessing
import os
import sys
import traceback
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch import callbacks, loggers
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from torch.utils.data import DataLoader

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Options:
    depth = 3


class Model(L.LightningModule):
    def __init__(self, norm=False, options=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 3), *[torch.nn.BatchNorm1d(3)] * norm, torch.nn.Linear(3, 1))

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch, batch_idx):
        assert self.trainer.state.fn == TrainerFn.FITTING and self.trainer.state.stage in {RunningStage.TRAINING}
        return (self(batch) - batch[:, :1]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (self(batch) - batch[:, :1]).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]


def fit(model=None, ckpt_path=None, **arguments):
    quiet = {"logger": False, "enable_model_summary": False, "default_root_dir": "root"}
    trainer = L.Trainer(**{"max_epochs": 4, "accelerator": "cpu", **quiet, **arguments})
    trainer.fit(model or Model(), DataLoader(DATA, 4), DataLoader(DATA, 4), ckpt_path=ckpt_path)
    return trainer


def weights(trainer):
    return dict(trainer.lightning_module.state_dict())


def stochastic_weight_averaging():
    return [weights(fit(Model(norm), callbacks=callbacks.StochasticWeightAveraging(0.05, 2))) for norm in (False, True)]


def resumed_averaging():
    class Counting(callbacks.WeightAveraging):
        def on_train_end(self, trainer, pl_module):
            assert self._average_model.n_averaged == 16
            super().on_train_end(trainer, pl_module)

    found = []
    for name, make in (("swa", lambda: callbacks.StochasticWeightAveraging(0.05, 2)), ("own", Counting)):
        saver = callbacks.ModelCheckpoint(name, "{epoch}", save_top_k=-1)
        found.append(weights(fit(Model(True), callbacks=[make(), saver])))
        for epoch in (0, 2):
            found.append(weights(fit(Model(True), f"{name}/epoch={epoch}.ckpt", callbacks=make())))
    return found


def mixins_and_environment():
    from lightning.pytorch.core.hooks import DataHooks, ModelHooks

    class Halving(ModelHooks, DataHooks):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch / 2

    return weights(fit(type("Mixed", (Halving, Model), {})(), plugins=[LightningEnvironment()]))


def pruning():
    return weights(fit(callbacks=callbacks.ModelPruning("l1_unstructured", amount=0.2)))


def spike_and_exception():
    class Spiking(Model):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (1000 if batch_idx == 3 else 1)

    try:
        fit(Spiking(), callbacks=[callbacks.SpikeDetection(), callbacks.OnExceptionCheckpoint("spike")])
    except RuntimeError:
        return json.loads(Path("root/skip_batches.json").read_text()), len(os.listdir("spike"))


def private_overrides():
    calls = []

    class Saver(callbacks.ModelCheckpoint):
        def _update_best_and_save(self, current, trainer, monitor_candidates):
            calls.append(current.item())
            super()._update_best_and_save(current, trainer, monitor_candidates)

    class Plain(callbacks.EarlyStopping):
        pass

    class Stopper(Plain):
        def _evaluate_stopping_criteria(self, current):
            return len(calls) == 2 or super()._evaluate_stopping_criteria(current)[0], None

    class Bar(callbacks.TQDMProgressBar):
        def init_train_tqdm(self):
            bars.append(super().init_train_tqdm())
            return bars[0]

    class Rates(callbacks.LearningRateMonitor):
        def _extract_stats(self, trainer, interval):
            return {f"own/{name}": value for name, value in super()._extract_stats(trainer, interval).items()}

    class Logs(loggers.CSVLogger):
        def log_metrics(self, metrics, step=None):
            super().log_metrics({"prefix": len(self._prefix), "joined": len(self.LOGGER_JOIN_CHAR)}, step)

    bars, saver, stopper = [], Saver("saver", monitor="val_loss"), Stopper("val_loss")
    with warnings.catch_warnings(record=True) as caught:
        trainer = fit(callbacks=[saver, stopper, Bar(), Rates()], logger=Logs("logs"), log_every_n_steps=2)
    assert trainer.checkpoint_callbacks == [saver] and trainer.early_stopping_callback is stopper
    assert not [each for each in caught if "never calls" in str(each.message)]
    assert os.listdir("saver") == [Path(saver.best_model_path).name]
    resumed = fit(callbacks=[Saver("saver", monitor="val_loss")], ckpt_path=saver.best_model_path, max_epochs=5)
    rows = Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines()
    return calls, trainer.current_epoch, bars[0].n, len(rows), weights(resumed)


def summary():
    from lightning.pytorch.utilities.model_summary import summarize

    model = fit(max_epochs=1).lightning_module
    model.example_input_array = DATA[:2]
    return summarize(model, max_depth=2).out_sizes


def objects_in_checkpoints():
    trainer = fit(Model(options=Options()), max_epochs=1)
    trainer.save_checkpoint("objects.ckpt")
    with torch.serialization.safe_globals([Options]):
        hparams = torch.load("objects.ckpt")["hyper_parameters"], Model.load_from_checkpoint("objects.ckpt").hparams
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    try:
        forced = Model.load_from_checkpoint("objects.ckpt", "cpu", None, False)
    finally:
        del os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]
    return [each["options"].depth for each in (*hparams, forced.hparams)]


def checkpoint_plugins():
    found = []
    for plugin in (TorchCheckpointIO, AsyncCheckpointIO):
        saver = callbacks.ModelCheckpoint(plugin.__name__, save_top_k=-1)
        fit(max_epochs=2, plugins=[plugin()], callbacks=saver)
        found.append(weights(fit(plugins=[plugin()], ckpt_path=saver.best_model_path)))
    return found


def fabric():
    from lightning.fabric.loggers import CSVLogger

    fabric, model = L.Fabric(accelerator="cpu", loggers=CSVLogger(root_dir="fabric")), Model().net
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in fabric.setup_dataloaders(DataLoader(DATA, 4)):
        optimizer.zero_grad()
        fabric.backward(loss := model(batch).square().mean())
        optimizer.step()
        fabric.log("loss", loss)
    fabric.logger.finalize("success")
    return loss.item(), len(Path(fabric.logger.log_dir, "metrics.csv").read_text().splitlines())


def endless_loader():
    class Endless(torch.utils.data.IterableDataset):
        def __len__(self):
            return len(DATA)

        def __iter__(self):
            return itertools.cycle(DATA)

    trainer = L.Trainer(max_epochs=2, max_steps=50, accelerator="cpu", logger=False)
    trainer.fit(Model(), DataLoader(Endless(), 4))
    in_own_loop = L.Fabric(accelerator="cpu").setup_dataloaders(DataLoader(Endless(), 4))
    return trainer.global_step, weights(trainer), len(list(itertools.islice(in_own_loop, 9)))


def finders():
    class Tuned(Model):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return DataLoader(DATA, self.batch_size)

        val_dataloader = train_dataloader

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    model, rates = Tuned(), callbacks.LearningRateFinder(1e-4, 0.1, num_training_steps=20)
    for finder in (callbacks.BatchSizeFinder(max_trials=2), rates):
        trainer = L.Trainer(max_epochs=12, accelerator="cpu", logger=False, callbacks=finder)
        trainer.fit(model)
    used = trainer.optimizers[0].param_groups[0]["lr"]
    return model.batch_size > 2, len(rates.optimal_lr.results["lr"]), used == model.lr == rates.optimal_lr.suggestion()


def home_of_trainer(_=None):
    return L.Trainer.__module__.partition(".")[0]


def worker():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(home_of_trainer) == home_of_trainer()


def ranks():
    trainer = fit(devices=2, strategy="ddp", max_epochs=1)
    assert isinstance(trainer.strategy, L.pytorch.strategies.ParallelStrategy)
    assert trainer._accelerator_connector.is_distributed
    return trainer.strategy.broadcast(home_of_trainer(), src=1)


def gpu():
    devices = []

    def note(trainer, module, batch, index):  # To a migrated program, the target's tensors are on "cuda".
        devices.append((trainer.strategy.root_device.type, batch.device.type))

    watcher = callbacks.LambdaCallback(on_train_batch_start=note)
    fitted = [weights(fit(accelerator=name, devices=1, callbacks=watcher)) for name in ("gpu", "cuda")]
    return sorted(set(devices)), fitted, weights(fit())


if __name__ == "__main__":
    results = {"home": home_of_trainer()}
    for name in sys.argv[1:]:
        try:
            results[name] = globals()[name]()
        except Exception:  # The other scenarios still get their turn.
            results[name] = traceback.format_exc()
    if os.environ.get("RANK", "0") == "0":
        torch.save(results, "results.pt")
