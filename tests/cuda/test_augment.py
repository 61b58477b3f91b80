"""Data that stays on the GPU is augmented there, to the same bits as on the host."""

import numpy as np
import pytest

AUGMENT = "augment.crop_padding=2 augment.flip=true augment.cutout=3"
LINEAR = 'model.layers=[{type="flatten"},{type="linear",features=10}]'
# Beside the libraries' 64 MiB there is room for the data's 8 MiB or more, but not twice over.
TOO_SMALL = {"memory_mib": 76}


def write_arrays(machine, kind, count):
    """With channels first, so that they must be reordered."""
    random = np.random.default_rng(0)
    images, labels = (
        random.integers(256, size=(count, 3, 9, 10)).astype(kind),
        random.integers(10, size=count),
    )
    np.savez(machine.home / "a.npz", x_train=images, y_train=labels, x_test=images[:9], y_test=labels[:9])
    return 'data={format="npz",path="a.npz",layout="nchw",mean=[0.4,0.5,0.6],std=[2,3,4]}'


@pytest.mark.parametrize(("kind", "count"), [("uint8", 30_000), ("float64", 40_000)])
@pytest.mark.parametrize("model", ["", LINEAR], ids=["convolutions", "flattened"])
def test_the_gpu_augments_as_the_host_does(machine, kind, count, model):
    plain = f"{write_arrays(machine, kind, count)} {model} steps=5 batch_size=32"
    assert "with the data on the GPU" in machine.train("resident", f"{plain} {AUGMENT}")
    assert "streamed from the host" in machine.train("streamed", f"{plain} {AUGMENT}", **TOO_SMALL)
    machine.train("plain", plain)
    assert machine.weights("resident") == machine.weights("streamed") != machine.weights("plain")


def test_a_resized_crop_is_left_to_the_host(machine):
    keys = f"{AUGMENT} augment.resized_crop=[0.3,1] steps=15"
    assert "streamed from the host" in machine.train("gpu", keys)
    machine.train("cpu", keys, gpus=0)
    assert machine.reports("gpu")[-1]["loss"] == pytest.approx(machine.reports("cpu")[-1]["loss"], abs=1e-5)
