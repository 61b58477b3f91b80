"""`ddpl train` through the CUDA and NCCL code."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"
# Inputs this large make the first layer's gradients overflow in f16.
OVERFLOWING = "batch_size=1 data.std=0.02"
LINEAR = 'model.layers=[{type="flatten"},{type="linear",features=10}]'


def largest_difference(machine, *runs):
    first, second = (load(machine.weights(run)) for run in runs)
    return np.max([np.abs(first[name] - second[name]).max() for name in first])


def scaler(machine, run, step):
    with safe_open(machine.home / run / f"checkpoints/step-{step}.safetensors", "numpy") as file:
        return json.loads(file.metadata()["position"]).get("scaler")


@pytest.mark.parametrize("gpus", [1, 3])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("f32", 1e-5), ("tf32", 3e-2), ("bf16", 3e-2), ("f16", 3e-2)]
)
def test_training_follows_the_cpu(machine, gpus, precision, tolerance):
    machine.train("cpu", "steps=15", gpus=0)
    machine.train("gpu", f"steps=15 precision={precision}", gpus=gpus)
    expected, found = machine.reports("cpu"), machine.reports("gpu")
    assert [report["loss"] for report in found] == pytest.approx([r["loss"] for r in expected], abs=tolerance)
    assert found[-1]["test_loss"] == pytest.approx(expected[-1]["test_loss"], abs=tolerance)
    assert largest_difference(machine, "cpu", "gpu") <= tolerance


@pytest.mark.parametrize("model", ["", LINEAR], ids=["convolutions", "linear"])
def test_tf32_rounds_the_factors_of_products(machine, model):
    for precision in ["f32", "tf32"]:
        machine.train(precision, f"{model} steps=3 precision={precision}")
    assert 0 < largest_difference(machine, "f32", "tf32") < 1e-2


@pytest.mark.parametrize(
    ("keys", "capability", "advice"),
    [
        ("", 90, ['"auto", or "tf32"']),
        ("", 75, ['"auto"']),
        ("precision=tf32", 90, []),
        ("precision=auto", 90, []),
    ],
)
def test_idle_tensor_cores_are_named_once(machine, keys, capability, advice):
    output = machine.train("run", keys, gpus=2, capability=capability)
    assert (
        re.findall(r'tensor cores .* are idle.*\n.*help: set `train.precision` to (".*")', output) == advice
    )


@pytest.mark.parametrize(("capability", "precision"), [(75, "f16"), (80, "bf16")])
def test_auto_takes_the_precision_that_the_gpu_is_best_at(machine, capability, precision):
    assert f"GPU 0 in {precision}," in machine.train("run", "steps=1 precision=auto", capability=capability)


@pytest.mark.parametrize("precision", ["f32", "tf32", "bf16", "f16"])
def test_an_interrupted_run_ends_with_the_same_bits(machine, precision):
    keys = f"precision={precision} steps=300"
    machine.train("unbroken", keys, gpus=2)
    process = machine.start_training("broken", keys, gpus=2)
    machine.wait_for_steps("broken")
    process.send_signal(signal.SIGINT)
    machine.finish(process, 130)
    assert "resuming after step" in machine.train("broken", keys, gpus=2)
    assert machine.weights("broken") == machine.weights("unbroken")


def test_neither_graphs_nor_streaming_change_a_bit(machine):
    keys = "precision=bf16 data.train_samples=30000"
    assert "with the data on the GPU" in machine.train("usual", keys, gpus=2)
    machine.train("eager", f"{keys} cuda_graph=false", gpus=2)
    # Room for the libraries' 80 MiB, and for the data's 8 MiB, but not twice over.
    assert "streamed from the host" in machine.train("streamed", keys, gpus=2, memory_mib=92)
    assert machine.weights("usual") == machine.weights("eager") == machine.weights("streamed")


def test_a_step_is_one_graph_and_no_wait(machine):
    def count(steps):
        keys = f"steps={steps} log_every=100 data.train_samples=800"
        output = machine.train(f"run-{steps}", keys, gpus=2, trace=1)
        return np.array([output.count(f"[0] trace: {what}") for what in ["a graph", "the host waits"]])

    assert list(count(50) - count(10)) == [40, 0]


def test_engines_may_be_timed_if_the_bits_need_not_repeat(machine):
    assert "NCCL_NVLS_ENABLE=0." in machine.train("usual", gpus=2, trace=1)
    output = machine.train("timed", "deterministic=false cuda_graph=false", gpus=2, trace=1)
    assert "a graph" in output
    assert "NCCL_NVLS_ENABLE=." in output
    assert largest_difference(machine, "usual", "timed") < 1e-4


def test_all_ranks_skip_a_step_that_overflows_on_one(machine):
    """The second rank gets no training sample, but scores half of the test set with its weights."""
    for gpus in [1, 2]:
        machine.train(f"on-{gpus}", f"{OVERFLOWING} precision=f16", gpus=gpus)
    alone, together = machine.reports("on-1")[-1], machine.reports("on-2")[-1]
    assert 0 < together["skipped_steps"] < 15
    assert together["loss_scale"] == 2 ** (16 - together["skipped_steps"])
    assert together["test_loss"] == pytest.approx(alone["test_loss"], abs=1e-6)
    assert machine.weights("on-1") == machine.weights("on-2")


def test_the_loss_scale_doubles_after_2000_good_steps_across_a_resume(machine):
    keys = f"{LINEAR} precision=f16 data.train_samples=96 log_every=1000"
    machine.train("run", f"{keys} steps=1999")
    assert scaler(machine, "run", 1999) == {"scale": 2**16, "good_steps": 1999, "skipped": 0}
    machine.train("run", f"{keys} steps=2001")
    assert scaler(machine, "run", 2001) == {"scale": 2**17, "good_steps": 1, "skipped": 0}


def test_a_checkpoint_moves_between_cpu_and_gpu(machine):
    machine.train("cpu", gpus=0)
    for steps, gpus in [(7, 0), (14, 2), (21, 0), (30, 1)]:
        machine.train("moved", f"steps={steps}", gpus=gpus)
    assert largest_difference(machine, "cpu", "moved") < 1e-5


def test_skipped_steps_stay_uncounted_in_every_precision(machine):
    """Had the CPU and the GPU not the same count, AdamW's corrections would differ."""
    machine.train("cpu", f"{OVERFLOWING} precision=f16 steps=12")
    before = scaler(machine, "cpu", 12)
    assert before["skipped"] > 0
    shutil.copytree(machine.home / "cpu", machine.home / "gpu")
    for run, gpus in [("cpu", 0), ("gpu", 1)]:
        machine.train(run, f"{OVERFLOWING} steps=15", gpus=gpus)
        assert scaler(machine, run, 15) == before
    assert largest_difference(machine, "cpu", "gpu") < 1e-6


