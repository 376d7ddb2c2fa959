"""Mixed-precision training as it is written for CUDA."""

import argparse
import json

import torch
import torch.backends.cudnn as cudnn
from task import Classifier, dataset
from torch.cuda.amp import GradScaler, autocast
from torch.utils.data import DataLoader


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    assert torch.cuda.is_available(), "This needs a GPU."
    torch.cuda.set_device(args.gpu)
    device = torch.device(f"cuda:{args.gpu}")
    cudnn.benchmark = True
    torch.manual_seed(0)
    model = Classifier().to(device)
    torch.cuda.manual_seed_all(0)
    criterion = torch.nn.CrossEntropyLoss().cuda(args.gpu)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scaler = GradScaler(init_scale=1024)
    loader = DataLoader(dataset(), batch_size=32, pin_memory=True)

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    losses = []
    for _ in range(args.epochs):
        total = torch.zeros((), device="cuda")
        for inputs, labels in loader:
            inputs, labels = inputs.cuda(non_blocking=True), labels.to(device, non_blocking=True)
            optimizer.zero_grad(set_to_none=True)
            with autocast(dtype=torch.float16):
                logits = model(inputs)
            loss = criterion(logits.float(), labels)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            total += loss.detach()
        losses.append(total.item() / len(loader))
    end.record()
    torch.cuda.synchronize()
    print(f"{torch.cuda.get_device_name()}: {start.elapsed_time(end):.0f} ms, {torch.cuda.max_memory_allocated()} B")

    torch.save({"model": model.state_dict(), "scaler": scaler.state_dict()}, "last.pt")
    checkpoint = torch.load("last.pt", map_location=f"cuda:{args.gpu}")
    model.load_state_dict(checkpoint["model"])
    scaler.load_state_dict(checkpoint["scaler"])
    torch.cuda.empty_cache()
    assert logits.is_cuda
    print(json.dumps({"losses": losses, "device": logits.device.type, "dtype": str(logits.dtype)}))


if __name__ == "__main__":
    main()
