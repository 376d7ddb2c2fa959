"""Training with apex, watched through pynvml, as it is written for CUDA."""

import json

import pynvml
import torch
from apex import amp
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam
from task import Classifier, dataset

pynvml.nvmlInit()
handle = pynvml.nvmlDeviceGetHandleByIndex(torch.cuda.current_device())
print(pynvml.nvmlDeviceGetName(handle))

torch.manual_seed(0)
model = Classifier(norm=FusedLayerNorm).cuda()
optimizer = FusedAdam(model.parameters(), lr=0.02, weight_decay=0.01)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1", max_loss_scale=1024)
inputs, labels = dataset().tensors
inputs, labels = torch.cuda.FloatTensor(inputs.tolist()), labels.type(torch.cuda.LongTensor)

losses = []
for epoch in range(3):
    total = 0.0
    for x, y in zip(inputs.split(32), labels.split(32), strict=True):
        logits = model(x)
        loss = torch.nn.functional.cross_entropy(logits, y)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        total += loss.item()
    losses.append(total / 4)

    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    assert 0 < memory.used < memory.total
    try:
        print(epoch, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu, "% busy")
    except pynvml.NVMLError as error:
        print(epoch, error)

pynvml.nvmlShutdown()
print(json.dumps({"losses": losses, "device": logits.device.type, "dtype": str(logits.dtype)}))
