"""`fully_shard`, its random numbers, and averages over nccl, on two ranks that torchrun starts."""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank = dist.get_rank()
torch.manual_seed(0)
whole, inputs = torch.nn.Linear(4, 2), torch.randn(2, 3, 4)
sharded = fully_shard(copy.deepcopy(whole).cuda())
sharded(inputs[rank].cuda()).square().mean().backward()
whole(inputs).square().mean().backward()
assert_close(sharded.weight.grad.full_tensor().cpu(), whole.weight.grad)

layer = fully_shard(torch.nn.Linear(64, 4).cuda())
layer.reset_parameters()
first = layer.weight.full_tensor()
layer.reset_parameters()
rows = torch.cat([first, layer.weight.full_tensor()]).cpu()
assert len(rows.unique(dim=0)) == 8, "Shards, or two draws, are copies of each other."
replicated = DTensor.from_local(torch.empty(8, device="cuda"), layer.weight.device_mesh).normal_().to_local()
dist.all_reduce(total := replicated.clone())
assert_close(total, 2 * replicated)

own, share = torch.tensor([2.0, 4.0], device="cuda") * (rank + 1), torch.zeros(1, device="cuda")
dist.reduce_scatter(share, list(own.chunk(2)), op=dist.ReduceOp.AVG)
assert share.item() == (3, 6)[rank]
dist.reduce(own, 0, dist.ReduceOp.AVG)
assert own.tolist() == ([3, 6], [4, 8])[rank]
dist.destroy_process_group()
