"""The strategies' own collectives under the rules of NCCL, XCCL and HCCL."""

import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from accel.strategies import CCLStrategy, DDPStrategy, FSDPStrategy, HCCLStrategy
from tests.simulation.isolated import simulated
from tests.toys import Regression, assert_same_weights, fitted, loader, plain_fit, weights

pytestmark = pytest.mark.slow
DATA_PARALLEL = {"simcuda": DDPStrategy, "simxpu": CCLStrategy, "hpu": HCCLStrategy}


def check(strategy):
    make = partial(Regression, middle=partial(nn.BatchNorm1d, 8))
    actual = fitted(make(), loader(53), accelerator="auto", devices=2, strategy=strategy, sync_batchnorm=True)
    expected = weights(plain_fit(make(), loader(53, 16)))
    assert_close(weights(actual), expected, rtol=0, atol=1e-5, check_device=False)


@simulated("cuda:2+ranks", "xpu:2+ranks", "hpu:2+ranks")
def test_buckets_and_batch_statistics(device_type):
    check(DATA_PARALLEL[device_type](bucket_cap_mb=1e-5))
    strategy = DATA_PARALLEL[device_type](bucket_cap_mb=1e-5, reduce_dtype="bfloat16")
    actual = fitted(Regression(), loader(53), accelerator="auto", devices=2, strategy=strategy)
    assert_same_weights(actual, plain_fit(Regression(), loader(53, 16)), 1e-2)


@simulated("cuda:2+ranks", "xpu:2+ranks", "hpu:2+ranks")
def test_sharding(device_type):
    check(FSDPStrategy())  # The simulated HCCL refuses AVG.
    assert device_type != "hpu" or os.environ["HLS_MODULE_ID"] == str(torch.distributed.get_rank())

    def offloaded(model, **arguments):
        arguments |= {"accelerator": "auto", "devices": 2, "gradient_clip_val": 0.3}
        fitted(model, loader(53), strategy="fsdp_cpu_offload", **arguments).trainer.save_checkpoint("offloaded.ckpt")
        moments = [state["momentum_buffer"] for state in model.trainer.optimizers[0].state.values()]
        assert all(tensor.to_local().is_cpu for tensor in (*model.parameters(), *moments))
        return torch.load("offloaded.ckpt", weights_only=True)["state_dict"]

    expected = plain_fit(Regression(), loader(53, 16), clip=partial(nn.utils.clip_grad_norm_, max_norm=0.3))
    offloaded(Regression(), max_steps=2)
    with torch.device("meta"):
        empty = Regression()
    assert_same_weights(offloaded(empty, ckpt_path="offloaded.ckpt"), expected, 1e-5)
    assert_same_weights(offloaded(Regression(), precision="bf16-mixed"), expected, 2e-2)
