"""One awkward run for comparing a substituted optimizer with the stock one, through the Trainer, on any device."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import accel

PRECISIONS = ["32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]
BATCHES = 10
# Far below what the run moves the weights by; `assert_matches_unfused` checks that.
TOLERANCE = {
    "64-true": 1e-12,
    "32-true": 2e-6,
    "16-mixed": 1e-3,
    "bf16-mixed": 2e-3,
    "16-true": 4e-3,
    "bf16-true": 2e-2,
}


class Awkward(accel.Module):
    """Skips its first step, overflows the loss scaler on its second, and unfreezes a layer for its fifth."""

    def __init__(self, optimizer, **options):
        super().__init__()
        torch.manual_seed(0)
        self.late, self.head = nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 1)
        self.make_optimizer, self.options = getattr(torch.optim, optimizer), options

    def on_train_batch_start(self, batch, batch_idx):
        self.late.requires_grad_(batch_idx >= 4)

    def training_step(self, batch, batch_idx):
        loss = (self.head(self.late(batch[0]).sigmoid()).float() - 3).square().mean()
        if self.trainer.plan.loss_scaling:
            loss = loss * (1e4 if batch_idx == 1 else 0.1)
        return {"loss": loss, "weight": int(batch_idx > 0)}

    def configure_optimizers(self):
        groups = [
            {"params": [self.late.weight, self.head.weight]},
            {"params": [self.late.bias], "weight_decay": 0.0},
            {"params": [self.head.bias], "weight_decay": 0.5},
        ]
        optimizer = self.make_optimizer(groups, lr=0.01, **self.options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.04, 0.03], total_steps=BATCHES + 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit(model, ckpt_path=None, **arguments):
    inputs = torch.rand(4 * BATCHES, 3, generator=torch.Generator().manual_seed(1)) + 1
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = accel.Trainer(**{"devices": 1, "max_epochs": 1, "gradient_clip_val": 5.0, **quiet, **arguments})
    trainer.fit(model, DataLoader(TensorDataset(inputs), batch_size=4), ckpt_path=ckpt_path)
    return trainer


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([parameter.detach().cpu().double().flatten() for parameter in whole])


def run_python(*arguments):
    """Run Python where it can import these helpers."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": path}, check=True)


def assert_matches_unfused(accelerator, precision, optimizer, **options):
    """Returns the Trainer of the fused run."""
    stock, fused = Awkward(optimizer, **options), Awkward(optimizer, **options)
    start = weights(stock)
    unfused = fit(stock, accelerator=accelerator, precision=precision, fused_optimizers=False)
    trainer = fit(fused, accelerator=accelerator, precision=precision)
    tolerance = TOLERANCE[trainer.plan.precision]
    assert type(unfused.optimizers[0]) is stock.make_optimizer and not unfused.optimizers[0].defaults["fused"]
    assert (weights(stock) - start).abs().max() > 5 * tolerance
    torch.testing.assert_close(weights(fused), weights(stock), atol=tolerance, rtol=0)
    for ours, theirs in zip(trainer.optimizers[0].param_groups, unfused.optimizers[0].param_groups, strict=True):
        assert all(ours[key] == theirs[key] for key in theirs.keys() - {"params", "fused"})
    return trainer


def assert_resumes(first, second, optimizer, atol, **options):
    """A run stopped under the Trainer arguments `first` and resumed under `second` ends like one never stopped."""
    whole, resumed = Awkward(optimizer, **options), Awkward(optimizer, **options)
    fit(whole, **first)
    fit(Awkward(optimizer, **options), max_steps=6, **first).save_checkpoint("stopped.ckpt")
    saved = torch.load("stopped.ckpt")["optimizer_states"][0]
    stock = Awkward(optimizer, **options).configure_optimizers()["optimizer"].state_dict()
    assert [(g.keys(), g["fused"]) for g in saved["param_groups"]] == [(g.keys(), None) for g in stock["param_groups"]]
    fit(resumed, ckpt_path="stopped.ckpt", **second)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=atol, rtol=0)
