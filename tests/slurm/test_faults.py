"""Lost nodes, partitions, suspension and a stalled disk, on two or three nodes of two workers."""

import os
import signal
import subprocess
import time

import pytest
from safetensors.numpy import load_file

NODE_TIMEOUT_S = 15
TRAIN = f"ddpl train train.toml --checkpoint-every 1s --node-timeout {NODE_TIMEOUT_S}s"
CONCLUDE = "ddpl conclude $? --run-dir ddpl-runs/train"
PAIR = "-N2 --gres=gpu:2"


def start_and_save(lab, options, line):
    lab.control("throttle", "8mbit")
    job = lab.submit(options, line)
    lab.wait("a checkpoint", lambda: lab.events("saved"))
    return job


def finish(lab, job):
    lab.control("throttle", "off")
    # A job whose node has failed passes through NODE_FAIL on its way back into the queue.
    lab.wait(f"job {job} to finish", lambda: lab.field(job, "State") == "COMPLETED")
    reported = [report["step"] for report in lab.lines("metrics.jsonl")]
    assert reported == sorted(set(reported))
    return lab.home / "ddpl-runs/train/model.safetensors"


@pytest.mark.parametrize(
    ("node", "options", "srun"),
    [
        ("gpu02", "", "srun -K"),
        ("gpu01", "", "srun"),
        ("gpu01", "--no-kill", "srun --no-kill env PET_NNODES=1:2"),
    ],
)
def test_a_lost_node_costs_a_requeue(lab, unbroken, node, options, srun):
    job = start_and_save(lab, f"{PAIR} {options}", f"{srun} {TRAIN}")
    assert lab.events("run_started")[0]["nodes"] == ["gpu01", "gpu02"]
    lab.control("kill-node", node)
    assert finish(lab, job).read_bytes() == unbroken
    assert node not in lab.events("run_started")[-1]["nodes"]
    assert not lab.processes("ddpl-trainer")


@pytest.mark.parametrize(
    ("tracker", "victim", "srun", "runs"),
    [
        ("linuxproc", "ddpl-trainer", "srun -K", 1),
        ("cgroup", "ddpl", "srun -K", 2),
        ("linuxproc", "ddpl", "srun", 2),
    ],
)
def test_a_killed_worker_costs_a_restart_and_a_killed_agent_a_requeue(lab, unbroken, victim, srun, runs):
    job = start_and_save(lab, PAIR, f"{srun} {TRAIN}")
    os.kill(max(lab.processes(victim))[1], signal.SIGKILL)
    assert finish(lab, job).read_bytes() == unbroken
    assert (len(lab.events("run_started")), len(lab.events("workers_started"))) == (runs, 2)


def test_a_job_shrinks_to_the_nodes_that_are_left(lab):
    train = f"{TRAIN} --set train.steps=50 --set train.log_every=1"
    lab.shell(f"{train} --nproc-per-node 6 --run-dir unbroken")
    lab.control("throttle", "2mbit")
    job = lab.submit(
        "-N3 --gres=gpu:2 --no-kill",
        f"srun --no-kill {train} --nnodes 2:3 --run-dir ddpl-runs/train; {CONCLUDE}",
    )
    lab.wait("half of the steps", lambda: len(lab.lines("metrics.jsonl")) >= 25)
    lab.control("kill-node", "gpu02")
    found, expected = load_file(finish(lab, job)), load_file(lab.home / "unbroken/model.safetensors")
    assert [start["world_size"] for start in lab.events("workers_started")] == [6, 4]
    assert len(lab.events("run_started")) == 1
    difference = max(abs(found[name] - expected[name]).max() for name in expected)
    print("largest difference in a weight:", difference)
    assert difference < 1e-6


def test_the_far_side_of_a_partition_stops_before_the_near_side_goes_on(lab):
    job = start_and_save(lab, f"{PAIR} --no-kill", f"srun --no-kill {TRAIN} --nnodes 1:2; {CONCLUDE}")
    old = set(lab.processes("ddpl-trainer"))
    lab.control("unplug-node", "gpu02")
    lab.wait("the job to go on", lambda: lab.events("restarting"))
    assert len(old) == 4
    assert not old & set(lab.processes("ddpl-trainer"))
    finish(lab, job)


def test_a_suspended_job_has_not_hung(lab, unbroken):
    job = start_and_save(lab, PAIR, f"srun {TRAIN} --hang-timeout 5s")
    lab.as_root(f"scontrol suspend {job}")
    # The length is what is tested: it must pass both the hang timeout and the node timeout.
    time.sleep(NODE_TIMEOUT_S + 2)
    lab.as_root(f"scontrol resume {job}")
    assert finish(lab, job).read_bytes() == unbroken
    assert len(lab.events("workers_started")) == 1


def test_a_disk_that_stalls_does_not_cost_the_requeue(disk, lab, unbroken):
    lab.shell(f"ln -s {disk} ddpl-runs")
    job = start_and_save(lab, f"{PAIR} --qos=short", f"srun {TRAIN}")
    subprocess.run(["fsfreeze", "--freeze", disk], check=True)
    try:
        lab.wait("a requeue", lambda: lab.field(job, "RestartCnt") == "1")
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", disk], check=True)
    assert finish(lab, job).read_bytes() == unbroken
