"""Seeded models, whose layers fuse and share buffers in ways that no list of cases would think of."""

import json
import random

import numpy as np
import pytest
from safetensors.numpy import load, save_file


def conv(rng, channels, stride=1, kernel=None):
    kernel = kernel or rng.choice([1, 3])
    keys = {"kernel": kernel, "stride": stride, "padding": kernel // 2, "bias": rng.random() < 0.3}
    return {"type": "conv", "channels": channels, **keys}


def same_shape(rng):
    """Layers that may follow a convolution anywhere."""
    pool = {"type": "maxpool", "kernel": 3, "stride": 1, "padding": 1}
    chances = [
        ({"type": "batchnorm"}, 0.7),
        ({"type": "relu"}, 0.5),
        (pool, 0.15),
        ({"type": "dropout"}, 0.1),
    ]
    return [layer for layer, chance in chances if rng.random() < chance]


def model(rng):
    layers, channels = same_shape(rng) if rng.random() < 0.3 else [], 3
    for _ in range(3):
        stride, before = rng.choice([1, 1, 2]), channels
        channels = rng.choice([channels, channels, 5, 12, 72])
        body = [conv(rng, channels, stride), *same_shape(rng)]
        if rng.random() < 0.3:
            layers += [*body, {"type": "maxpool", "kernel": 2, "stride": rng.choice([1, 2, 3]), "padding": 1}]
            continue
        projects = (stride, channels) != (1, before) or rng.random() < 0.2
        shortcut = [conv(rng, channels, stride, 1), *same_shape(rng)] if projects else []
        layers.append({"type": "residual", "layers": body, "shortcut": shortcut})
        layers += rng.choice([[], [{"type": "relu"}], [{"type": "relu"}], same_shape(rng)])
    return [*layers, {"type": "flatten"}, {"type": "linear", "features": 10}]


def toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={toml(item)}" for key, item in value.items() if item != []) + "}"
    return f"[{','.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_model_follows_the_cpu(machine, seed):
    keys = f"model.layers={toml(model(random.Random(seed)))} data.train_samples=13 data.test_samples=5"
    keys += ' optimizer={type="sgd",lr=0.01}'
    machine.train("start", f"{keys} steps=1", gpus=0)
    # Batch norm's weights get both signs.
    start, signs = load(machine.weights("start")), np.random.default_rng(seed)
    for name in [
        name.removesuffix("running_mean") + "weight" for name in sorted(start) if "running_mean" in name
    ]:
        start[name] = start[name] * signs.choice(np.float32([1, 1, -1]), start[name].shape)
    save_file(start, machine.home / "start.safetensors")

    for run, gpus in [("cpu", 0), ("gpu", 1)]:
        machine.train(run, f"{keys} steps=2 model.weights=start.safetensors", gpus=gpus)
    expected, found = load(machine.weights("cpu")), load(machine.weights("gpu"))
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
    assert machine.reports("gpu")[-1]["test_loss"] == pytest.approx(
        machine.reports("cpu")[-1]["test_loss"], 1e-4
    )
