"""The presets against torchvision's models."""

import numpy as np
import pytest
import reference
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

STEPS, BATCH, SAMPLES = 3, 16, 48
SGD = {"type": "sgd", "lr": 0.001, "momentum": 0.9, "weight_decay": 1e-4}


def resnet20(classes):
    model = ResNet(BasicBlock, [1, 1, 1, 1])
    model.inplanes, model.conv1, model.bn1 = (
        16,
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
    )
    model.maxpool = model.layer4 = nn.Identity()
    for group, width in enumerate([16, 32, 64], 1):
        setattr(model, f"layer{group}", model._make_layer(BasicBlock, width, 3, stride=min(group, 2)))
    model.fc = nn.Linear(64, classes)
    return model


def resnet18(classes):
    return torchvision.models.resnet18(num_classes=classes)


def resnet9(classes):
    def unit(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    def block(width):
        return reference.Residual([*unit(width, width), *unit(width, width)], [])

    return nn.Sequential(
        *(*unit(3, 64), *unit(64, 128), nn.MaxPool2d(2), block(128), *unit(128, 256), nn.MaxPool2d(2)),
        *(*unit(256, 512), nn.MaxPool2d(2), block(512), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(512, classes),
    )


def write_images(trainer, side, classes=10, count=SAMPLES):
    torch.manual_seed(0)
    smooth = nn.functional.interpolate(torch.randn(count, 3, 8, 8), side, mode="bilinear")
    images, labels = smooth + torch.randn_like(smooth) / 4, torch.arange(count) % classes
    np.savez(trainer.home / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    return {"format": "npz", "path": "d.npz"}, images, labels


@pytest.mark.parametrize(("build", "side"), [(resnet18, 96), (resnet20, 32), (resnet9, 16)])
def test_a_preset_follows_pytorch_and_loads_into_it(trainer, build, side):
    data, images, labels = write_images(trainer, side)
    model, train = build(10), {"steps": STEPS, "batch_size": BATCH}
    trainer.configure(model, data=data, model={"preset": build.__name__}, optimizer=SGD, train=train)
    reports, weights = trainer.train()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    losses = reference.train(model.double(), SGD, images.double(), labels, 0, BATCH, STEPS)

    errors = {"loss": max(abs(report["loss"] - loss) for report, loss in zip(reports, losses, strict=True))}
    assert weights.keys() == start.keys()
    for name, expected in model.state_dict().items():
        kind = "statistics" if "running" in name else "weights"
        errors[kind] = max(errors.get(kind, 0), (weights[name] - expected).abs().max().item())
        # Small weights would pass any absolute test without having moved.
        assert (weights[name] - expected).double().norm() <= 0.05 * (
            expected - start[name]
        ).double().norm(), name
    print("largest differences:", errors)
    assert max(errors.values()) < 1e-3

    model.load_state_dict(weights, strict=True)
    _, outputs = trainer.evaluate(f"--run-dir={trainer.run_dir}")
    print("and in a logit:", error := (outputs - model.eval()(images.double())).abs().max().item())
    assert error < 1e-5


def test_published_weights_give_the_same_logits_and_can_be_fine_tuned(trainer):
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    data, images, _ = write_images(trainer, 224, classes=3, count=4)
    model = resnet18(1000).eval()
    model.load_state_dict(load_file(path), strict=True)
    trainer.configure(data=data, model={"preset": "resnet18", "outputs": 1000})
    _, outputs = trainer.evaluate(f"--weights={path}")
    print("largest difference:", error := (outputs - model.double()(images.double())).abs().max().item())
    assert error < 1e-4

    trainer.configure(data=data, model={"preset": "resnet18", "weights": path}, optimizer=SGD | {"lr": 0})
    _, weights = trainer.train()
    assert "`fc.weight` starts afresh, with 3 outputs" in trainer.said
    assert weights["fc.weight"].shape == (3, 512)
    assert torch.equal(weights["layer4.1.conv2.weight"], load_file(path)["layer4.1.conv2.weight"])


def test_the_starting_weights_are_spread_like_torchvisions(trainer):
    data, _, _ = write_images(trainer, 32)
    trainer.configure(data=data, model={"preset": "resnet18"}, optimizer=SGD | {"lr": 0})
    _, weights = trainer.train()
    for name, expected in resnet18(10).named_parameters():
        if name != "fc.bias":
            assert weights[name].square().mean() == pytest.approx(expected.square().mean().item(), rel=0.1), (
                name
            )
