"""What the scenarios share. They register here, and scenarios.py runs them all in one launch."""

import sys
from functools import partial

import torch.distributed as dist

from accel.strategies import DDPStrategy, FSDPStrategy
from tests import toys

SCENARIOS = {}
RANKS = int(sys.argv[1]) if sys.argv[0].endswith("scenarios.py") else 2
STRATEGIES = {
    "ddp": partial(DDPStrategy, timeout=60),
    "buckets": partial(DDPStrategy, timeout=60, bucket_cap_mb=1e-5),
    "fsdp": partial(FSDPStrategy, timeout=60),
}


def scenario(*strategies):
    def add(function):
        for name in strategies or ["ddp"]:
            SCENARIOS[f"{function.__name__}[{name}]"] = partial(function, name)
        return function

    return add


def trainer(strategy, **arguments):
    return toys.trainer(
        devices=RANKS, strategy=STRATEGIES[strategy]() if isinstance(strategy, str) else strategy, **arguments
    )


def fitted(strategy, model, batches, ckpt_path=None, **arguments):
    trainer(strategy, **arguments).fit(model, batches, ckpt_path=ckpt_path)
    return model


def rank():
    return dist.get_rank()
