"""Two ranks under apex's wrapper, each with a device that it never passes to set_device."""

import torch
import torch.distributed as dist
from apex.parallel import DistributedDataParallel

dist.init_process_group("nccl")
rank = dist.get_rank()
device = torch.device("cuda", rank)
for options, expected in (({}, 1.5), ({"allreduce_always_fp32": True}, 1.5), ({"gradient_average": False}, 3)):
    layer = torch.nn.Linear(1, 1, bias=False).to(device)
    torch.nn.init.constant_(layer.weight, rank + 5)
    model = DistributedDataParallel(layer, **options)
    model(torch.full((1,), rank + 1.0, device=device)).backward()
    assert (layer.weight.item(), layer.weight.grad.item()) == (5, expected)
    assert layer.weight.device == device != torch.device("cuda", 1 - rank)
    assert layer.weight.device.index == rank
dist.destroy_process_group()
