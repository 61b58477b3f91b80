"""Kubeflow's environments and plain machines, on hosts that share a network and nothing else."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
TRAIN = ["train", "c.toml", "--set=train.device=cpu", "--run-dir=run"]
GPUS = ["0", "0,1", "0"]
ALL_REDUCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
print("sum", total.item(), "at", os.environ["MASTER_ADDR"], flush=True)
dist.barrier()
os._exit(0)
"""


class Pods:
    """Each has its own network, name, directory and process ids. ddpl is its process 1."""

    def __init__(self, ddpl, home):
        self.ddpl, self.home, self.processes, self.spaces = ddpl, home, [], []
        (home / "nsswitch.conf").write_text("hosts: files\n")
        (home / "hosts").write_text("127.0.0.1 localhost\n")

    def wire(self):
        def ip(space, line):
            subprocess.run(["ip", "-n", space, *line.split()], check=True)

        for name in ["switch", *range(len(GPUS))]:
            subprocess.run(["ip", "netns", "add", space := f"pods{os.getpid()}-{name}"], check=True)
            self.spaces.append(space)
        ip(self.spaces[0], "link add hub up type bridge")
        for pod, space in enumerate(self.spaces[1:]):
            ip(self.spaces[0], f"link add pod{pod} up master hub type veth peer name eth0 netns {space}")
            for line in [f"address add 10.78.0.{pod + 1}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                ip(space, line)
            (self.home / f"pod{pod}").mkdir()
            shutil.copy(ROOT / "tests/fixtures/format-1/c.toml", self.home / f"pod{pod}")
            (self.home / f"pod{pod}/main.py").write_text(ALL_REDUCE)

    def start(self, pod, words, env):
        if pod == 0:
            with (self.home / "hosts").open("a") as hosts:
                hosts.write("10.78.0.1 job-master-0\n")
        mounts = "".join(f"mount --bind ../{name} /etc/{name}; " for name in ["hosts", "nsswitch.conf"])
        name = f"job-worker-{pod - 1}" if pod else "job-master-0"
        box = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
        script = ["sh", "-ec", f'{mounts} hostname {name}; exec "$@"', "sh", self.ddpl, *words]
        with (self.home / f"pod{pod}/output").open("w") as output:
            process = subprocess.Popen(
                ["ip", "netns", "exec", self.spaces[1 + pod], *box, *script],
                cwd=self.home / f"pod{pod}",
                env={"PATH": os.environ["PATH"], "CUDA_VISIBLE_DEVICES": GPUS[pod], "DDPL_TOKEN": "secret"}
                | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.processes.append(process)
        return process

    def start_all(self, words, environment):
        """The master comes last, and only then does its name resolve."""
        workers = [self.start(pod, words, environment(pod)) for pod in [1, 2]]
        self.wait_for(
            lambda: all("waiting for the leader on job-master-0" in self.output(pod) for pod in [1, 2])
        )
        time.sleep(0.3)
        return [self.start(0, words, environment(0)), *workers]

    def output(self, pod):
        return (self.home / f"pod{pod}/output").read_text()

    def wait_for(self, condition):
        deadline = time.monotonic() + 100
        while not condition():
            assert time.monotonic() < deadline, [path.read_text() for path in self.home.glob("pod*/output")]
            time.sleep(0.02)

    def finish(self, processes, code=0):
        assert [process.wait(200) for process in processes] == [code] * len(processes), self.output(0)


@pytest.fixture
def pods(ddpl, tmp_path):
    pods = Pods(ddpl, tmp_path)
    try:
        pods.wire()
        yield pods
    finally:
        for process in pods.processes:
            process.kill()
            process.wait()
        for space in pods.spaces:
            subprocess.run(["ip", "netns", "delete", space], check=True)


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def operator_1_6(pod):
    master = "job-master-0" if pod else "localhost"
    return {"MASTER_ADDR": master, "MASTER_PORT": "23456", "RANK": str(pod), "WORLD_SIZE": "3"}


def trainer_2(pod):
    values = {"NNODES": 3, "NODE_RANK": pod, "NPROC_PER_NODE": "auto", "MASTER_ADDR": "job-master-0"}
    return {f"PET_{name}": str(value) for name, value in (values | {"MASTER_PORT": 23456}).items()}


def operator_1_9(pod):
    return operator_1_6(pod) | {"WORLD_SIZE": "12"} | trainer_2(pod)


@pytest.mark.parametrize("environment", [operator_1_6, operator_1_9, trainer_2])
def test_a_term_ends_in_a_checkpoint_and_the_next_pods_resume(pods, environment):
    started = pods.start_all([*TRAIN, "--set=train.epochs=100000"], environment)
    pods.wait_for(lambda: "epoch 1/" in pods.output(0))
    os.kill(children(started[2].pid)[0], signal.SIGTERM)
    pods.finish(started, 143)
    assert "starting 4 worker(s) on 3 node(s)" in pods.output(0)

    [checkpoint] = (pods.home / "pod0/run/checkpoints").iterdir()
    step = int(checkpoint.stem.removeprefix("step-"))
    longer = [*TRAIN, f"--set=train.steps={step + 9}"]
    pods.finish(pods.start_all(longer, environment))
    assert f"resuming after step {step}" in pods.output(0)
    alone = [pods.ddpl, *longer, "--nproc-per-node=4"]
    subprocess.run(alone, cwd=pods.home / "pod1", check=True, capture_output=True, timeout=100)
    weights = [(pods.home / f"pod{pod}/run/model.safetensors").read_bytes() for pod in [0, 1]]
    assert weights[0] == weights[1]


def test_pytorch_reaches_a_master_that_calls_itself_localhost(pods):
    pods.finish(pods.start_all(["run", "main.py"], operator_1_6))
    assert "[2] sum 10 at 10.78.0.1" in pods.output(1)


def test_pods_with_neither_a_token_nor_a_shared_directory_stop(pods):
    words = ["run", "--join-timeout=5s", "main.py"]
    started = pods.start_all(words, lambda pod: operator_1_6(pod) | {"DDPL_TOKEN": ""})
    assert [process.wait(200) for process in started] == [1, 2, 2]
    assert all("the same secret in DDPL_TOKEN" in pods.output(pod) for pod in range(3))
    assert "sum" not in pods.output(0)


def test_process_1_reaps_orphans(pods):
    container = pods.start(0, ["run", "sh", "-c", "echo up; sleep 100"], {})
    pods.wait_for(lambda: "up" in pods.output(0))
    [init] = children(container.pid)
    subprocess.run(["nsenter", f"--target={init}", "--pid", "sh", "-c", "sleep 0.5 &"], check=True)
    assert len(children(init)) == 2
    pods.wait_for(lambda: len(children(init)) == 1)


def test_by_hand_each_node_may_have_its_own_count_and_the_missing_are_listed(pods):
    def start(pod, *more):
        flags = ["--nnodes=3", f"--node-rank={pod}", "--master-addr=10.78.0.1", f"--nproc-per-node={pod + 1}"]
        return pods.start(pod, [*TRAIN, *flags, *more], {})

    pods.finish([start(pod, "--join-timeout=2s") for pod in [0, 2]], 1)
    assert "error: waited 2.0s for the tasks on node 1 to join" in pods.output(0)
    pods.finish([start(1, "--join-timeout=1s")], 1)
    assert "error: waited 1.0s for the leader on 10.78.0.1" in pods.output(1)
    pods.finish([start(pod) for pod in [2, 0, 1]])
    events = map(json.loads, (pods.home / "pod0/run/events.jsonl").read_text().splitlines())
    assert [event["world_size"] for event in events if "world_size" in event] == [6]


def test_the_manifests_command_runs_in_its_pods(pods):
    specs = yaml.safe_load((ROOT / "kubeflow/pytorchjob.yaml").read_text())["spec"]["pytorchReplicaSpecs"]
    assert {spec["restartPolicy"] for spec in specs.values()} == {"OnFailure"}
    [container] = specs["Worker"]["template"]["spec"]["containers"]
    words = [word.removeprefix("/") for word in container["command"][1:]]
    for pod in range(3):
        (pods.home / f"pod{pod}/train.py").write_text("print('trained')")
    secrets = {"DDPL_TOKEN": ""} | {variable["name"]: "secret" for variable in container["env"]}
    pods.finish(pods.start_all(words, lambda pod: operator_1_9(pod) | secrets))
    assert "[3] trained" in pods.output(2)
    assert "DDPL_TOKEN" not in pods.output(0)
