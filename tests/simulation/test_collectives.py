"""Two ranks from `torch.multiprocessing.spawn`, which get the device by inheritance alone."""

import os
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.simulation.isolated import simulated
from tests.simulation.models import cnn, tied, train

pytestmark = pytest.mark.slow

CUDA, XPU, HPU = PAIRS = "cuda:2+ranks", "xpu:2+ranks", "hpu:2+ranks"
BACKENDS = {"simcuda": "nccl", "simxpu": "xccl", "hpu": "hccl"}


@contextmanager
def joined(device, backend=None, index=None):
    rank = int(os.environ["RANK"])
    if device != "cpu":
        getattr(torch, device).set_device(rank if index is None else index)
    store = dist.FileStore(str(Path(f"store-{device}").absolute()), 2)
    store.set_timeout(timedelta(seconds=15))
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=timedelta(seconds=15))
    try:
        yield rank
    finally:
        dist.destroy_process_group()


@simulated(*PAIRS)
def test_collectives_under_the_real_backends_name(device):
    with joined(device, BACKENDS[device]) as rank:
        assert dist.get_backend() == BACKENDS[device]

        def mine():
            return torch.tensor([1.0, 2.0], device=device) + 2 * rank

        dist.all_reduce(total := mine(), group=dist.new_group(), async_op=True).wait()
        dist.broadcast(second := mine(), 1)
        dist.all_gather(parts := [mine(), mine()], mine())
        dist.all_gather_into_tensor(whole := torch.empty(4, device=device), mine())
        dist.reduce_scatter_tensor(share := torch.empty(1, device=device), mine())
        dist.all_to_all_single(swapped := mine(), mine())
        (dist.recv if rank else dist.send)(first := mine(), 1 - rank)
        dist.all_gather_object(objects := [None, None], {"rank": rank})
        dist.barrier()
        assert (total.tolist(), second.tolist(), first.tolist()) == ([4, 6], [3, 4], [1, 2])
        assert torch.cat(parts).tolist() == whole.tolist() == [1, 2, 3, 4]
        assert (share.item(), swapped.tolist()) == (4 + 2 * rank, [1 + rank, 3 + rank])
        assert objects == [{"rank": 0}, {"rank": 1}]
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.all_reduce(torch.ones(1))
        if device == "hpu":
            with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
                dist.all_reduce(mine(), dist.ReduceOp.AVG)
        else:
            dist.all_reduce(mean := mine(), dist.ReduceOp.AVG)
            assert mean.tolist() == [2, 3]


@simulated(CUDA, HPU)
def test_dtensors_collectives_follow_the_same_rules_and_do_not_deadlock(device):
    from torch.distributed.tensor import DTensor, Partial, Shard

    with joined(device, BACKENDS[device]) as rank:
        mesh, own = dist.DeviceMesh(device, [0, 1]), torch.tensor([1.0, 2.0], device=device) + 2 * rank
        for _ in range(300):
            assert DTensor.from_local(own, mesh, [Shard(0)]).full_tensor().tolist() == [1, 2, 3, 4]

        def scattered(reduction):
            return DTensor.from_local(own, mesh, [Partial(reduction)]).redistribute(mesh, [Shard(0)]).to_local().item()

        assert scattered("sum") == 4 + 2 * rank
        if device == "hpu":
            with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
                scattered("avg")
        else:
            assert scattered("avg") == 2 + rank


@simulated(*PAIRS)
def test_torchs_ddp_equals_the_cpu(device):
    results = []
    for where, backend in ((device, None), ("cpu", "gloo")):
        with joined(where, backend) as rank:
            wrap = partial(DistributedDataParallel, find_unused_parameters=True)
            results.append(train(cnn, where, wrap=wrap, data_seed=rank))
    assert_close(*results, rtol=0, atol=0)
    assert not results[0][1].equal(train(cnn, "cpu", data_seed=rank)[1])


@simulated(CUDA)
def test_sync_batch_norm_equals_one_large_batch(device):
    batch, weights = torch.randn(5, 3, 2, requires_grad=True), torch.randn(5, 3, 2)
    whole, synced = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).to(device)
    (whole(batch) * weights).sum().backward()
    with joined(device, "cpu:gloo,simcuda:nccl") as rank:
        rows = slice(2, None) if rank else slice(2)
        share = batch.detach()[rows].to(device).requires_grad_()
        (synced(share) * weights[rows].to(device)).sum().backward()
        dist.all_reduce(weight_grad := synced.weight.grad.cpu())
    assert_close((share.grad.cpu(), weight_grad), (batch.grad[rows], whole.weight.grad))
    assert_close(synced.state_dict(), whole.state_dict(), check_device=False)


@simulated(CUDA)
def test_fsdp_equals_one_process(device):
    from torch.distributed.fsdp import fully_shard

    with joined(device, "nccl"):
        assert_close(train(tied, device, wrap=fully_shard)[1], train(tied, "cpu")[1])


@simulated(CUDA, HPU)
def test_two_ranks_cannot_share_a_card(device):
    refusal = pytest.raises(dist.DistBackendError, match=r"Duplicate GPU|Device acquire failed")
    with mock.patch.dict(os.environ, HLS_MODULE_ID="0"), joined(device, BACKENDS[device], index=0), refusal:
        dist.all_reduce(torch.ones(1, device=device))
