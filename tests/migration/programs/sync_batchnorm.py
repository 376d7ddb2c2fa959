"""Two ranks with uneven shares of a batch must get the gradients and statistics of one process with all of it."""

import copy
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def main(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Softplus()), torch.randn(5, 2, 4)
    shared = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).cuda()
    model = nn.parallel.DistributedDataParallel(shared, device_ids=[rank])
    model(x.split(3)[rank].cuda()).sum().backward()
    (whole(x).sum() / 2).backward()
    torch.testing.assert_close(shared[0].weight.grad.cpu(), whole[0].weight.grad, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(shared[1].running_var.cpu(), whole[1].running_var)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
