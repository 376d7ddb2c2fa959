"""A small model, and each way to split it over four ranks."""

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from accel.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from tests import toys


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, width), nn.Linear(width, 5)

    def forward(self, inputs):
        return inputs + self.down(self.up(self.norm(inputs)).tanh())


class Network(nn.Module):
    """No size but the blocks' widths divides by the ranks, and one layer is never used."""

    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 5), nn.ModuleList([Block(12), Block(8)])
        self.head, self.unused = nn.Linear(5, 2), nn.Linear(3, 3)

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def split(network, mesh):
    for block in network.blocks:
        parallelize_module(block, mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return network


def shard(network, mesh):
    for block in network.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(network, mesh=mesh)


def split_and_shard(network, mesh):
    return shard(split(network, mesh), mesh["data_parallel"])


def shard_together(network, mesh):
    fully_shard(list(network.blocks), mesh=mesh)


# The strategy's class and arguments, the number of replicas, and what `configure_model` does.
FORMS = {
    "ddp": (DDPStrategy, {}, 4, None),
    "full": (FSDPStrategy, {}, 4, None),
    "grad_op": (FSDPStrategy, {"sharding_strategy": "SHARD_GRAD_OP"}, 4, None),
    "no_shard": (FSDPStrategy, {"sharding_strategy": "NO_SHARD"}, 4, None),
    "hybrid": (FSDPStrategy, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 2)}, 4, None),
    "offload": (FSDPStrategy, {"cpu_offload": True, "state_dict_type": "sharded"}, 4, None),
    "own": (FSDPStrategy, {}, 4, shard),
    "grouped": (FSDPStrategy, {}, 4, shard_together),
    "tensor": (ModelParallelStrategy, {"save_distributed_checkpoint": False}, 1, split),
    "tensor_2x2": (ModelParallelStrategy, {"data_parallel_size": 2, "save_distributed_checkpoint": False}, 2, split),
    "own_2x2": (ModelParallelStrategy, {"data_parallel_size": 2, "tensor_parallel_size": 2}, 2, split_and_shard),
}


def strategy(form, **arguments):
    kind, own, _, _ = FORMS[form]
    return kind(timeout=60, **own, **arguments)


def trainer(form, **arguments):
    return toys.trainer(
        **{"devices": 4, "strategy": strategy(form), "enable_checkpointing": "callbacks" in arguments, **arguments}
    )


def batches(form, size=45, together=12, **options):
    """A loader whose rounds have `together` samples."""
    return toys.loader(size, together // FORMS[form][2], **options)


class Model(toys.Validated):
    def __init__(self, form="ddp", optimizer=toys.sgd):
        super().__init__(optimizer)
        self.net, self.prepare = Network(), FORMS[form][3]

    def configure_model(self):
        if self.prepare and self.device_mesh is not None:
            self.prepare(self.net, self.device_mesh)

    def training_step(self, batch, batch_idx):
        self.log("samples", len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")
        return self.loss(batch)


def clip(limit, order=2.0):
    return lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, limit, order)
