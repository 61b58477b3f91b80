"""The trainer in PyTorch, with its order of samples and its dropout masks as the docs define them."""

import numpy as np
import torch
from torch import nn

MASK = (1 << 64) - 1
SHUFFLE, DROPOUT, AUGMENT = 2, 3, 5


class Random:
    """SplitMix64."""

    def __init__(self, state):
        self.state = state

    def bits(self):
        self.state = z = (self.state + 0x9E3779B97F4A7C15) & MASK
        z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK
        z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
        return z ^ z >> 31

    def below(self, bound):
        return self.bits() * bound >> 64


def stream(seed, *labels):
    for label in labels:
        seed = Random(Random(seed).bits() ^ label).bits()
    return Random(seed)


def batches(seed, samples, batch_size):
    for epoch in range(1 << 30):
        order, random = list(range(samples)), stream(seed, SHUFFLE, epoch)
        for last in range(samples - 1, 0, -1):
            other = random.below(last + 1)
            order[last], order[other] = order[other], order[last]
        for start in range(0, samples, batch_size):
            yield epoch, order[start : start + batch_size]


def element_bits(key, count):
    u32 = np.uint32
    x = np.arange(count, dtype=u32) * u32(0x9E3779B9) + u32(key & 0xFFFFFFFF)
    x = (x ^ x >> 16) * u32(0x85EBCA6B) ^ u32(key >> 32)
    x = (x ^ x >> 13) * u32(0xC2B2AE35)
    return x ^ x >> 16


class Residual(nn.Module):
    def __init__(self, layers, shortcut):
        super().__init__()
        self.layers, self.shortcut = nn.Sequential(*layers), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.layers(x) + self.shortcut(x)


def module(layer, x):
    match layer["type"]:
        case "conv":
            window = layer["kernel"], layer.get("stride", 1), layer.get("padding", 0)
            return nn.Conv2d(x.shape[1], layer["channels"], *window, bias=layer.get("bias", True))
        case "batchnorm":
            return (nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d)(x.shape[1])
        case "maxpool":
            return nn.MaxPool2d(layer["kernel"], layer.get("stride"), layer.get("padding", 0))
        case "avgpool":
            return nn.AvgPool2d(layer["kernel"], layer.get("stride"))
        case "globalpool":
            return nn.AdaptiveAvgPool2d(1)
        case "residual":
            return Residual(*(build(layer.get(key, []), x[0]) for key in ["layers", "shortcut"]))
        case "linear":
            return nn.Linear(x.shape[1], layer["features"])
        case "dropout":
            return nn.Dropout(layer["p"])
    return {"relu": nn.ReLU, "flatten": nn.Flatten}[layer["type"]]()


def build(layers, image):
    model, x = nn.Sequential(), image[None]
    for layer in layers:
        x = model.append(module(layer, x))[-1].eval()(x)
    return model.train()


def forward(model, x, seed, epoch, samples):
    """A training pass in which only the choice of what to drop is not PyTorch's."""
    if not isinstance(model, nn.Sequential):
        return model(x)
    channels = x.shape[1]
    for index, layer in enumerate(model):
        if isinstance(layer, nn.Dropout):
            keys = [stream(seed, DROPOUT, epoch, index, sample).bits() for sample in samples]
            keep = np.stack([element_bits(key, x[0].numel()) >= int(layer.p * 2**32) for key in keys])
            # Elements are counted with channels last, also after flatten.
            keep = torch.from_numpy(keep).view(len(x), -1, channels).transpose(1, 2).reshape(x.shape)
            x = x * keep / (1 - layer.p)
        else:
            x = layer(x)
            if isinstance(layer, nn.Conv2d | nn.Linear):
                channels = x.shape[1]
    return x


def train(
    model,
    optimizer,
    images,
    targets,
    seed,
    batch_size,
    steps,
    scheduler=None,
    augment=None,
    clip_norm=None,
    **loss_options,
):
    """Returns each step's loss."""
    options = {key: value for key, value in optimizer.items() if key != "type"}
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimizer["type"]](
        model.parameters(), **options
    )
    scheduler, losses = scheduler and scheduler(optimizer), []
    criterion = nn.MSELoss() if targets.is_floating_point() else nn.CrossEntropyLoss(**loss_options)
    for _, (epoch, samples) in zip(range(steps), batches(seed, len(targets), batch_size), strict=False):
        optimizer.zero_grad()
        x = torch.stack([augment(epoch, sample) for sample in samples]) if augment else images[samples]
        loss = criterion(forward(model, x, seed, epoch, samples), targets[samples])
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses
