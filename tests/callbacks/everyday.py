"""A model with a backbone, and callbacks for it, for either library."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

import accel
from tests.toys import QUIET, loader


class Tuned:
    def __init__(self, norm=True, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(6) if norm else nn.Identity()
        self.backbone = nn.Sequential(nn.Linear(4, 6), middle, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 1))
        self.scores = []

    def forward(self, inputs):
        return self.head(self.backbone(inputs))

    def loss(self, batch):
        return mse_loss(self(batch[0]), batch[1][:, :1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.scores.append((loss := self.loss(batch)).item())
        self.log("val_loss", loss)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch[0]

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.05)


class Model(Tuned, accel.Module):
    pass


def by_epoch(library):
    class ByEpoch(library.callbacks.WeightAveraging):
        def should_update(self, step_idx=None, epoch_idx=None):
            return epoch_idx is not None

    return ByEpoch()


def thawing(library):
    class Thawing(library.callbacks.BaseFinetuning):
        def freeze_before_training(self, pl_module):
            self.freeze(pl_module.backbone, train_bn=False)

        def finetune_function(self, pl_module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(pl_module.backbone, optimizer, initial_denom_lr=2)

    return Thawing()


def writer(library, interval="batch_and_epoch"):
    class Writer(library.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, pl_module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
            self.batches.append((prediction.tolist(), batch_indices, batch_idx, dataloader_idx))

        def write_on_epoch_end(self, trainer, pl_module, predictions, batch_indices):
            self.epoch = predictions, batch_indices

    made = Writer(interval)
    made.batches = []
    return made


CALLBACKS = {
    "ema": lambda library: library.callbacks.EMAWeightAveraging(decay=0.8),
    "sparse ema": lambda library: library.callbacks.EMAWeightAveraging(
        "cpu", False, 0.5, update_every_n_steps=2, update_starting_at_step=1, update_starting_at_epoch=1
    ),
    "mean": lambda library: library.callbacks.WeightAveraging(),
    "mean of epochs": by_epoch,
    "backbone": lambda library: library.callbacks.BackboneFinetuning(1, lambda epoch: 1.0 + epoch),
    "thawing": thawing,
    "accumulation": lambda library: library.callbacks.GradientAccumulationScheduler({1: 2, 2: 4}),
}


def train(*callbacks, model=None, data=None, ckpt_path=None, library=accel, **arguments):
    saves = any(isinstance(each, library.callbacks.Checkpoint) for each in callbacks)
    defaults = {
        **QUIET,
        "enable_checkpointing": saves,
        "accelerator": "cpu",
        "max_epochs": 3,
        "num_sanity_val_steps": 0,
    }
    trainer = library.Trainer(callbacks=list(callbacks), **{**defaults, **arguments})
    model = Model() if model is None else model
    trainer.fit(model, loader(32) if data is None else data, loader(8), ckpt_path=ckpt_path)
    return model
