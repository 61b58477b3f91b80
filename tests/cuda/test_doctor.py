"""`ddpl doctor` compares every operation with the CPU backend, in each precision."""

import re

import pytest

CUDA_12, CUDA_13 = 12020, 13000


@pytest.mark.parametrize(
    ("capability", "driver", "nvrtc"),
    [(70, CUDA_13, 12), (80, CUDA_12, 12), (90, CUDA_12, 12)]
    + [(capability, CUDA_13, 13) for capability in [75, 80, 86, 89, 90, 100, 120]],
)
def test_every_kernel_compiles_and_matches_the_cpu(machine, capability, driver, nvrtc):
    output = machine.run("doctor", capability=capability, driver=driver, cudnn=91002, trace=1)
    precisions = ["f32", "tf32", "bf16", "f16"] if capability >= 80 else ["f32", "f16"]
    assert f"right in {', '.join(precisions)}\n" in output
    assert f"NVRTC {nvrtc}." in output
    compiled = re.findall(r"NVRTC compiled for sm_(\d+) -D(\w+)", output)
    assert compiled == [(str(capability), precision.upper().removeprefix("T")) for precision in precisions]


def test_a_newer_gpu_takes_the_code_of_its_generation(machine):
    assert "sm_90 -DF32" in machine.run("doctor", capability=95, trace=1)


def test_a_gpu_that_miscalculates_is_named(machine):
    output = machine.run("doctor", code=1, gpus=2, fault="wrong-product@1")
    assert re.search(r"GPUs +FAILED +rank 1 on \S+: in f32, conv.*\n +help: .*--exclude", output)


@pytest.mark.parametrize("options", [{"gpus": 3}, {"gpus": 1}], ids=["a GPU each", "one GPU for all"])
def test_ranks_reduce_through_nccl(machine, options):
    assert "right through NCCL among 3 workers" in machine.run("doctor --nproc-per-node 3", **options)


def test_a_wrong_sum_on_one_rank_fails_the_job(machine):
    output = machine.run("doctor", code=1, gpus=2, fault="wrong-sum@1")
    assert re.search(r"all-reduce +FAILED +value 100 of 10007 is wrong", output)
