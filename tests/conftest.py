"""What the pytest suites share. They fail, and do not skip, when something is missing."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure(config):
    # Linux may share the processors out by session, and each of ddpl's workers has its own. In one
    # session together, all the tests' other processes would starve.
    if hasattr(config, "workerinput"):
        os.setsid()


@pytest.fixture(scope="session")
def ddpl():
    path = Path(os.environ.get("DDPL_BINARY", ROOT / "target/release/ddpl"))
    assert path.is_file(), f"{path} is missing: run cargo build --release"
    return path


@pytest.fixture(scope="session")
def tools():
    """The directory of Apptainer, conda, uv and pixi."""
    path = Path(os.environ.get("DDPL_TOOLS", "/opt/ddpl-ci/tools")) / "bin"
    assert path.exists(), "install them as .ci/run does, and name the prefix in DDPL_TOOLS"
    return path


@pytest.fixture(scope="session")
def fashion_mnist():
    path = Path("/usr/share/datasets/fashion-mnist")
    assert path.is_dir(), f"{path} is missing: install Debian's dataset-fashion-mnist"
    return path


@pytest.fixture(scope="session")
def wheels():
    """The `nvidia` directory of this Python's packages."""
    return Path(sysconfig.get_path("purelib"), "nvidia")


@pytest.fixture(scope="session")
def standins(wheels):
    """A directory of stand-ins for NVIDIA's libraries, which every user can read."""
    command = [ROOT / "tests/cuda/standins/build", wheels]
    return Path(subprocess.check_output(command, text=True, timeout=600).strip())


@pytest.fixture
def disk():
    """A small file system of its own, which every user can write to."""
    with tempfile.NamedTemporaryFile() as image, tempfile.TemporaryDirectory() as path:
        image.truncate(32 << 20)
        subprocess.run(["mkfs.ext4", "-q", image.name], check=True)
        subprocess.run(["mount", "-o", "loop", image.name, path], check=True)
        Path(path).chmod(0o777)
        yield Path(path)
        subprocess.run(["umount", "--lazy", path], check=True)


@pytest.fixture(scope="session")
def build_nvml(wheels, tmp_path_factory):
    """Returns a directory with a stand-in for NVIDIA's management library, with these functions renamed."""

    def build(**renamed):
        directory, source = tmp_path_factory.mktemp("nvml"), ROOT / "tests/findings/nvml.c"
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-isystem{wheels}/cu13/include"]
        text = source.read_text()
        for old, new in renamed.items():
            text = text.replace(old, new)
        command = ["gcc", *flags, "-xc", "-", "-o", directory / "libnvidia-ml.so.1"]
        subprocess.run(command, input=text, text=True, check=True, timeout=100)
        return directory

    return build


@pytest.fixture(scope="session")
def nvml(build_nvml):
    return build_nvml()
