"""The benchmarks' models in PyTorch, and the settings that give ddpl the same work."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass

import torch
from harness import FASHION_MNIST, HERE
from torch import nn

BATCH = 64


def net_a() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)),
    )


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """torchvision's basic block. Importing torchvision would add to the peer's memory."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            unit(inputs, outputs, 3, stride), nn.ReLU(inplace=True), unit(outputs, outputs, 3)
        )
        self.shortcut = unit(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.body(x)
        return y.add_(self.shortcut(x)).relu_()


def resnet(stem: list[nn.Module], widths: list[int]) -> nn.Module:
    blocks = map(Block, widths[:1] + widths, widths)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


def resnet20() -> nn.Module:
    return resnet([unit(3, 16, 3), nn.ReLU(inplace=True)], [16] * 3 + [32] * 3 + [64] * 3)


def resnet18() -> nn.Module:
    stem = [unit(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    return resnet(stem, [64, 64, 128, 128, 256, 256, 512, 512])


@dataclass
class Workload:
    build: Callable[[], nn.Module]
    # Height, width, channels.
    shape: tuple[int, int, int]
    steps: int
    # Steps between two readings of the clock.
    window: int
    mean: float = 0.5
    std: float = 0.25

    def load(self) -> tuple[torch.Tensor, torch.Tensor]:
        """ddpl skips zero gradients in net A, so that one needs real data."""
        if self.build is not net_a:
            return torch.randint(256, (4096, *self.shape), dtype=torch.uint8), torch.randint(10, (4096,))

        def read(name: str, header: int) -> torch.Tensor:
            raw = bytearray(gzip.decompress((FASHION_MNIST / f"train-{name}-ubyte.gz").read_bytes()))
            return torch.frombuffer(raw, dtype=torch.uint8, offset=header)

        return read("images-idx3", 16).view(-1, *self.shape), read("labels-idx1", 8).long()

    def for_ddpl(self) -> list[str]:
        keys = [f"train.steps={self.steps}", f"train.log_every={self.window}"]
        if self.build is net_a:
            return [str(HERE / "net-a.toml"), *(f"--set={key}" for key in keys)]
        keys += [f"model.preset={self.build.__name__}", f"data.shape={[self.shape[2], *self.shape[:2]]}"]
        return [str(HERE / "resnet.toml"), *(f"--set={key}" for key in keys)]


WORKLOADS = {
    "net A": Workload(net_a, (28, 28, 1), 250, 25, 0.286, 0.353),
    "ResNet-20": Workload(resnet20, (32, 32, 3), 30, 5),
    "ResNet-18": Workload(resnet18, (96, 96, 3), 8, 2),
}
