"""Times a model in PyTorch on one GPU, as fast as its documentation knows how. For gpu.py."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from models import WORKLOADS
from torch import nn

BATCHES_OF_DATA = 40
CROP_PADDING = 4

Step = Callable[[torch.Tensor], None]


def crop_and_flip(padded: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
    """One gather from images that are padded already, with channels last."""
    count, device = len(samples), samples.device
    down, across = (
        torch.arange(side - 2 * CROP_PADDING, device=device)
        + torch.randint(2 * CROP_PADDING + 1, (count, 1), device=device)
        for side in padded.shape[1:3]
    )
    across = torch.where(torch.rand(count, 1, device=device) < 0.5, across.flip(1), across)
    return padded[samples[:, None, None], down[:, :, None], across[:, None, :]]


def captured(step: Step, samples: torch.Tensor) -> Step:
    current, graph = samples.clone(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # A capture must follow some steps on a stream other than the default one.
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step(current)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(current)

    def replay(samples: torch.Tensor) -> None:
        current.copy_(samples)
        graph.replay()

    return replay


def images_per_s(model: str, mode: str, batch: int, steps: int, augment: bool, tiny: bool) -> float:
    device, workload = "cpu" if tiny else "cuda", WORKLOADS[model]
    torch.backends.cudnn.benchmark = True
    dtype = torch.bfloat16 if tiny or torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    # No DataLoader: a batch is one gather, from images that are already normalised and narrowed.
    (height, width, channels), margin, count = (
        workload.shape,
        2 * CROP_PADDING * augment,
        batch * BATCHES_OF_DATA,
    )
    images = torch.randn(count, height + margin, width + margin, channels, device=device, dtype=dtype)
    labels = torch.randint(10, (count,), device=device)
    net = workload.build().to(device)
    net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.02, momentum=0.9, fused=True)

    def loss_of(samples: torch.Tensor) -> torch.Tensor:
        inputs = crop_and_flip(images, samples) if augment else images[samples]
        with torch.autocast(device, dtype, cache_enabled=False):
            return nn.functional.cross_entropy(net(inputs.permute(0, 3, 1, 2)), labels[samples])

    forward: Callable[[torch.Tensor], torch.Tensor] = loss_of
    if mode == "compile":
        # Else each replay would begin with a copy of all the data.
        for tensor in (images, labels):
            torch._dynamo.mark_static_address(tensor)
        # With CUDA graphs. Autotuning could take all of the part's time.
        forward = (
            torch.compile(loss_of, backend="eager")
            if tiny
            else torch.compile(loss_of, mode="reduce-overhead")
        )

    def train(samples: torch.Tensor) -> None:
        optimizer.zero_grad()
        forward(samples).backward()
        optimizer.step()

    batches = torch.randint(count, (steps, batch), device=device)
    step: Step = captured(train, batches[0]) if mode == "graph" and not tiny else train
    speeds = []
    for group in batches.split(max(1, steps // 10)):
        rows = group.unbind()
        start = time.perf_counter()
        for samples in rows:
            step(samples)
        torch.get_device_module(device).synchronize()
        speeds.append(len(rows) * batch / (time.perf_counter() - start))
    return statistics.median(speeds[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("mode", choices=["eager", "graph", "compile"])
    parser.add_argument("batch", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("--augment", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="on the CPU, without graphs or generated code")
    print("images/s:", images_per_s(**vars(parser.parse_args())))
