"""The three programs, ported by hand: `twins.py TARGET`. The twin of DDP is one process with both ranks' batches."""

import json
import sys

import torch
from task import Classifier, dataset

target = sys.argv[1]
if target in ("hpu", "xpu"):
    import accel

    accel.simulate(target)
if target == "xla":
    import torch_xla
device = {"xpu": "simxpu"}.get(target, target)
half = torch.bfloat16 if target in ("hpu", "xla") else torch.float16


def train(make_optimizer, mixed):
    torch.manual_seed(0)
    model = Classifier().to(device)
    if target == "cpu":  # CUDA's autocast runs the norm in float32, and the CPU's would not.
        model[1].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    optimizer = make_optimizer(model.parameters())
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=mixed and half == torch.float16)
    losses = []
    for _ in range(3):
        total = 0.0
        for inputs, labels in torch.utils.data.DataLoader(dataset(), batch_size=32):
            with torch.autocast(device, half, enabled=mixed):
                logits = model(inputs.to(device))
            loss = torch.nn.functional.cross_entropy(logits.float(), labels.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if mixed:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            if target == "xla":
                torch_xla.sync()
            total += loss.item()
        losses.append(total / 4)
    return losses


adamw = train(lambda parameters: torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.01), mixed=True)
sgd = train(lambda parameters: torch.optim.SGD(parameters, lr=0.2, momentum=0.9), mixed=False)
print(json.dumps({"amp": adamw, "apex_nvml": adamw, "ddp": sgd}))
