"""What the examples share: a model, synthetic data, and batches that can start at any step."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

BATCH_SIZE = 64


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


def dataset() -> TensorDataset:
    """Ten patterns in noise."""
    generator = torch.Generator().manual_seed(0)
    patterns, noise = torch.randn(10, 256, generator=generator), torch.randn(4096, 256, generator=generator)
    labels = torch.arange(len(noise)) % 10
    return TensorDataset(patterns[labels] + 5 * noise, labels)


class Batches:
    """This rank's share of each batch, through all epochs. The step alone decides the samples."""

    def __init__(self, samples: int, epochs: int, steps_done: Callable[[], int]) -> None:
        self.samples, self.steps_done = samples, steps_done
        self.steps_per_epoch = samples // BATCH_SIZE
        self.total_steps = epochs * self.steps_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        order = None
        for step in range(self.steps_done(), self.total_steps):
            epoch, index = divmod(step, self.steps_per_epoch)
            if order is None or index == 0:
                order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(epoch))
            batch = order[index * BATCH_SIZE : (index + 1) * BATCH_SIZE]
            yield batch[dist.get_rank() :: dist.get_world_size()].tolist()
