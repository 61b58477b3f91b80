"""Schedules, losses, clipping, accumulation, augmentation and scores, against PyTorch."""

import json

import numpy as np
import pytest
import reference
import torch
from safetensors import safe_open
from torch import nn
from torch.optim import lr_scheduler
from torchvision.transforms.v2 import functional as transforms

SAMPLES, BATCH, STEPS, CLASSES = 37, 8, 20, 12
SGD = {"type": "sgd", "lr": 0.05, "momentum": 0.9}
DATA = {"format": "npz", "path": "d.npz", "mean": 0.4, "std": 0.3}
HEAD = [{"type": "flatten"}, {"type": "linear", "features": CLASSES}]
NORM, RELU = {"type": "batchnorm"}, {"type": "relu"}


def conv(channels, **more):
    return {"type": "conv", "channels": channels, "kernel": 3, "padding": 1, **more}


def block(*layers, **more):
    return {"type": "residual", "layers": [*layers], **more}


MODELS = {
    "norm first": [
        NORM,
        conv(5, bias=False),
        NORM,
        RELU,
        {"type": "avgpool", "kernel": 3, "stride": 2},
        *HEAD,
    ],
    "blocks": [
        block(conv(16), RELU, shortcut=[conv(16, bias=False), NORM]),
        block(NORM),
        {"type": "maxpool", "kernel": 3, "stride": 2, "padding": 1},
        block(conv(16, stride=2), shortcut=[{"type": "avgpool", "kernel": 2}]),
        RELU,
        {"type": "globalpool"},
        *HEAD,
    ],
    "flat": [*HEAD, NORM, block({"type": "linear", "features": CLASSES}, RELU)],
}


@pytest.fixture
def pixels(trainer):
    torch.manual_seed(0)
    images, labels = (
        torch.randint(256, (SAMPLES, 3, 8, 12), dtype=torch.uint8),
        torch.arange(SAMPLES) % CLASSES,
    )
    np.savez(trainer.home / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return images, labels


def normalised(images):
    return (images.double() / 255 - DATA["mean"]) / DATA["std"]


def compare(trainer, pixels, layers, workers=1, train=None, tables=None, **options):
    images, labels = pixels
    model, train = reference.build(layers, images[0].float()), {"steps": STEPS} | (train or {})
    trainer.configure(model, data=DATA, model={"layers": layers}, optimizer=SGD, train=train, **tables or {})
    reports, weights = trainer.train(workers)
    losses = reference.train(model.double(), SGD, normalised(images), labels, 0, BATCH, STEPS, **options)
    assert [report["loss"] for report in reports] == pytest.approx(losses, abs=5e-5)
    for name, expected in model.state_dict().items():
        assert "num_batches" in name or (weights[name] - expected).abs().max() < 5e-5, name
    return reports, model.eval()


@pytest.mark.parametrize("model", MODELS)
def test_layers_follow_pytorch(trainer, pixels, model):
    reports, model = compare(trainer, pixels, MODELS[model])
    loss = nn.functional.cross_entropy(model(normalised(pixels[0])), pixels[1]).item()
    assert reports[-1]["test_loss"] == pytest.approx(loss, abs=5e-5)


def warmed(main):
    def build(optimizer):
        warmup = lr_scheduler.LinearLR(optimizer, 1 / 5, total_iters=4)
        return lr_scheduler.SequentialLR(optimizer, [warmup, main(optimizer)], [5])

    return build


# An epoch is 5 steps.
@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        ({"warmup_steps": 5}, warmed(lambda it: lr_scheduler.ConstantLR(it, 1))),
        ({"type": "step", "step_size": 1, "gamma": 0.5}, lambda it: lr_scheduler.StepLR(it, 5, 0.5)),
        ({"type": "step", "milestones": [1, 3]}, lambda it: lr_scheduler.MultiStepLR(it, [5, 15])),
        (
            {"type": "cosine", "eta_min": 0.01, "warmup_epochs": 1},
            warmed(lambda it: lr_scheduler.CosineAnnealingLR(it, STEPS - 5, 0.01)),
        ),
        (
            {"type": "onecycle"},
            lambda it: lr_scheduler.OneCycleLR(it, SGD["lr"], STEPS, cycle_momentum=False),
        ),
    ],
)
def test_schedules_follow_pytorch(trainer, pixels, schedule, scheduler):
    reports, _ = compare(trainer, pixels, HEAD, tables={"schedule": schedule}, scheduler=scheduler)
    assert len({report["lr"] for report in reports}) > 2


