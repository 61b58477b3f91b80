"""`ddpl doctor` compares every operation with the CPU backend, in each precision."""

import re

import pytest

CUDA_12, CUDA_13 = 12020, 13000
FEW_PRECISIONS = {"capability": 75}


def compiled(output):
    return re.findall(r"NVRTC compiled for sm_(\d+) -D(\w+)", output)


@pytest.mark.parametrize(("capability", "precisions"), [(70, "f32, f16"), (90, "f32, tf32, bf16, f16")])
def test_every_operation_matches_the_cpu(machine, capability, precisions):
    assert f"right in {precisions}\n" in machine.run("doctor", capability=capability, cudnn=91002)


@pytest.mark.parametrize(
    ("capability", "driver", "nvrtc"),
    [(70, CUDA_13, 12), (80, CUDA_12, 12), (90, CUDA_12, 12)]
    + [(capability, CUDA_13, 13) for capability in [75, 80, 86, 89, 90, 100, 120]],
)
def test_every_kernel_compiles(machine, capability, driver, nvrtc):
    """The stand-ins would run the same host code for each, so here nothing runs, and the doctor objects."""
    output = machine.run("doctor", code=1, capability=capability, driver=driver, cudnn=91002, trace=1, dry=1)
    assert f"NVRTC {nvrtc}." in output
    formats = ["F32", "F32", "BF16", "F16"] if capability >= 80 else ["F32", "F16"]
    assert compiled(output) == [(str(capability), each) for each in formats]


def test_a_newer_gpu_takes_the_code_of_its_generation(machine):
    assert compiled(machine.train("run", "steps=1", capability=95, trace=1)) == [("90", "F32")]


def test_every_fault_of_a_gpu_is_named_and_the_other_gpu_keeps_its_verdict(machine):
    output = machine.run("doctor", code=1, gpus=2, fault="wrong-product@1", **FEW_PRECISIONS)
    assert re.search(r"GPUs +FAILED +rank 1 on \S+: in f32, conv", output)
    assert {"wide convolutions", "regression", "AdamW"} < set(re.findall(r"rank 1 .* in f32, (.*?):", output))
    assert re.search(r"1 x Stand-in GPU 0.*: right in f32, f16\n +help: .*--exclude", output)
    assert re.search(r"all-reduce +FAILED .*a step on all ranks", output)


def test_an_error_in_one_case_does_not_hide_the_next(machine):
    output = machine.run("doctor", code=2, fault="no-engine", **FEW_PRECISIONS)
    for case in ["in f32, convolutions with pooling", "in f16, wide convolutions"]:
        assert f"{case}: cuDNN has no way" in output
    assert "linear layers" not in output


@pytest.mark.parametrize(
    ("options", "code", "complaint"),
    [
        ({"nccl": 21403}, 2, r"all-reduce +FAILED +rank 0 on \S+, rank 1 on \S+: .*no usable NCCL"),
        ({"fault": "no-network"}, 1, r"all-reduce +FAILED .*ncclGetUniqueId failed"),
        ({"fault": "unreachable-peer"}, 1, r"all-reduce +FAILED .*waited 5.0s for the other ranks to join"),
        ({"fault": "crash-in-nccl@1"}, 1, r"rank 1 .* SIGABRT"),
    ],
    ids=["too old", "no network", "hangs", "crashes"],
)
def test_each_gpu_keeps_its_verdict_when_nccl_fails(machine, options, code, complaint):
    output = machine.run("doctor --join-timeout 5s", code=code, gpus=2, **options, **FEW_PRECISIONS)
    assert re.search(r"GPUs +ok +1 x Stand-in GPU 0.*right in f32, f16", output)
    assert re.search(complaint, output)


@pytest.mark.parametrize("options", [{"gpus": 3}, {"gpus": 1}], ids=["a GPU each", "one GPU for all"])
def test_ranks_reduce_through_nccl(machine, options):
    output = machine.run("doctor --nproc-per-node 3", **options, **FEW_PRECISIONS)
    assert "right through NCCL among 3 workers" in output


def test_a_wrong_sum_on_one_rank_fails_the_job(machine):
    output = machine.run("doctor", code=1, gpus=2, fault="wrong-sum@1", **FEW_PRECISIONS)
    assert re.search(r"all-reduce +FAILED +rank 1 on \S+: value 100 of 10007 is wrong", output)
    assert "value 100 of 1048576 is wrong" in output
