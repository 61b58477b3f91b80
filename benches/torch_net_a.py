"""net-a.toml under PyTorch DDP. Usage: torchrun ... torch_net_a.py DATA_DIR"""

import gzip
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, WINDOW, BATCH = 250, 25, 64


def read(path: Path, header: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header)


def load(data: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """No DataLoader: a batch is one gather from memory, as in ddpl."""
    images = read(data / "train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, read(data / "train-labels-idx1-ubyte.gz", 8).long()


def net_a() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)),
    )


def main(data: Path) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    (images, labels), net = load(data), net_a()
    net.to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    batches = torch.randperm(len(labels))[: STEPS * ranks * BATCH].view(STEPS, ranks, BATCH)

    speeds = []
    for window in batches.split(WINDOW):
        start = time.perf_counter()
        for batch in window[:, rank]:
            optimizer.zero_grad()
            scores = model(images[batch].contiguous(memory_format=torch.channels_last))
            nn.functional.cross_entropy(scores, labels[batch]).backward()
            optimizer.step()
        speeds.append(window.numel() / (time.perf_counter() - start))
    if rank == 0:
        print("result", statistics.median(speeds[1:]))
    dist.barrier()
    # Gloo's threads can abort the interpreter while it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
