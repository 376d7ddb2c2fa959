"""Data-parallel training over nccl as it is written for CUDA. Start it with torchrun, or alone to have it spawn."""

import json
import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from task import Classifier, dataset
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler


def train(local_rank, rendezvous):
    torch.cuda.set_device(local_rank)
    dist.init_process_group("nccl", **({"rank": local_rank, **rendezvous} if rendezvous else {}))
    assert dist.get_backend() == "nccl"
    torch.manual_seed(dist.get_rank())
    model = DDP(Classifier().cuda(local_rank), device_ids=[local_rank], output_device=local_rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    loader = DataLoader(dataset(), 16, sampler=DistributedSampler(dataset(), shuffle=False), pin_memory=True)

    losses = []
    for _ in range(3):
        total = torch.tensor(0.0, device=local_rank)
        for inputs, labels in loader:
            logits = model(inputs.to(local_rank))
            loss = torch.nn.functional.cross_entropy(logits, labels.cuda())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        dist.all_reduce(total, op=dist.ReduceOp.AVG)
        losses.append(total.item() / len(loader))

    dist.barrier(device_ids=[local_rank])
    if dist.get_rank() == 0:
        print(json.dumps({"losses": losses, "device": logits.device.type, "dtype": str(logits.dtype)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]), None)
    else:
        mp.spawn(train, ({"init_method": f"file://{os.path.abspath('rendezvous')}", "world_size": 2},), nprocs=2)