@pytest.mark.parametrize(("workers", "micro"), [(1, 8), (1, 3), (3, 2)])
def test_smoothing_and_clipping_do_not_depend_on_how_a_batch_is_split(trainer, pixels, workers, micro):
    options = {"label_smoothing": 0.2, "clip_norm": 0.5}
    compare(
        trainer, pixels, [conv(16), RELU, *HEAD], workers, options | {"micro_batch_size": micro}, **options
    )


def test_batch_norm_sees_the_same_groups_in_pieces_as_on_more_workers(trainer, pixels):
    runs = []
    for workers, micro in [(2, 4), (1, 4)]:
        train = {"steps": 4, "micro_batch_size": micro}
        trainer.configure(data=DATA, model={"layers": MODELS["norm first"]}, optimizer=SGD, train=train)
        runs.append(trainer.train(workers)[1])
    assert all(torch.allclose(runs[0][name], runs[1][name], atol=1e-6) for name in runs[0])


def test_augmentation_is_as_documented_on_any_number_of_workers(trainer, pixels):
    def augment(epoch, sample):
        random = reference.stream(0, reference.AUGMENT, epoch, sample, 1)
        top, left, flip, y, x = (random.below(bound) for bound in [5, 5, 2, 8, 12])
        image = transforms.crop(transforms.pad(pixels[0][sample], [2]), top, left, 8, 12)
        image = transforms.horizontal_flip(image) if flip else image.clone()
        image[:, max(y - 2, 0) : y + 2, max(x - 2, 0) : x + 2] = round(255 * DATA["mean"])
        return normalised(image)

    tables = {"augment": {"crop_padding": 2, "flip": True, "cutout": 4}}
    compare(trainer, pixels, HEAD, workers=2, tables=tables, augment=augment)


def test_regression_follows_pytorch(trainer):
    torch.manual_seed(0)
    features, targets = torch.randn(SAMPLES, 6).double(), torch.randn(SAMPLES, 3).double()
    np.savez(trainer.home / "d.npz", x_train=features, y_train=targets, x_test=features, y_test=targets)
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
    model.append(nn.Linear(256, 3))
    data, train = {"format": "npz", "path": "d.npz"}, {"steps": STEPS, "loss": "mse"}
    trainer.configure(model, data=data, model={"preset": "mlp"}, optimizer=SGD, train=train)
    reports, _ = trainer.train(workers=2)
    losses = reference.train(model.double(), SGD, features, targets, 0, BATCH, STEPS)
    assert [report["loss"] for report in reports] == pytest.approx(losses, abs=1e-5)
    assert "accuracy" not in reports[-1]
    scores, _ = trainer.evaluate(f"--run-dir={trainer.run_dir}")
    assert scores["loss"] == pytest.approx(nn.functional.mse_loss(model(features), targets).item(), abs=1e-5)


def test_scores_are_those_of_the_outputs_and_the_best_weights_are_kept(trainer, pixels):
    images, labels = pixels
    np.savez(trainer.home / "d.npz", x_train=images, y_train=labels, x_test=images.flip(3), y_test=labels)
    trainer.configure(data=DATA, model={"layers": HEAD}, optimizer=SGD, train={"steps": 40})
    tested = [report for report in trainer.train()[0] if "test_loss" in report]
    best = max(tested, key=lambda report: report["test_accuracy"])
    assert best != tested[-1]
    with safe_open(trainer.run_dir / "best.safetensors", "pt") as file:
        assert json.loads(file.metadata()["best"])["step"] == best["step"]

    for report, flags in [(tested[-1], []), (best, ["--best"])]:
        scores, outputs = trainer.evaluate(f"--run-dir={trainer.run_dir}", *flags)
        hits = (outputs.topk(5).indices == labels[:, None]).float()
        expected = {"loss": nn.functional.cross_entropy(outputs, labels), "accuracy": hits[:, 0].mean()}
        for key, value in (expected | {"top5": hits.sum(1).mean()}).items():
            assert scores[key] == pytest.approx(report[f"test_{key}"]) == pytest.approx(value.item())
        by_class = [hits[labels == label, 0].mean().item() for label in range(CLASSES)]
        assert [row["accuracy"] for row in scores["classes"]] == pytest.approx(by_class)
