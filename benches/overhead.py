"""What timing a script's steps adds to a step of 10 ms, and what the agent takes meanwhile.

OMP_NUM_THREADS=1 ddpl run benches/overhead.py
"""

import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset, dataloader

# A round is as long as the time from one burst of timed steps to the next.
STEP_S, STEPS, ROUNDS = 0.01, 60, 70
MATRIX = torch.ones(200, 200)


def agents_seconds() -> float:
    agent = Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]
    threads = Path(f"/proc/{agent}/task").glob("*/schedstat")
    return sum(int(it.read_text().split()[0]) for it in threads) / 1e9


@contextmanager
def without_the_hook(model: nn.Module) -> Iterator[None]:
    """In the same process, since two differ by more than the hook costs."""
    with ExitStack() as undo:
        for kind, name in [
            (dataloader._BaseDataLoaderIter, "__next__"),
            (dist.Work, "wait"),
            (DistributedDataParallel, "_sync_buffers"),
        ]:
            undo.enter_context(patch.object(kind, name, getattr(kind, name).__wrapped__))
        of_steps = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
        for hooks in (of_steps, next(model.parameters())._post_accumulate_grad_hooks):
            undo.enter_context(patch.dict(hooks, clear=True))
        yield


def mean_rest_of_a_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """Of all but the slowest 2%, which are the machine's hiccups."""
    rests, ended = [], time.perf_counter()
    for [batch] in DataLoader(TensorDataset(torch.rand(2 * STEPS, 8)), 2):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        dist.barrier()
        start = time.perf_counter()
        rests.append(start - ended)
        # It leaves the caches cold, as a real step would.
        while (ended := time.perf_counter()) < start + STEP_S:
            MATRIX @ MATRIX
    return statistics.mean(sorted(rests)[: -STEPS // 50])


def main() -> None:
    dist.init_process_group("gloo")
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    mean_rest_of_a_step(model, optimizer)
    added, before, start = [], agents_seconds(), time.perf_counter()
    for _ in range(ROUNDS):
        with without_the_hook(model):
            plain = mean_rest_of_a_step(model, optimizer)
        added.append(mean_rest_of_a_step(model, optimizer) - plain)
    low, middle, high = (1e6 * it for it in statistics.quantiles(added))
    print(
        f"The hook adds {middle:.0f} µs (quartiles {low:.0f} and {high:.0f}), or {middle / STEP_S / 1e6:.2%}."
    )
    print(f"The agent takes {(agents_seconds() - before) / (time.perf_counter() - start):.3%} of a core.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
