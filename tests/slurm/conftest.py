"""A real Slurm cluster for each test, used as an ordinary user."""

import contextlib
import fcntl
import gzip
import itertools
import json
import os
import shutil
import subprocess
import time
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
NAMES = (f"t{os.getpid()}_{index}" for index in itertools.count())
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}
# In seconds. Many clusters and other suites may share two slow cores.
TIMEOUT = 400
PREFIX = os.environ.get("SLURMLAB_PREFIX", "")


class Lab:
    def __init__(self, tracker, user, settings, nfs):
        name = next(NAMES)
        self.directory = Path(f"/tmp/slurm-{name}")
        self.home = self.directory / "home/alice"
        self.env = {
            "PATH": f"{self.home}/bin:{PREFIX}/commands:/usr/sbin:/usr/bin:/sbin:/bin",
            "SLURMLAB_PREFIX": PREFIX,
            "SLURMLAB_CONF": settings,
            "SLURMLAB_NAME": name,
            "SLURMLAB_USER": user,
            "SLURMLAB_CGROUP": str(int(tracker == "cgroup")),
            "SLURMLAB_NFS": nfs.partition(" ")[0],
            "SLURMLAB_NFS_QUIRK": nfs.partition(" ")[2],
        }

    def control(self, *words):
        # The home is not on this PATH, since it may be on NFS and be about to appear or to go.
        env = self.env | {"PATH": self.env["PATH"].partition(":")[2]}
        return subprocess.check_output([HERE / "lab", *words], env=env, text=True, timeout=300)

    @contextlib.contextmanager
    def stalled(self):
        """Meanwhile the NFS server answers no host. `home` still shows its disk."""
        self.control("stall")
        try:
            yield
        finally:
            self.control("unstall")

    def install(self, binary):
        (self.home / "bin").mkdir()
        (self.home / "bin").chmod(0o777)
        shutil.copy(binary, self.home / "bin/ddpl")
        for file in [
            HERE / "train.toml",
            HERE / "chain.py",
            HERE / "saver.py",
            *(HERE.parent.parent / "slurm").glob("*.sbatch"),
        ]:
            shutil.copy(file, self.home)

    def shell(self, line, check=True, node=None):
        """Runs a line on the login node, or on that one."""
        command = [HERE / "lab", *(["node", node] if node else ["exec"]), "bash", "-c", line]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT}
        done = subprocess.run(command, env=self.env, cwd=self.home, check=False, **options)
        assert not check or done.returncode == 0, done
        return done

    def as_root(self, line):
        env = self.env | {"SLURMLAB_USER": "root"}
        subprocess.run([HERE / "lab", "exec", *line.split()], env=env, check=True, timeout=TIMEOUT)

    def sbatch(self, arguments):
        return self.shell(f"sbatch --parsable {arguments}").stdout.strip()

    def ddpl_submit(self, options, run, arguments):
        """A job of `ddpl run`, whose run directory has that name."""
        line = f"ddpl submit -c1 {options} -- run --run-dir ddpl-runs/{run} {arguments}"
        return self.shell(line).stdout.strip()

    def status(self, run):
        return json.loads(self.shell(f"ddpl status --json ddpl-runs/{run}").stdout)

    def log(self, run):
        return "".join(path.read_text() for path in self.home.glob(f"ddpl-runs/{run}/logs/*.out"))

    def agent(self, run, rank):
        """The process id of the ddpl above a worker of chain.py, in the latest run."""
        path = self.home / f"ddpl-runs/{run}/agent-{rank}"
        return int(self.wait("a worker", lambda: path.exists() and path.read_text()))

    def version(self):
        return tuple(map(int, self.shell("sinfo --version").stdout.split()[-1].split(".")[:2]))

    def submit(self, options, script):
        path = self.home / f"{next(NAMES)}.sh"
        path.write_text(f"#!/bin/bash\n{script}\n")
        return self.sbatch(f"{options} {path}")

    def wait(self, what, condition, seconds=TIMEOUT):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
            time.sleep(0.5)
        return found

    def queue(self, options=""):
        """The words that squeue prints. Tests poll it, and joining the controller costs less than `shell`."""
        controller = (self.directory / "run/slurmctld.pid").read_text().strip()
        command = ["nsenter", f"--target={controller}", "--mount", "--net", "squeue", "-h", *options.split()]
        env = self.env | {"SLURM_CONF": self.directory / "etc/slurm.conf"}
        return subprocess.check_output(command, env=env, text=True, timeout=TIMEOUT).split()

    def field(self, job, name):
        return self.queue(f"-t all -j {job} -O {name}")[0]

    def wait_for_end(self, job):
        return self.wait(f"job {job} to end", lambda: {self.field(job, "State")} & ENDED).pop()

    def wait_until_gone(self, job):
        """Then nothing of it is left that could still ask for a requeue."""
        self.wait(
            f"job {job} to be gone", lambda: not self.processes("ddpl") and job not in self.queue("-O JobID")
        )

    def output(self, job):
        path = self.home / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def wait_for_output(self, job, text):
        self.wait(f"{text!r} from job {job}", lambda: text in self.output(job))

    def lines(self, name, run="train"):
        path = self.home / "ddpl-runs" / run / name
        text = path.read_text() if path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1] if line]

    def events(self, kind, run="train"):
        return [event for event in self.lines("events.jsonl", run) if event["event"] == kind]

    def wait_for_steps(self, run="train"):
        self.wait("the first steps", lambda: self.lines("metrics.jsonl", run))

    def wait_for_work(self, *runs):
        self.wait("work to begin", lambda: all(self.events("working", run) for run in runs))

    def finish_requeued(self, job, steps, run="train"):
        """Lets a job that has been requeued finish, and checks that it lost and repeated nothing."""
        self.wait("a requeue", lambda: self.events("run_ended", run))
        self.control("throttle", "off")
        assert self.wait_for_end(job) == "COMPLETED"
        *stopped, last = self.events("run_ended", run)
        assert stopped
        assert {(end["outcome"], end["exit_code"]) for end in stopped} == {("requeued", 75)}
        assert last["outcome"] == "finished"
        assert int(self.field(job, "RestartCnt")) == len(stopped)
        assert {start["world_size"] for start in self.events("workers_started", run)} == {4}

        # The agent counts the steps as they are reported; metrics.jsonl plays no part in this.
        counts = [end["steps"] for end in [*stopped, last] if end["steps"]]
        assert len(counts) > 1
        taken = [step for each in counts for step in range(each["first"], each["last"] + 1)]
        assert taken == [*range(1, steps + 1)]
        assert sum(each["count"] for each in counts) == steps
        reported = [report["step"] for report in self.lines("metrics.jsonl", run)]
        assert reported == sorted(set(reported))

    def processes(self, name):
        """The processes of that name on the lab's nodes, as (node, pid)."""
        named = subprocess.run(
            ["pgrep", "-x", name], capture_output=True, text=True, check=False
        ).stdout.split()
        found = []
        for node in ["gpu01", "gpu02", "gpu03"]:
            namespace = f"slurm-{self.env['SLURMLAB_NAME']}-{node}"
            pids = subprocess.check_output(["ip", "netns", "pids", namespace], env=self.env, text=True)
            found += [(node, int(pid)) for pid in pids.split() if pid in named]
        return found


