"""From the same weights and batches, 50 steps of ddpl follow 50 steps of PyTorch.

PyTorch computes in double precision, so that its own rounding, which differs from one processor to
the next, plays no part.
"""

import gzip
import struct

import pytest
import reference
import torch

# Absolute, for every step's loss and for every weight at the end.
TOLERANCE = 1e-5
# Among net A's 30 million activations, rounding tips a few ReLUs and maxima the other way. With
# eps = 1e-8, AdamW turns the tiny gradients that follow into full steps. PyTorch in single
# precision parts from itself in double precision by as much.
LOOSER = {("net-a", "adamw"): 1e-2}

STEPS, SEED, BATCH, MEAN, STD = 50, 7, 16, 0.3, 0.4
# The last batch of an epoch has one sample, so that some ranks get none.
TRAIN_SAMPLES, TEST_SAMPLES = 20 * BATCH + 1, 100

RELU, FLATTEN = {"type": "relu"}, {"type": "flatten"}


def conv(channels, kernel, **more):
    return {"type": "conv", "channels": channels, "kernel": kernel, **more}


def pool(kernel, **more):
    return {"type": "maxpool", "kernel": kernel, **more}


def linear(features):
    return {"type": "linear", "features": features}


def dropout(p):
    return {"type": "dropout", "p": p}


BLOCKS = [conv(32, 3, padding=1), RELU, pool(2), conv(64, 3, padding=1), RELU, pool(2)]
MODELS = {
    "linear": [FLATTEN, linear(10)],
    "relu": [RELU, FLATTEN, linear(37), RELU, linear(10)],
    "conv": [conv(5, 5, stride=2, padding=1), conv(19, 3), conv(8, 2, stride=3), FLATTEN, linear(10)],
    "maxpool": [pool(2), conv(6, 3), pool(3, stride=2), pool(2, stride=1), FLATTEN, linear(10)],
    "dropout": [conv(4, 3), dropout(0.2), FLATTEN, dropout(0.3), linear(20), dropout(0.5), linear(10)],
    "net-a": [*BLOCKS, FLATTEN, linear(128), RELU, linear(10)],
}
OPTIMIZERS = {
    "sgd": {"type": "sgd", "lr": 0.02},
    "momentum": {"type": "sgd", "lr": 0.005, "momentum": 0.9, "weight_decay": 0.01},
    "nesterov": {"type": "sgd", "lr": 0.005, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01},
    "adamw": {"type": "adamw"},
    "adamw-tuned": {"type": "adamw", "lr": 3e-4, "betas": [0.8, 0.99], "eps": 1e-5, "weight_decay": 0.3},
}


@pytest.fixture(scope="module")
def data(fashion_mnist, tmp_path_factory):
    """The start of Fashion-MNIST, as files and as tensors."""
    directory, tensors = tmp_path_factory.mktemp("data"), []
    for split, count in [("train", TRAIN_SAMPLES), ("t10k", TEST_SAMPLES)]:
        for kind, shape in [("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))]:
            header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
            with gzip.open(fashion_mnist / f"{split}-{kind}-ubyte.gz") as file:
                values = file.read(len(header) + torch.Size(shape).numel())[len(header) :]
            (directory / f"{split}-{kind}-ubyte").write_bytes(header + values)
            tensor = torch.frombuffer(bytearray(values), dtype=torch.uint8).view(shape)
            tensors.append((tensor[:, None].double() / 255 - MEAN) / STD if len(shape) > 1 else tensor.long())
    return directory, *tensors


def start(trainer, data, names, dtype=torch.float32):
    torch.manual_seed(0)
    model = reference.build(MODELS[names[0]], data[1][0].float()).to(dtype)
    trainer.configure(
        model,
        seed=SEED,
        data={"format": "idx", "path": data[0], "mean": MEAN, "std": STD},
        model={"layers": MODELS[names[0]]},
        optimizer=OPTIMIZERS[names[1]],
        train={"steps": STEPS, "batch_size": BATCH},
    )
    return model.double()


def assert_follows(reports, weights, losses, expected, tolerance):
    found = torch.tensor([report["loss"] for report in reports], dtype=torch.float64)
    loss_error = (found - torch.tensor(losses, dtype=torch.float64)).abs().max()
    weight_error = torch.stack([(weights[name] - expected[name]).abs().max() for name in expected]).max()
    print(f"largest differences: loss {loss_error:.1e}, weight {weight_error:.1e}")
    assert len(reports) == STEPS
    assert loss_error <= tolerance
    assert weight_error <= tolerance


def compare(trainer, data, names, dtype=torch.float32):
    _, images, labels, test_images, test_labels = data
    model = start(trainer, data, names, dtype)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    reports, weights = trainer.train()
    losses = reference.train(model, OPTIMIZERS[names[1]], images, labels, SEED, BATCH, STEPS)
    assert_follows(reports, weights, losses, model.state_dict(), LOOSER.get(names, TOLERANCE))
    assert all((weights[name] - before[name]).abs().max() > 50 * TOLERANCE for name in before)

    model.load_state_dict(weights, strict=True)
    scores = model.eval()(test_images)
    test_loss = torch.nn.functional.cross_entropy(scores, test_labels).item()
    assert reports[-1]["test_loss"] == pytest.approx(test_loss, abs=TOLERANCE)
    assert reports[-1]["test_accuracy"] == pytest.approx(
        (scores.argmax(1) == test_labels).float().mean().item()
    )


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_follows_pytorch(trainer, data, model, optimizer):
    compare(trainer, data, (model, optimizer))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_starts_from_weights_in_any_float_type(trainer, data, dtype):
    compare(trainer, data, ("linear", "sgd"), dtype)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw", "adamw-tuned"])
@pytest.mark.parametrize("model", MODELS)
def test_one_two_and_three_workers_agree(trainer, data, model, optimizer):
    start(trainer, data, (model, optimizer))
    runs = [trainer.train(workers) for workers in [1, 2, 3]]
    losses, expected = [report["loss"] for report in runs[0][0]], runs[0][1]
    for reports, weights in runs[1:]:
        assert_follows(reports, weights, losses, expected, LOOSER.get((model, optimizer), TOLERANCE))
