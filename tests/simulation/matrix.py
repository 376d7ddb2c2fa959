"""Strategies, precisions and optimizers on one simulated device: `python -m tests.simulation.matrix DEVICES [all]`.

By default each strategy meets each precision and each optimizer, but on one device, where they share most of their
code, only `single_device` does. With `all` each strategy meets each pair of them.
"""

import itertools
import json
import os
import sys
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, TensorDataset

import accel
from accel.checkpoint.weights import gathered
from accel.engine.precision import PRECISIONS
from accel.errors import MisconfigurationException

# FSDP goes first, so that no other strategy has started the vendor's collectives for it.
STRATEGIES = ("fsdp", "fsdp_cpu_offload", "model_parallel", "ddp", "hccl", "ccl", "xla", "single_device")
SAMPLES = 16


class TwoPasses(torch.optim.SGD):
    """Calls its closure twice, as sharpness-aware optimizers do."""

    def step(self, closure=None):
        for _ in range(2):
            with torch.enable_grad():
                closure()
            super().step()


OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, lr=0.1, eps=1e-2),  # Fused, by torch or by the vendor.
    "SGD": partial(torch.optim.SGD, lr=0.5, momentum=0.9),  # Fused by Habana only.
    "RMSprop": partial(torch.optim.RMSprop, lr=0.02, eps=1e-2, alpha=0.9),  # Never fused.
    "LBFGS": partial(torch.optim.LBFGS, lr=0.5, max_iter=2),
    "TwoPasses": partial(TwoPasses, lr=0.5),
}


class Net(accel.Module):
    has_started = False

    def __init__(self, optimizer):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.optimizer_name = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)), optimizer

    def configure_model(self):
        if self.trainer.plan.strategy == "model_parallel" and self.trainer.world_size > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)

    def on_fit_start(self):
        self.has_started = True

    def training_step(self, batch):
        return (self.layers(batch[0]).float() - batch[0].float()).square().mean() / 2

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer_name](self.parameters())


def inputs():
    return torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1))


def flat(state):
    return torch.cat([tensor.cpu().float().flatten() for tensor in state.values()])


@cache
def plain(optimizer_name):
    model = Net(optimizer_name)
    start, optimizer = flat(model.state_dict()), model.configure_optimizers()

    def closure():
        optimizer.zero_grad()
        (loss := model.training_step([inputs()])).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    return start, flat(model.state_dict())


def outcome(devices, strategy, precision, optimizer):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    try:
        trainer = accel.Trainer(devices=devices, strategy=strategy, precision=precision, max_epochs=2, **quiet)
    except MisconfigurationException:
        return "refused by the Plan"
    model, replicas = Net(optimizer), 1 if strategy == "model_parallel" else devices
    try:
        trainer.fit(model, DataLoader(TensorDataset(inputs()), SAMPLES // replicas))
    except MisconfigurationException as error:
        if str(error).startswith(f"The Plan cannot run {optimizer}") and not model.has_started:
            return "refused by the Plan"
        return "refused before a step" if not trainer.global_step else f"refused late: {error}"
    if trainer.plan.accelerator == "hpu" and devices > 1:
        assert os.environ["ID"] == os.environ["HLS_MODULE_ID"] == str(trainer.global_rank), "HCCL was not set up"
    start, expected = plain(optimizer)
    distance = (flat(gathered(model.state_dict(), keep=True)) - expected).norm() / (expected - start).norm()
    return "trains" if distance < (0.15 if "16" in trainer.plan.precision else 5e-3) else f"is off by {distance:.2g}"


def combinations(every):
    if every:
        return list(itertools.product(PRECISIONS, OPTIMIZERS))
    return [*itertools.product(PRECISIONS[:1], OPTIMIZERS), *itertools.product(PRECISIONS[1:], ["AdamW"])]


if __name__ == "__main__":
    devices, every = int(sys.argv[1]), sys.argv[2:] == ["all"]
    outcomes = {}
    for strategy in STRATEGIES:
        cases = combinations(every or strategy == "single_device")
        for case in cases if every or devices > 1 or strategy == "single_device" else cases[:1]:
            print("Trying", strategy, *case, file=sys.stderr)
            outcomes[" ".join([strategy, *case])] = outcome(devices, strategy, *case)
    Path(f"outcomes{os.environ.get('RANK', 0)}.json").write_text(json.dumps(outcomes))