@pytest.fixture
def tracker():
    """Slurm's process tracker. linuxproc signals a task's children too; cgroup does not."""
    return "linuxproc"


@pytest.fixture
def user():
    return "alice"


@pytest.fixture
def settings():
    """For slurm.conf."""
    return ""


@pytest.fixture
def nfs():
    """The version of NFS for the user's home, and after a space a quirk. Empty for the local disk."""
    return ""


@pytest.fixture
def lab(ddpl, unpacked_data, tracker, user, settings, nfs):
    lab = Lab(tracker, user, settings, nfs)
    try:
        lab.control("up")
        lab.install(ddpl)
        yield lab
        for path in sorted([*lab.home.rglob("*.out"), *lab.home.glob("ddpl-runs/*/events.jsonl")]):
            print(f"--- {path.relative_to(lab.home)}\n{path.read_text()}")
    finally:
        lab.control("down")


@contextlib.contextmanager
def locked(directory):
    """Keeps the suite's other processes waiting."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@pytest.fixture(scope="session")
def unpacked_data(fashion_mnist):
    """The data of train.toml. Otherwise each worker of each job would unpack it."""
    directory = Path(tomllib.loads((HERE / "train.toml").read_text())["data"]["path"])
    directory.mkdir(exist_ok=True)
    with locked(directory):
        directory.chmod(0o755)
        for packed in fashion_mnist.glob("*.gz"):
            if not (directory / packed.stem).exists():
                (partial := directory / "partial").write_bytes(gzip.decompress(packed.read_bytes()))
                partial.chmod(0o644)
                partial.rename(directory / packed.stem)


@pytest.fixture(scope="session")
def unbroken(ddpl, unpacked_data, tmp_path_factory, worker_id):
    """The final weights of train.toml on four workers, with no Slurm and no interruption."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    run_dir = shared / "unbroken-train"
    with locked(shared):
        if not (run_dir / "model.safetensors").exists():
            command = [ddpl, "train", HERE / "train.toml", "--nproc-per-node=4", f"--run-dir={run_dir}"]
            subprocess.run(command, check=True, timeout=TIMEOUT)
    return (run_dir / "model.safetensors").read_bytes()
