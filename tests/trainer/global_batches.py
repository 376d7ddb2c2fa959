"""Runs with a global batch size, beside a plain loop with batches of that size. As a script, it runs on many ranks."""

import sys
import warnings

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, DistributedSampler

import accel
from accel.errors import MisconfigurationException
from tests import toys

SAMPLES, SIZE, EPOCHS = 16, 71, 2


class Scheduled(toys.Validated):
    def __init__(self):
        super().__init__()
        self.validated_at, self.logged = [], []

    def configure_optimizers(self):
        optimizer = toys.sgd(self.parameters())
        schedule = {"scheduler": StepLR(optimizer, 1, 0.8), "interval": "step", "frequency": 2}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def on_validation_start(self):
        self.validated_at.append(self.global_step)


def loader(batch_size, **options):
    return toys.loader(SIZE, batch_size, shuffle=True, **options)


def plain(drop_last=False, steps=None, batches=None):
    model = Scheduled()
    optimizer = toys.sgd(model.parameters())
    scheduler = StepLR(optimizer, 1, 0.8)
    for _ in range(EPOCHS):
        for step, batch in enumerate(list(batches or loader(SAMPLES, drop_last=drop_last))[:steps], 1):
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
            if step % 2 == 0:
                scheduler.step()
    return model


def fitted(batches, val=None, ckpt_path=None, **arguments):
    arguments = {"global_batch_size": SAMPLES, "max_epochs": EPOCHS, "num_sanity_val_steps": 0, **arguments}
    return toys.fitted(Scheduled(), batches, val, ckpt_path, **arguments)


def check_weights_and_counts(ranks):
    for batch_size, drop_last, workers in [(2, False, 0), (4, True, 0), (16, False, 0), (4, False, 1)]:
        model = fitted(loader(batch_size, drop_last=drop_last, num_workers=workers), devices=ranks)
        toys.assert_same_weights(model, plain(drop_last), 1e-6)
        assert model.global_step == model.trainer.estimated_stepping_batches == EPOCHS * (4 if drop_last else 5)


def check_limits_count_steps(ranks):
    for limit in (3, 0.7):
        model = fitted(loader(4), devices=ranks, limit_train_batches=limit)
        toys.assert_same_weights(model, plain(steps=3), 1e-6)
    for options, steps in [
        ({"val_check_interval": 2}, [2, 4, 7, 9]),
        ({"val_check_interval": 0.5}, [2, 4, 7, 9]),
        ({"val_check_interval": 5}, [5, 10]),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, [3, 6, 9]),
    ]:
        assert fitted(loader(2), toys.loader(4), devices=ranks, **options).validated_at == steps


class SaveAt(accel.Callback):
    def __init__(self, batches, path):
        self.left, self.path = batches, path

    def on_train_batch_end(self, trainer, *_):
        self.left -= 1
        if not self.left:
            trainer.save_checkpoint(self.path)


def check_resume_inside_a_step(ranks):
    whole = fitted(loader(2), devices=ranks, callbacks=SaveAt(1, "inside.ckpt"))
    toys.assert_same_weights(fitted(loader(2), ckpt_path="inside.ckpt", devices=ranks), whole)
    with pytest.raises(MisconfigurationException, match="inside what would be a step"):
        fitted(loader(1), ckpt_path="inside.ckpt", devices=ranks)


def check_own_batches(ranks):
    data = toys.dataset(60)
    sampler = DistributedSampler(data, ranks, torch.distributed.get_rank(), shuffle=False)
    model = fitted(DataLoader(data, 2, sampler=sampler), devices=ranks, global_batch_size=24)
    toys.assert_same_weights(model, plain(batches=DataLoader(data, 24)), 1e-6)
    with pytest.raises(MisconfigurationException, match=f"Each of {ranks} ranks reads its own batches of 8"):
        fitted(DataLoader(data, 8, sampler=sampler), devices=ranks, global_batch_size=8)


def main(ranks):
    warnings.simplefilter("ignore")
    for check in (check_weights_and_counts, check_limits_count_steps, check_resume_inside_a_step, check_own_batches):
        check(ranks)
    toys.assert_same_weights(fitted(loader(4), devices=ranks, strategy="fsdp"), plain(), 1e-6)
    toys.assert_same_weights(fitted(loader(4), ckpt_path="one.ckpt", devices=ranks), plain(), 1e-6)
    fitted(loader(2), devices=ranks, max_steps=3).trainer.save_checkpoint("many.ckpt")


if __name__ == "__main__":
    main(int(sys.argv[1]))
