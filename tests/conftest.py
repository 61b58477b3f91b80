"""What the Slurm and PyTorch suites share. Both fail, and do not skip, when something is missing."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def ddpl():
    path = Path(os.environ.get("DDPL_BINARY", ROOT / "target/release/ddpl"))
    assert path.is_file(), f"{path} is missing: run cargo build --release"
    return path


@pytest.fixture(scope="session")
def fashion_mnist():
    path = Path("/usr/share/datasets/fashion-mnist")
    assert path.is_dir(), f"{path} is missing: install Debian's dataset-fashion-mnist"
    return path
