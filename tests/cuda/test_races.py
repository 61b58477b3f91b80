"""ThreadSanitizer runs the kernels' source on the launches of real steps."""

import re
import shutil
import subprocess

import numpy as np
import pytest

LAYERS = """
    {type="conv",channels=72,kernel=1,bias=false}, {type="batchnorm"}, {type="relu"},
    {type="maxpool",kernel=3,stride=2,padding=1},
    {type="residual",layers=[{type="conv",channels=9,kernel=3,stride=2,padding=1},{type="batchnorm"}],
                     shortcut=[{type="conv",channels=9,kernel=1,stride=2},{type="batchnorm"}]}, {type="relu"},
    {type="conv",channels=40,kernel=2,padding=1}, {type="relu"}, {type="maxpool",kernel=2,stride=1},
    {type="residual",layers=[{type="dropout"}]},
    {type="avgpool",kernel=2}, {type="flatten"}, {type="linear",features=10}
"""
EVERY_RUN = f"model.layers=[{''.join(LAYERS.split())}] steps=1 cuda_graph=false"
# Between them they launch every kernel. The first overflows.
RUNS = {
    "F16": 'precision=f16 loss=mse data={format="npz",path="a.npz",layout="nchw"} batch_size=24'
    " micro_batch_size=6 clip_norm=1 all_reduce_precision=bf16",
    "F32": 'optimizer={type="sgd",lr=0.1} augment.cutout=2',
}


def record(machine, precision):
    images, targets = np.random.default_rng(0).random((24, 3, 9, 10)), np.full((24, 10), 1000.0)
    np.savez(machine.home / "a.npz", x_train=images, y_train=targets, x_test=images[:2], y_test=targets[:2])
    directory = machine.home / precision
    directory.mkdir()
    machine.train(f"run-{precision}", f"{EVERY_RUN} {RUNS[precision]}", gpus=2, record=directory)
    return directory


def replay(standins, directory, source, kernel="*"):
    libraries = [directory / "first.so", directory / "second.so"]
    compiler = [standins / "compile-module", libraries[0], f"-D{directory.name}", "-DTHREADED"]
    subprocess.run(compiler, input=source, text=True, check=True, timeout=200)
    shutil.copy(*libraries)
    # ThreadSanitizer cannot cope with the widest randomisation of addresses.
    command = ["setarch", "-R", standins / "race_check", *libraries, *directory.glob(f"{kernel}-*.launch")]
    env = {"PATH": "/usr/bin:/bin", "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_no_kernel_has_a_race(machine, standins):
    replayed = set()
    for precision in RUNS:
        directory = record(machine, precision)
        source = (directory / "source.cu").read_text()
        done = replay(standins, directory, source)
        assert done.returncode == 0, done.stderr
        replayed |= set(re.findall(r"^kernel (\w+)", done.stderr, re.MULTILINE))
    assert replayed == set(re.findall(r"__global__ void (\w+)", source))


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("activate_backward", "sums[thread] = sum;\n    __syncthreads();", "sums[thread] = sum;"),
        ("norm_statistics", "__threadfence();\n        is_last =", "is_last ="),
        ("find_overflow", "atomicOr(&scaler->has_overflowed, 1)", "scaler->has_overflowed |= 1"),
    ],
    ids=["no barrier in a block", "no fence between blocks", "no atomic"],
)
def test_a_planted_race_is_caught(machine, standins, kernel, right, wrong):
    directory = record(machine, "F16")
    source = (directory / "source.cu").read_text()
    assert source.count(right) == 1
    done = replay(standins, directory, source.replace(right, wrong), kernel)
    assert done.returncode != 0
    assert "ThreadSanitizer: data race" in done.stderr
