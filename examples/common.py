"""What the examples share: a model, and synthetic data."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

# For the whole job.
BATCH_SIZE = 64


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))


def dataset() -> TensorDataset:
    """Ten patterns in noise."""
    generator = torch.Generator().manual_seed(0)
    patterns, noise = torch.randn(10, 256, generator=generator), torch.randn(4096, 256, generator=generator)
    labels = torch.arange(len(noise)) % 10
    return TensorDataset(patterns[labels] + 5 * noise, labels)