def test_a_checkpoint_of_format_1_with_a_scaler_resumes(machine):
    shutil.copy(FIXTURE / "c.toml", machine.home / "train.toml")
    shutil.copytree(FIXTURE / "f16", machine.home / "run/checkpoints")
    before = scaler(machine, "run", 40)
    assert "resuming after step 40" in machine.train("run", "precision=f16 steps=41")
    assert before["skipped"] > 0
    assert scaler(machine, "run", 41) == before | {"good_steps": before["good_steps"] + 1}


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_model_that_diverges_stops_the_run(machine, precision):
    output = machine.train("run", f"precision={precision} optimizer.lr=1e30", code=1)
    assert "training has diverged" in output


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("batch_size=20000", r"out of GPU memory\n  ddpl needs \d+ MiB more"),
        ("model.layers.0.padding=200 model.layers.2.kernel=200 batch_size=1700", "values that a GPU takes"),
    ],
)
def test_a_batch_that_does_not_fit_names_batch_size(machine, keys, complaint):
    output = machine.train("run", f"{keys} data.train_samples=20000", code=2, memory_mib=150)
    assert re.search(complaint, output)
    assert "help: lower `train.batch_size`" in output


def workers(agent):
    def children(pid):
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    return [int(children(keeper)[0]) for keeper in children(agent.pid)]


@pytest.mark.parametrize("graph", ["true", "false"])
@pytest.mark.parametrize("fault", ["", "silent-peer"], ids=["NCCL notices", "NCCL does not"])
def test_a_peers_death_aborts_the_communicator(machine, graph, fault):
    process = machine.start_training("run", f"steps=1000000 cuda_graph={graph}", gpus=2, fault=fault, trace=1)
    machine.wait_for_steps("run")
    os.kill(workers(process)[1], signal.SIGKILL)
    output = machine.finish(process, 1)
    assert re.findall(r"error: (rank \d).* (was .*)", output) == [("rank 1", "was killed by SIGKILL")]
    assert "[0] trace: the communicator is aborted" in output


def test_nccl_connects_while_a_deadline_holds(machine):
    output = machine.train("run", "steps=1", gpus=2, trace=1)
    assert re.findall(r"NCCL connects in (\w+)", output) == ["ncclCommInitRank"] * 2


@pytest.mark.parametrize("graph", ["true", "false"])
def test_a_non_blocking_communicator_gives_the_same_bits(machine, graph):
    machine.train("blocking", gpus=2)
    machine.train("polled", f"cuda_graph={graph}", gpus=2, NCCL_COMM_BLOCKING=0)
    assert machine.weights("polled") == machine.weights("blocking")


@pytest.mark.parametrize("keys", ["precision=f32", "precision=f16", "precision=bf16 micro_batch_size=2"])
def test_gradients_may_be_summed_in_bf16(machine, keys):
    keys += ' steps=4 optimizer={type="sgd",lr=0.05}'
    machine.train("wide", keys, gpus=2)
    machine.train("narrow", f"{keys} all_reduce_precision=bf16", gpus=2)
    assert 0 < largest_difference(machine, "wide", "narrow") < 1e-3
