"""Finding NVIDIA's libraries, and saying what is missing."""

import subprocess
import sys

import pytest

SHORT = "steps=1"
LIBRARIES = ["libnvrtc.so.13", "libcublas.so.13", "libcudnn.so.9", "libnccl.so.2"]


@pytest.fixture
def link(standins):
    def link(directory, *names):
        directory.mkdir(parents=True, exist_ok=True)
        for name in names:
            (directory / name).symlink_to(standins / name)
        return directory

    return link


@pytest.fixture
def bare(machine, link):
    """A machine with a driver, and a Python without wheels."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", machine.home / "venv"], check=True)
    machine.env["PATH"] = f"{machine.home}/venv/bin:{machine.env['PATH']}"
    machine.env["LD_LIBRARY_PATH"] = link(machine.home / "driver", "libcuda.so.1")
    return machine


def test_each_library_may_be_in_a_place_of_its_own(bare, link):
    [packages] = bare.home.glob("venv/lib/*/site-packages")
    places = [
        bare.home / "driver",
        bare.home / "cuda/lib64",
        bare.home / "conda/lib",
        packages / "nvidia/nccl/lib",
    ]
    for place, name in zip(places, LIBRARIES, strict=True):
        link(place, name)
    output = bare.run(
        "doctor", gpus=2, capability=75, CUDA_HOME=bare.home / "cuda", CONDA_PREFIX=bare.home / "conda"
    )
    origins = [line.split(", from ")[1] for line in output.splitlines() if ", from " in line]
    assert origins == ["the loader's path", *map(str, places[1:])]


@pytest.mark.parametrize(
    ("missing", "wheel"),
    list(zip(LIBRARIES, ["nvidia-cuda-nvrtc<", "nvidia-cublas<", "cudnn-cu13", "nccl-cu13"], strict=True)),
)
def test_a_missing_library_is_one_error_with_a_remedy(bare, link, missing, wheel):
    link(bare.home / "driver", *set(LIBRARIES) - {missing})
    output = bare.train("run", SHORT, code=2, gpus=2)
    assert output.count("error") == 1
    for words in [f"looked for {missing}", "CUDA_HOME (not set)", "wheels of python3 (it has none)", wheel]:
        assert words in output


def test_one_gpu_without_convolutions_needs_neither_cudnn_nor_nccl(bare, link):
    link(bare.home / "driver", *LIBRARIES[:2])
    bare.train("run", SHORT + ' model.layers=[{type="flatten"},{type="linear",features=10}]')


def test_a_damaged_library_is_passed_over_or_named(bare, link):
    (link(bare.home / "driver", *LIBRARIES[:2]) / "libcudnn.so.9").write_text("cut off")
    assert "cannot use libcudnn.so.9: " in bare.train("run", SHORT, code=2)
    link(bare.home / "cuda/lib", "libcudnn.so.9")
    bare.train("run", SHORT, CUDA_HOME=bare.home / "cuda")


def test_a_library_that_lacks_a_function_is_too_old(bare, link, standins):
    (link(bare.home / "driver", LIBRARIES[0]) / "libcublas.so.13").symlink_to(standins / "libnccl.so.2")
    assert "it has no cublasGetProperty, so it is too old" in bare.train("run", SHORT, code=2)


def test_the_real_libraries_load_from_their_wheels(bare, wheels):
    """The real cuBLAS then sees through the driver's stand-in."""
    output = bare.train("run", SHORT, code=1, PYTHON_EXEC=sys.executable)
    assert "cublasCreate_v2 failed" in output
    assert f"from {wheels}/cu13/lib" in output


@pytest.mark.parametrize(
    ("keys", "options", "complaint"),
    [
        ("", {"driver": 11080}, "it runs CUDA 11.8, and ddpl needs 12"),
        ("", {"fault": "no-device"}, "no CUDA-capable device is detected"),
        ("", {"capability": 60}, "needs 7.0 or later"),
        ("", {"capability": 990}, "libnvrtc.so.13: version 13.2 cannot compile for the Stand-in"),
        ("", {"capability": 70}, "pip install 'nvidia-cudnn-cu12<9.11'"),
        ("", {"driver": 12080, "cudnn_cuda": 13000}, "it is for CUDA 13"),
        ("", {"cudnn_cuda": 12090}, "looked for libcublasLt.so.12"),
        ("", {"nccl": 21403, "gpus": 2}, "it is version 2.14, and ddpl needs 2.18"),
        ("", {"fault": "no-engine"}, "cuDNN has no way to convolve 8 images"),
        ("precision=tf32", {"capability": 75}, 'is "tf32", which the Stand-in GPU 0 does not have'),
        ("precision=bf16", {"capability": 75}, "which the Stand-in GPU 0 does not have"),
        (
            "precision=auto",
            {"second_capability": 75, "gpus": 2},
            "on a GPU in f16, and rank 0 on a GPU in bf16",
        ),
    ],
)
def test_gpus_that_cannot_be_used_are_an_error(machine, keys, options, complaint):
    assert machine.train("run", keys, code=2, **options).count(complaint) == 1
    assert not machine.reports("run")
