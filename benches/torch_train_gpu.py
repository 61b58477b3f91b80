"""A model in PyTorch on one GPU, as fast as its documentation knows how. For gpu.py."""

import statistics
import time

import torch
from models import Workload
from torch import nn

SAMPLES = 20_000


def images_per_s(workload: Workload, batch: int, graphed: bool, steps: int, window: int) -> float:
    torch.backends.cudnn.benchmark = True
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    # No DataLoader: a batch is one gather, from images that are already normalised and narrowed.
    images = torch.randn(SAMPLES, *workload.shape, device="cuda", dtype=dtype)
    labels = torch.randint(10, (SAMPLES,), device="cuda")
    net = workload.build().cuda()
    net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9, fused=True)

    def step(samples: torch.Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, cache_enabled=False):
            loss = nn.functional.cross_entropy(net(images[samples].permute(0, 3, 1, 2)), labels[samples])
        loss.backward()
        optimizer.step()

    batches = torch.randint(SAMPLES, (steps, batch), device="cuda")
    current, graph, stream = batches[0].clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(current)
    torch.cuda.synchronize()
    if graphed:
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            step(current)

    speeds = []
    for group in batches.split(window):
        rows = group.unbind()
        start = time.perf_counter()
        for samples in rows:
            if graphed:
                current.copy_(samples)
                graph.replay()
            else:
                step(samples)
        torch.cuda.synchronize()
        speeds.append(len(rows) * batch / (time.perf_counter() - start))
    return statistics.median(speeds[1:])
