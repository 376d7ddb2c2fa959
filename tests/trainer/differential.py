"""A drawn program under accel, unbroken and with its stops. As a script: `FOLDER SEED...` on two ranks."""

import json
import signal
import sys
import warnings
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace

import torch

import accel
from accel.callbacks import ModelCheckpoint
from tests.trainer.drawn import EPOCHS, Draw, Net, loaders, plain_loop

POINTS = ("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_epoch_end")
POINTS += ("on_validation_start", "on_validation_end")


class Model(accel.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.net, self.kept, self.steps_taken = draw, Net(draw), {}, 0

    def setup(self, stage):
        self.loaders = loaders(self.draw, self.global_rank, self.trainer.world_size)

    def train_dataloader(self):
        return self.loaders[0]

    def val_dataloader(self):
        return self.loaders[1]

    def training_step(self, batch):
        self.step_before = self.global_step
        return self.net(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch))

    def configure_optimizers(self):
        optimizer, scheduler, interval = self.draw.optimize(self.net)
        options = {"monitor": "val_loss"} if interval == "plateau" else {"interval": interval}
        return [optimizer], [{"scheduler": scheduler, **options}] if scheduler else []

    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = dict(self.kept)

    def on_load_checkpoint(self, checkpoint):
        self.kept = dict(checkpoint["kept"])

    def on_train_batch_end(self, *_):
        self.steps_taken += self.global_step - self.step_before
        self.hook("after_step")

    def hook(self, point, place="module"):
        if place == self.draw.hooks_in and (point != "after_step" or self.global_step != self.step_before):
            parts = {"net": self.net, "optimizer": self.trainer.optimizers[0], "loader": self.loaders[0]}
            clock = {"epoch": self.current_epoch, "step": self.global_step}
            self.draw.call(point, SimpleNamespace(settings=self.trainer, kept=self.kept, **parts, **clock))


class Hooks(accel.Callback):
    def __init__(self, signal_after):
        self.signal_after = signal_after

    def on_train_batch_end(self, trainer, module, *_):
        module.hook("after_step", "callback")
        if trainer.global_step == self.signal_after and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGTERM)

    def hook(self, point, trainer, module):
        module.hook(point, "callback")


for name in POINTS:
    setattr(Model, name, partialmethod(Model.hook, name))
    setattr(Hooks, name, partialmethod(Hooks.hook, name))


def fit(draw, folder, checkpoint=None, way=None, step=None):
    """Returns the model and, with a `way` to stop after `step`, the checkpoint from there."""
    torch.manual_seed(draw.seed + 1000 * bool(checkpoint))  # A resumed run must not depend on its own seed.
    model, callbacks = Model(draw), [Hooks(step if way == "SIGTERM" else None)]
    if way in ("periodic", "epoch"):
        cadence = {"every_n_train_steps": step} if way == "periodic" else {}
        callbacks.append(ModelCheckpoint(folder, "{step}", save_top_k=-1, **cadence))
    trainer = accel.Trainer(
        accelerator="cpu",
        devices=draw.ranks,
        max_epochs=EPOCHS,
        max_steps=step if way == "max_steps" else -1,
        accumulate_grad_batches=draw.accumulation,
        gradient_clip_val=draw.clipping,
        fused_optimizers=draw.fused_optimizers,
        num_sanity_val_steps=0 if "shared" in draw.loader else 2,  # It would draw from the shared generator.
        callbacks=callbacks,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=len(callbacks) > 1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(model, ckpt_path=checkpoint)
    except SystemExit:
        assert way == "SIGTERM"
        return model, folder / "checkpoints" / "interrupted.ckpt"
    if way == "max_steps":
        trainer.save_checkpoint(folder / f"step={step}.ckpt")
    return model, folder / f"step={step}.ckpt"


def result(model):
    return {**model.net.state_dict(), "val_loss": model.trainer.callback_metrics["val_loss"]}


def compare(draw, folder):
    expected, ends = plain_loop(draw)
    unbroken = result(fit(draw, folder)[0])
    for name, value in expected.items():
        tolerance = 1e-5 if name == "val_loss" else 0 if draw.is_exact else 1e-7
        found = unbroken[name].to(value.dtype)
        assert torch.allclose(found, value, tolerance, tolerance), f"{name} differs from the plain loop's"

    stops = {}
    for way, share in draw.stops:
        choices = ends[:-1] if way == "epoch" else range(1, ends[-1])
        stops[choices[min(int(share * len(choices)), len(choices) - 1)]] = way
    checkpoint, stops = None, dict(sorted(stops.items()))
    for step, way in stops.items():
        checkpoint = fit(draw, folder / str(step), checkpoint, way, step)[1]
    model = fit(draw, folder, checkpoint)[0]
    assert model.steps_taken == ends[-1] - max(stops), f"{model.steps_taken} steps followed the stops {stops} of {ends}"
    for name, value in result(model).items():
        assert torch.equal(value, unbroken[name]), f"{name} differs after the stops {stops}; epochs end at {ends}"


def main(folder, seeds):
    warnings.simplefilter("ignore")
    failures = {}
    for seed in seeds:
        draw = Draw.from_seed(seed, ranks=2)
        print(draw, file=sys.stderr, flush=True)  # For an error that ends the launch.
        try:
            compare(draw, folder / str(seed))
            failures[seed] = None
        except AssertionError as error:
            failures[seed] = f"{error}\n{draw}"
    rank = accel.Trainer(accelerator="cpu", devices=2, logger=False).global_rank
    (folder / f"rank{rank}.json").write_text(json.dumps(failures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
