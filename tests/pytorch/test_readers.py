"""Each reader against torchvision's or NumPy's, on files in the data set's format.

One step of a linear model on the whole training set depends on every value and label in it, and the
outputs for the test set on every value there.
"""

import itertools
import pickle
import re
import struct
from typing import ClassVar

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import datasets
from torchvision.transforms.v2 import functional as transforms

DICE = np.random.default_rng(0)


def noise(*shape):
    return DICE.integers(256, size=shape, dtype=np.uint8)


def tensors(dataset):
    images, labels = zip(*dataset, strict=True)
    return torch.stack([transforms.pil_to_tensor(image) for image in images]) / 255, torch.tensor(labels)


def assert_reads(trainer, data, train, test, tolerance=1e-5):
    """Returns the names of the classes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(train[0][0].numel(), 100))
    layers = [{"type": "flatten"}, {"type": "linear", "features": 100}]
    tables = {"optimizer": {"type": "sgd", "lr": 1}, "train": {"batch_size": 1000}}
    trainer.configure(model, data=data, model={"layers": layers}, **tables)
    _, weights = trainer.train(workers=2)
    nn.functional.cross_entropy(model(train[0].float()), train[1]).backward()
    assert (model[1].weight - weights["1.weight"] - model[1].weight.grad).abs().max() < tolerance

    scores, outputs = trainer.evaluate("--weights=start.safetensors")
    assert (outputs - model(test[0].float())).abs().max() < tolerance
    assert scores["loss"] == pytest.approx(nn.functional.cross_entropy(outputs, test[1]).item())
    return [row["name"] for row in scores["classes"]]


def refusal(trainer, data, **tables):
    trainer.configure(data=data, model={"preset": "mlp"}, **tables)
    return trainer.call("train", "c.toml", "--set=train.batch_size=1000", code=2)


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's `str`, as in the published files."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        self.write((b"U" + bytes([len(raw)]) if len(raw) < 256 else b"T" + struct.pack("<i", len(raw))) + raw)
        self.memoize(value)

    dispatch: ClassVar = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}


def dump(path, contents, protocol=2):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        (Python2Pickler if protocol == 2 else pickle.Pickler)(file, protocol).dump(contents)


@pytest.mark.parametrize(
    ("reader", "protocol", "order"),
    [(datasets.CIFAR10, 2, "C"), (datasets.CIFAR100, 2, "F"), (datasets.CIFAR10, 4, "C")],
)
def test_cifar_as_torchvision_leaves_it(trainer, monkeypatch, reader, protocol, order):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    folder, classes = trainer.home / reader.base_folder, 100 if reader is datasets.CIFAR100 else 10
    for name, _ in reader.train_list + reader.test_list:
        labels = {"coarse_labels": [1] * 9, "fine_labels" if classes == 100 else "labels": [*range(9)]}
        pixels = np.asarray(noise(9, 3072), order=order)
        dump(folder / name, {"batch_label": name, **labels, "data": pixels, "filenames": ["a"] * 9}, protocol)
    names = [f"class{index}" for index in range(classes)]
    dump(folder / reader.meta["filename"], {reader.meta["key"]: names, "num_vis": 3072}, protocol)
    splits = [tensors(reader(trainer.home, train)) for train in [True, False]]
    assert assert_reads(trainer, {"format": "cifar", "path": "."}, *splits) == names[:9]

    (folder / name).write_bytes((folder / name).read_bytes()[:9000])
    assert f"{name} is damaged: it is cut off" in refusal(trainer, {"format": "cifar", "path": folder})


def test_a_pickle_is_never_run(trainer):
    class Trap:
        def __reduce__(self):
            return open, (str(trainer.home / "sprung"), "w")

    dump(trainer.home / "data_batch_1", {"labels": [0], "data": Trap()})
    assert "data_batch_1 is damaged" in refusal(trainer, {"format": "cifar", "path": "."})
    assert not (trainer.home / "sprung").exists()


@pytest.mark.parametrize(
    ("train", "test", "labels"),
    [([f"data_batch_{n}" for n in range(1, 6)], "test_batch", 1), (["train"], "test", 2)],
)
def test_cifar_in_binary(trainer, train, test, labels):
    for name in [*train, test]:
        np.hstack([noise(7, labels) % 10, noise(7, 3072)]).tofile(trainer.home / f"{name}.bin")

    def read(names):
        rows = np.concatenate([np.fromfile(trainer.home / f"{name}.bin", np.uint8) for name in names])
        rows = torch.from_numpy(rows).view(-1, labels + 3072)
        return rows[:, labels:] / 255, rows[:, labels - 1].long()

    data = {"format": "cifar", "path": "."}
    assert_reads(trainer, data, read(train), read([test]))
    (trainer.home / f"{test}.bin").write_bytes(bytes(3000))
    assert f"{test}.bin is damaged" in refusal(trainer, data)


def test_stl10(trainer, monkeypatch):
    monkeypatch.setattr(datasets.stl10, "check_integrity", lambda *_: True)
    folder, data = trainer.home / "stl10_binary", {"format": "stl10", "path": "."}
    folder.mkdir()
    for split in ["train", "test"]:
        noise(10, 3, 96, 96).tofile(folder / f"{split}_X.bin")
        (folder / f"{split}_y.bin").write_bytes(bytes(range(10, 0, -1)))
    (folder / "class_names.txt").write_bytes(b"a\r\nb\r\nc\r\nd\r\ne\r\nf\r\ng\r\nh\r\ni\r\nj\r\n")
    splits = [tensors(datasets.STL10(trainer.home, split)) for split in ["train", "test"]]
    assert assert_reads(trainer, data, *splits) == [*"abcdefghij"]
    (folder / "test_y.bin").write_bytes(b"\1")
    assert "test_X.bin is damaged" in refusal(trainer, data)
    assert "on a login node: ddpl fetch stl10 far" in refusal(trainer, data | {"path": "far"})


def save_picture(path, mode, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    # A BMP's palette has no alpha.
    channels = 3 if path.suffix == ".bmp" else 4
    Image.fromarray(noise(3, 3, channels)).resize(size, Image.BICUBIC).convert(mode).save(path)


@pytest.mark.parametrize(
    ("files", "tolerance"),
    [
        (
            {"a.png": "RGB", "B.PNG": "L", "c.png": "RGBA", "d.png": "P", "more/e.png": "LA", "f.png": "1"},
            1e-5,
        ),
        ({"a.BMP": "RGB", "b.bmp": "P", "c.ppm": "RGB", "d.pgm": "L", "e.tif": "RGBA", "f.tiff": "L"}, 1e-5),
        # Decoders of JPEG, and ways to resize, differ in their rounding.
        (
            {
                "a.JPG": "RGB",
                "b.jpeg": "L",
                "c.jpg": "CMYK",
                "wide.png": "RGB",
                "tall.png": "RGB",
                "d.webp": "RGB",
            },
            0.01,
        ),
    ],
)
def test_image_folders(trainer, files, tolerance):
    folders = [
        trainer.home / split / name for split in ["training_set", "val"] for name in ["Zebra", "ant", "b é"]
    ]
    for folder in folders:
        for name, mode in files.items():
            save_picture(folder / name, mode, {"wide.png": (60, 40), "tall.png": (9, 15)}.get(name, (16, 16)))

    def fit(image):
        return transforms.resize(transforms.center_crop(image, [min(image.size)]), [16])

    splits = [tensors(datasets.ImageFolder(trainer.home / split, fit)) for split in ["training_set", "val"]]
    for stray in ["ant/.DS_Store", "ant/._a.png", "ant/Thumbs.db", ".ipynb_checkpoints/a.png", "notes.txt"]:
        (trainer.home / "training_set" / stray).parent.mkdir(exist_ok=True)
        (trainer.home / "training_set" / stray).write_text("junk")
    data = {"format": "images", "path": ".", "resize": 16}
    assert assert_reads(trainer, data, *splits, tolerance) == ["Zebra", "ant", "b é"]

    (folders[3] / "a.jfif").touch()
    assert "passed over 2 file(s) in . for their extensions" in trainer.call(
        "submit", "--dry-run", "train", "c.toml"
    )
    (folders[3] / "empty.jpg").touch()
    assert "empty.jpg: it is empty" in trainer.call("submit", "--dry-run", "train", "c.toml", code=2)
    (folders[3] / "empty.jpg").unlink()
    (folders[1] / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert "ant/broken.png" in refusal(trainer, data)
    save_picture(cut := folders[1] / "broken.png", "RGB", (99, 99))
    Image.open(cut).save(cut, "JPEG")
    cut.write_bytes(cut.read_bytes()[:-200])
    assert "ant/broken.png: it is cut off" in refusal(trainer, data)


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_image_that_goes_bad_costs_no_step(trainer, split):
    for part, name, index in itertools.product(["train", "val"], "ab", range(16)):
        save_picture(trainer.home / "d" / part / name / f"{index}.png", "RGB", (4, 4))
    train = {"steps": 9, "micro_batch_size": 2, "shuffle": False}
    trainer.configure(
        data={"format": "images", "path": "d", "resize": 4}, model={"preset": "mlp"}, train=train
    )
    trainer.train(workers=2)
    command = ["train", "c.toml", "--nproc-per-node=2", "--run-dir=r"]
    trainer.call(*command, "--set=train.steps=1")
    # The last sample, which is rank 1's.
    picture = trainer.home / "d" / split / "b/9.png"
    whole = picture.read_bytes()
    picture.write_bytes(b"")
    saved = 3 if split == "train" else 4
    assert f"step {saved} was saved" in trainer.call(*command, code=2)
    picture.write_bytes(whole)
    assert f"resuming after step {saved}" in trainer.call(*command)
    assert (trainer.home / "r/model.safetensors").read_bytes() == (
        trainer.run_dir / "model.safetensors"
    ).read_bytes()


def test_folders_without_a_test_set_hold_out_a_tenth(trainer):
    for name, index in itertools.product(["bus", "car", "train"], range(100)):
        save_picture(trainer.home / "d" / name / f"{index}.png", "RGB", (9, 7))
    augment = {"resized_crop": [0.2, 1], "flip": True}
    trainer.configure(
        data={"format": "images", "path": "d", "resize": 4}, augment=augment, model={"preset": "mlp"}
    )
    trainer.train()
    counts = re.search(r"(\d+) training and (\d+) test images of 3x4x4, in 3 classes \(bus", trainer.said)
    assert int(counts[1]) + int(counts[2]) == 300
    assert 15 < int(counts[2]) < 45


@pytest.mark.parametrize(
    ("dtype", "shape", "order", "save"),
    [
        ("u1", (6, 5), "C", np.savez_compressed),
        ("u1", (6, 5, 3), "F", np.savez),
        ("u1", (7,), "C", np.savez),
        ("f4", (3, 6, 5), "C", np.savez),
        ("f4", (7,), "C", np.savez),
        (">f8", (7,), "F", np.savez_compressed),
        ("f2", (), "C", np.savez),
        ("i1", (7,), "C", np.savez),
        (">i2", (6, 5, 1), "C", np.savez),
        ("i8", (7,), "C", np.savez),
        ("u4", (7,), "C", np.savez),
        ("?", (7,), "C", np.savez),
    ],
)
def test_npz(trainer, dtype, shape, order, save):
    arrays = {}
    for split, label_type in [("train", "i8"), ("test", "f4")]:
        values = DICE.uniform(0 if "u" in dtype else -3, 3, (9, *shape)).round(0 if dtype == "?" else 2)
        arrays |= {
            f"X_{split}": values.astype(dtype, order),
            f"y_{split}": np.arange(9, dtype=label_type)[:, None],
        }
    save(trainer.home / "d.npz", **arrays)

    def read(split):
        file = np.load(trainer.home / "d.npz")
        x = torch.from_numpy(file[f"X_{split}"].astype("f4")) / (
            255 if dtype == "u1" and len(shape) > 1 else 1
        )
        x = x.permute(0, 3, 1, 2) if len(shape) == 3 and shape[0] > 3 else x
        return x.reshape(9, -1), torch.from_numpy(file[f"y_{split}"][:, 0]).long()

    assert_reads(trainer, {"format": "npz", "path": "d.npz"}, read("train"), read("test"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"x_train": np.full((4, 2), np.nan)}, "`x_train` has values that are not finite"),
        ({"x_train": np.array([[{}]] * 4)}, "has the dtype |O"),
        ({"x_train": np.zeros((4, 3, 3, 3))}, "set `data.layout`"),
        ({"x_train": np.zeros((4, 3))}, "but test samples are"),
        ({"x_train": np.zeros((0, 2))}, "is empty"),
        ({"y_test": np.arange(3)}, "`y_test` has 3 rows"),
        ({"y_test": np.arange(4) - 1}, "has -1, which is no class"),
        ({"y_test": np.arange(4) / 2}, 'set `train.loss` to "mse"'),
        ({"y_test": np.arange(4) * 250_000}, 'set `train.loss` to "mse"'),
        ({"y_test": np.eye(4)}, "one-hot"),
        ({"y_test": None}, "it has: x_train, y_train, x_test"),
    ],
)
def test_arrays_that_cannot_be_used_are_named(trainer, change, complaint):
    x, y = np.zeros((4, 2)), np.arange(4)
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y} | change
    np.savez(trainer.home / "d.npz", **{name: array for name, array in arrays.items() if array is not None})
    assert complaint in refusal(trainer, {"format": "npz", "path": "d.npz"})


def test_an_npz_that_does_not_fit_in_memory_is_not_called_damaged(trainer):
    x, y = np.zeros((300, 1 << 20), "u1"), np.arange(300) % 2
    np.savez_compressed(trainer.home / "d.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])
    trainer.configure(data={"format": "npz", "path": "d.npz"}, model={"preset": "mlp"})
    limited = ["sh", "-c", 'ulimit -d 200000; exec "$0" train c.toml', trainer.ddpl]
    assert "too little memory: unpacking d.npz needs 301 MiB" in trainer.call("run", *limited, code=2)


def test_a_flipped_bit_in_an_npz_is_noticed(trainer):
    np.savez(trainer.home / "d.npz", a=np.full((4, 50), 7, "u1"), b=np.arange(4))
    (trainer.home / "d.npz").write_bytes(
        (trainer.home / "d.npz").read_bytes().replace(b"\7\7\7", b"\7\6\7", 1)
    )
    data = {"format": "npz", "path": "d.npz", "arrays": ["a", "b", "a", "b"]}
    assert "d.npz is damaged: in `a`" in refusal(trainer, data)
