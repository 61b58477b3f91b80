"""One of the benchmark's models under PyTorch DDP. Usage: torchrun ... torch_train.py MODEL [--compile]"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from models import BATCH, WORKLOADS
from torch import nn


def main(name: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks, workload = dist.get_rank(), dist.get_world_size(), WORKLOADS[name]
    torch.manual_seed(0)
    # No DataLoader: a batch is one gather from bytes in memory, as in ddpl.
    images, labels = workload.load()
    net = workload.build()
    net.to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    forward = torch.compile(model) if "--compile" in sys.argv else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, fused=True)

    speeds = []
    for window in torch.randint(len(labels), (workload.steps, ranks, BATCH)).split(workload.window):
        start = time.perf_counter()
        for batch in window[:, rank]:
            optimizer.zero_grad()
            inputs = (
                images[batch].permute(0, 3, 1, 2).float().sub_(workload.mean * 255).div_(workload.std * 255)
            )
            nn.functional.cross_entropy(forward(inputs), labels[batch]).backward()
            optimizer.step()
        speeds.append(window.numel() / (time.perf_counter() - start))
    if rank == 0:
        print("result", statistics.median(speeds[1:]), flush=True)
    dist.barrier()
    # Gloo's threads can abort the interpreter while it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
