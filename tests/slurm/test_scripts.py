"""Users' own Python programs, with the real libraries, on two nodes of two workers each."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from ddpl import load_weights

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
TWO_BY_TWO = "-N2 -w gpu01,gpu02 --gres=gpu:2"
RUN = f"env PYTHON_EXEC={sys.executable} ddpl run"
EPOCHS, STEPS = 2, 128
# At most 2 steps a second, so that the examples outlast a time limit on any machine.
SLOW = "1500kbit"
BOTH = ["ddp", pytest.param("with_lightning", marks=pytest.mark.slow)]
# One at a time, since four ranks must get through their imports within a time limit.
IMPORTS_TORCH = pytest.mark.xdist_group("torch")
ALL_REDUCE = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print("rank", dist.get_rank(), "of", int(total))
    dist.destroy_process_group()
"""


@pytest.fixture
def user():
    """This Python may be where only root can read it."""
    return "root"


def train(example):
    return f"{EXAMPLES}/{example}.py --epochs {EPOCHS}"


def weights(run_dir, example):
    # Not at the top, since every process of the suite reads this file.
    import torch

    final = run_dir / "final.ckpt"
    found = load_weights(run_dir) if example == "ddp" else torch.load(final)["state_dict"]
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in found.items()}


@pytest.fixture(scope="module", params=BOTH)
def example(request, ddpl, tmp_path_factory):
    """Its name, and its weights on four workers with no Slurm and no interruption."""
    run_dir = tmp_path_factory.mktemp("unbroken")
    command = [ddpl, "run", "--nproc-per-node=4", f"--run-dir={run_dir}", *train(request.param).split()]
    env = os.environ | {"PYTHON_EXEC": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, env=env, check=True, timeout=300)
    return request.param, weights(run_dir, request.param)


def write(lab, source):
    (lab.home / "main.py").write_text(textwrap.dedent(source))


def ranks(output):
    return sorted(re.findall(r"^\[(\d)\] rank (\d) of (\d)$", output, re.MULTILINE))


EVERY_RANK = [(rank, rank, "4") for rank in "0123"]


@IMPORTS_TORCH
@pytest.mark.heavy
@pytest.mark.parametrize("qos", ["short", "low"], ids=["time limit", "preemption"])
def test_an_example_loses_no_step(lab, example, qos):
    name, unbroken = example
    lab.control("throttle", SLOW)
    line = f"OMP_NUM_THREADS=1 srun -K {RUN} --run-dir ddpl-runs/train {train(name)}"
    job = lab.submit(f"{TWO_BY_TWO} --qos={qos}", line)
    if qos == "low":
        lab.wait_for_steps()
        lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    lab.finish_requeued(job, STEPS)
    assert weights(lab.home / "ddpl-runs/train", name) == unbroken


@IMPORTS_TORCH
def test_a_killed_rank_ends_the_job_and_is_named(lab):
    lab.control("throttle", SLOW)
    job = lab.submit(TWO_BY_TWO, f"srun {RUN} --run-dir ddpl-runs/train {train('ddp')}")
    lab.wait_for_steps()
    name = Path(sys.executable).name
    victim = next(
        pid
        for node, pid in lab.processes(name)
        if b"\0RANK=3\0" in Path(f"/proc/{pid}/environ").read_bytes() and os.getpgid(pid) == pid
    )
    os.kill(victim, signal.SIGKILL)
    start = time.monotonic()
    while lab.processes(name) or lab.processes("ddpl"):
        assert time.monotonic() < start + 100, "waited 100 s for the job's processes to go"
        time.sleep(0.05)
    print(f"all processes were gone {time.monotonic() - start:.1f} s after the kill")
    assert lab.wait_for_end(job) == "FAILED"
    assert re.findall("^error: .*", lab.output(job), re.MULTILINE) == [
        "error: rank 3 on gpu02 was killed by SIGKILL"
    ]


def test_a_script_that_handles_only_the_notice_saves_in_a_preemption(lab):
    write(
        lab,
        """
        import os, pathlib, signal, sys, time
        mine = pathlib.Path("saved-" + os.environ["RANK"])
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(mine.touch()))
        print("up")
        time.sleep(0 if mine.exists() else 1000)
    """,
    )
    job = lab.submit(f"{TWO_BY_TWO} --qos=low", f"srun {RUN} main.py")
    lab.wait("every rank", lambda: lab.output(job).count("] up") == 4)
    lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    assert lab.wait_for_end(job) == "COMPLETED"
    assert len(list(lab.home.glob("saved-*"))) == 4


def test_a_script_without_a_handler_runs_on_until_it_must_be_requeued(lab):
    script = "sh -c 'test $SLURM_RESTART_COUNT || sleep 1000'"
    job = lab.submit("--qos=short", f"srun ddpl run --run-dir ddpl-runs/train --requeue always {script}")
    assert lab.wait_for_end(job) == "COMPLETED"
    assert [end["outcome"] for end in lab.events("run_ended")] == ["requeued", "finished"]
    assert "time is almost up" in (lab.home / "ddpl-runs/train/logs/run-1/ddpl.log").read_text()


