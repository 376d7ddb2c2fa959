"""What the strategies refuse before any rank starts."""

import pytest
import torch
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy

from accel.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from accel.utilities import MisconfigurationException
from tests import toys


@pytest.mark.parametrize(("kind", "dtype"), [(DDPStrategy, "int8"), (DDPStrategy, 16), (FSDPStrategy, torch.bfloat16)])
def test_a_reduce_dtype_that_cannot_be_used(kind, dtype):
    with pytest.raises(MisconfigurationException, match="reduce_dtype"):
        kind(reduce_dtype=dtype)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (FSDPStrategy, {"sharding_strategy": "HALF"}, "HYBRID_SHARD"),
        (FSDPStrategy, {"device_mesh": (2, 2)}, "sharding_strategy='HYBRID_SHARD'"),
        (FSDPStrategy, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (-2, -2)}, "copies of the model"),
        (FSDPStrategy, {"sharding_strategy": "HYBRID_SHARD", "device_mesh": [2, 3]}, "6 ranks, and the run has 4"),
        (FSDPStrategy, {"cpu_offload": "no"}, "True, False"),
        (FSDPStrategy, {"mixed_precision": {"param_dtype": "int8"}}, "bfloat16, float16"),
        (FSDPStrategy, {"use_orig_params": False}, "never flattens"),
        (ModelParallelStrategy, {"tensor_parallel_size": 3}, "3 ranks, and the run has 4"),
        (ModelParallelStrategy, {"data_parallel_size": 0}, "from 1 up"),
        (ModelParallelStrategy, {"sharding_strategy": "HYBRID_SHARD"}, "its own mesh"),
    ],
)
def test_sharding_that_cannot_be_laid_out(kind, arguments, message):
    with pytest.raises(MisconfigurationException, match=message):
        toys.trainer(devices=4, strategy=kind(**arguments))


def test_lightnings_arguments_for_fsdp():
    strategy = FSDPStrategy(
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        cpu_offload=CPUOffload(offload_params=True),
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
    )
    for each in (strategy, "fsdp_cpu_offload"):
        assert toys.trainer(devices=4, strategy=each).plan.strategy == "fsdp"


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ((), (1, 4)),
        ((2,), (2, 2)),
        (("auto", 1), (4, 1)),
        ((print,), (1, 4)),
        ((print, 4), (4, 1)),
        ((print, 2, 2), (2, 2)),
    ],
)
def test_a_size_that_is_left_out_takes_the_other_ranks(arguments, sizes):
    strategy = ModelParallelStrategy(*arguments)
    assert toys.trainer(devices=4, strategy=strategy).plan.strategy == "model_parallel"
    assert (strategy.data_parallel_size, strategy.tensor_parallel_size) == sizes
