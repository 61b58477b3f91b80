"""DDP with mixed precision, which resumes in the middle of an epoch to the same bits.

srun ddpl run examples/ddp.py --epochs 20
"""

import argparse
import os

import ddpl
import torch
import torch.distributed as dist
from common import BATCH_SIZE, dataset, network
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def main(epochs: int) -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")

    torch.manual_seed(0)
    data, model = dataset(), nn.parallel.DistributedDataParallel(network().to(device))
    loader = DataLoader(
        data, BATCH_SIZE // dist.get_world_size(), sampler=DistributedSampler(data), num_workers=1
    )
    optimizer = torch.optim.AdamW(model.parameters())
    # PyTorch has the first from version 2.3 on.
    scaler = (
        torch.amp.GradScaler(device.type)
        if hasattr(torch.amp, "GradScaler")
        else torch.cuda.amp.GradScaler(enabled=has_gpu)
    )

    run = ddpl.resume(model=model, optimizer=optimizer, scaler=scaler)
    for _ in run.epochs(epochs):
        for images, labels in run.batches(loader):
            with torch.autocast(device.type, torch.float16 if has_gpu else torch.bfloat16):
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if (run.step + 1) % 10 == 0:
                ddpl.log(run.step + 1, loss=loss)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args().epochs)