@pytest.mark.slow
def test_a_save_that_takes_minutes_is_not_cut_off(lab):
    script = (
        "trap 'sleep 125; touch saved; exit' USR1; test -e saved && exit; echo up; while :; do sleep 1; done"
    )
    job = lab.submit("", f'srun ddpl run sh -c "{script}"')
    lab.wait_for_output(job, "up")
    lab.shell(f"kill -USR1 {lab.processes('ddpl')[0][1]}")
    assert lab.wait_for_end(job) == "COMPLETED"
    assert (lab.field(job, "RestartCnt"), (lab.home / "saved").exists()) == ("1", True)


@IMPORTS_TORCH
def test_two_jobs_with_the_same_torchrun_line_stay_apart(lab):
    write(lab, ALL_REDUCE + "    import os, time\n    while not os.path.exists('go'): time.sleep(0.1)")
    flags = "--nnodes 2 --nproc_per_node 1 --rdzv_id 1 --rdzv_backend c10d --rdzv_endpoint gpu01:29500"
    kept, cancelled = (lab.submit("-N2 -w gpu01,gpu02", f"srun {RUN} {flags} main.py") for _ in range(2))
    lab.wait("both jobs", lambda: all(len(ranks(lab.output(job))) == 2 for job in [kept, cancelled]))
    lab.shell(f"scancel {cancelled}")
    assert lab.wait_for_end(cancelled) == "CANCELLED"
    (lab.home / "go").touch()
    assert lab.wait_for_end(kept) == "COMPLETED"


@IMPORTS_TORCH
@pytest.mark.parametrize("network", ["10.77.0.1", "fd77::1"], ids=["IPv4", "IPv6"])
def test_workers_meet_although_each_name_is_loopback_at_home(lab, network):
    """Each node also has an interface that leads nowhere."""
    for node in "12":
        setup = f"""
            ip address add fd77::1{node}/64 dev eth0 nodad
            ip link add aaa0 type veth peer name aaa1
            ip address add 192.0.2.{node}/24 dev aaa0
            ip link set aaa0 up
        """
        lab.control("node", f"gpu0{node}", "sh", "-ec", setup)
        hosts = [f"{'127.0.1.1' if other == node else network + other} gpu0{other}\n" for other in "12"]
        (lab.home / f"hosts-gpu0{node}").write_text("".join(["10.77.0.10 login\n", *hosts]))
    write(lab, "    import os; print(os.environ['MASTER_ADDR'])" + ALL_REDUCE)
    wrapper = """unshare --mount sh -ec 'mount --bind hosts-$SLURMD_NODENAME /etc/hosts; exec "$@"' sh"""
    output = lab.shell(f"srun {TWO_BY_TWO} {wrapper} {RUN} main.py").stdout
    assert ranks(output) == EVERY_RANK
    assert f"[3] {network}1\n" in output


BELIEVERS = {
    "jax": """
        import jax
        from jax.experimental.multihost_utils import process_allgather
        jax.distributed.initialize()
        assert process_allgather(jax.process_index()).tolist() == [0, 1, 2, 3]
        print("rank", jax.process_index(), "of", jax.process_count())
    """,
    "tensorflow": """
        import tensorflow as tf
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(gpus_per_node=2)
        workers = resolver.cluster_spec().job_tasks("worker")
        assert workers == ["gpu01:8888", "gpu01:8889", "gpu02:8888", "gpu02:8889"]
        print("rank", resolver.get_task_info()[1], "of", len(workers))
    """,
    "idr_torch": """
    import idr_torch, os
    assert (idr_torch.local_rank, idr_torch.local_size) == (int(os.environ["RANK"]) % 2, 2)
    assert (idr_torch.rank, idr_torch.size) == (int(os.environ["RANK"]), 4)
    """
    + ALL_REDUCE,
}


@IMPORTS_TORCH
@pytest.mark.slow
@pytest.mark.parametrize("library", BELIEVERS)
def test_a_library_that_believes_slurm_gets_the_workers_rank(lab, library):
    write(lab, BELIEVERS[library])
    for tasks in ["", "--ntasks-per-node=2 --distribution=cyclic"]:
        assert ranks(lab.shell(f"srun {TWO_BY_TWO} {tasks} {RUN} main.py").stdout) == EVERY_RANK


JOBQUEUE = """
import os, ddpl.dask
from dask_jobqueue import SLURMCluster
from distributed import Client

def job():
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
    dist.destroy_process_group()
    return os.environ["SLURMD_NODENAME"], total.item()

if __name__ == "__main__":
    options = {"job_extra_directives": ["--gres=gpu:2"], "job_directives_skip": ["--mem"]}
    options |= {"interface": "eth0"}
    with SLURMCluster(n_workers=2, cores=1, memory="2GB", **options) as cluster, Client(cluster) as client:
        client.wait_for_workers(2)
        print("results", sorted(ddpl.dask.run(client, job)))
"""


@IMPORTS_TORCH
def test_a_dask_cluster_made_of_slurm_jobs_runs_one_job(lab):
    (lab.home / "main.py").write_text(JOBQUEUE)
    done = lab.shell(f"PYTHONPATH={ROOT}/python {sys.executable} main.py")
    assert f"results {[('gpu01', 10)] * 2 + [('gpu02', 10)] * 2}" in done.stdout
