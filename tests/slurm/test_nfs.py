"""The user's home is on real NFS, with a client for each host. The binary is there too."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import HERE

SLOW = pytest.mark.slow


@pytest.fixture
def nfs():
    return "3"


class Job:
    """Of saver.py."""

    def __init__(self, lab, name, sbatch="", options="", arguments="", ranks=1, is_bare=False):
        """A bare one has only srun in its script: no --kill-on-bad-exit, and no `ddpl conclude`."""
        self.lab, self.name, self.ranks = lab, name, ranks
        self.notes = lab.directory / f"notes-{name}"
        self.notes.mkdir()
        self.notes.chmod(0o777)
        sbatch, command = f"-N{ranks} {sbatch}", f"{options} saver.py {self.notes} {arguments}"
        if is_bare:
            self.id = lab.submit(sbatch, f"srun ddpl run --run-dir ddpl-runs/{name} {command}")
        else:
            self.id = lab.ddpl_submit(sbatch, name, command)

    def starts(self, rank=0):
        """Each with its step and its process."""
        path = self.notes / f"starts-{rank}"
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(map(int, line.split())) for line in lines]

    def wait_for_start(self, count=1):
        ranks = range(self.ranks)
        self.lab.wait(f"start {count}", lambda: all(len(self.starts(rank)) >= count for rank in ranks))
        return [self.starts(rank)[count - 1][0] for rank in ranks]

    def wait_for_save(self):
        return self.lab.wait("a save", lambda: self.lab.events("saved", self.name))[-1]["step"]

    def kill_worker(self, rank):
        os.kill(self.starts(rank)[-1][1], signal.SIGKILL)

    def agent(self, rank):
        return parent_of(parent_of(self.starts(rank)[-1][1]))

    def end(self):
        (self.notes / "end").touch()

    def requeues(self):
        return int(self.lab.field(self.id, "RestartCnt"))

    def finish(self):
        self.end()
        self.lab.wait(
            "its end", lambda: self.lab.field(self.id, "State") in ["COMPLETED", "FAILED", "TIMEOUT"]
        )
        return self.lab.field(self.id, "State"), self.lab.status(self.name)["state"]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[1])


# The home is first on the PATH. An environment in it would be first for libraries too.
ENVIRONMENT = "--setup 'export LD_LIBRARY_PATH=$HOME/lib TMPDIR=$HOME'"


@pytest.mark.heavy
@pytest.mark.parametrize("settings", ["UnkillableStepTimeout=600"])
def test_a_stall_holds_up_no_requeue_and_no_ping(lab):
    limited = f"--qos=short {ENVIRONMENT}"
    restarts = "--max-restarts 1 --node-timeout 15s --checkpoint-every 2s"
    jobs = plain, restarted, searching, orphaned = [
        Job(lab, "plain", limited, ranks=2),
        Job(lab, "restarted", limited, restarts, ranks=2),
        Job(lab, "searching", limited, f"{restarts} --on-resume '--resume {{checkpoint}}'", ranks=2),
        Job(lab, "orphaned", "", "--node-timeout 15s", ranks=2, is_bare=True),
    ]
    for job in jobs:
        job.wait_for_start()
    saved = [job.wait_for_save() for job in [restarted, searching]]
    with lab.stalled():
        restarted.kill_worker(1)
        searching.kill_worker(1)
        os.kill(orphaned.agent(0), signal.SIGKILL)
        lab.wait("the requeues", lambda: all(job.requeues() == 1 for job in jobs), 90)
    assert min(restarted.wait_for_start(2)) >= saved[0]
    assert min(searching.wait_for_start(2)) >= saved[1]
    plain.wait_for_start(2)
    orphaned.wait_for_start(2)
    for job in jobs:
        job.end()
    for job in jobs:
        assert job.finish() == ("COMPLETED", "finished")
    output = "".join(lab.log(job.name) for job in [plain, restarted, searching])
    assert "Slurm does not answer" not in output
    assert "no word from" not in output


def test_a_stall_is_blamed_on_the_disk(lab):
    """In a job that outlives it. What a requeued one had to say may never reach its log."""
    job = Job(lab, "plain", "", ranks=2)
    job.wait_for_start()
    with lab.stalled():
        time.sleep(20)
    job.end()
    assert job.finish() == ("COMPLETED", "finished")
    assert "the run directory's disk has not answered" in lab.log("plain")


@pytest.mark.parametrize(
    "nfs", ["3", pytest.param("4", marks=SLOW), pytest.param("3 stale-names", marks=SLOW)]
)
def test_all_ranks_resume_from_the_same_checkpoint(lab):
    """Every node has looked for the directory before there was one."""
    options = "--max-restarts 1 --checkpoint-every 3s"
    jobs = [
        Job(lab, "file", "", options, ranks=2),
        Job(lab, "elsewhere", "", options, "--directory out/of/the/way", ranks=2),
        Job(lab, "shards", "", options, "--shards", ranks=3),
    ]
    saved = []
    for job in jobs:
        saved.append(job.wait_for_save())
        job.kill_worker(0)
    for job, step in zip(jobs, saved, strict=True):
        [start] = set(job.wait_for_start(2))
        assert start >= step
        job.end()
    for job in jobs:
        assert job.finish() == ("COMPLETED", "finished")
        assert not lab.events("save_failed", job.name)


@SLOW
@pytest.mark.parametrize("settings", ["UnkillableStepTimeout=600"])
def test_jobs_that_end_in_a_stall_are_recorded_when_it_is_over(lab):
    jobs = finished, failed, chained = [
        Job(lab, "finished"),
        Job(lab, "failed", arguments="--exit 1"),
        Job(lab, "chained", "--chain 2"),
    ]
    for job in jobs:
        job.wait_for_start()
    with lab.stalled():
        for job in jobs:
            job.end()
        lab.wait("the workers' ends", lambda: all((job.notes / "ended-0").exists() for job in jobs))
        # Longer than any other wait at the end of a run.
        time.sleep(45)
    assert finished.finish() == chained.finish() == ("COMPLETED", "finished")
    assert (failed.finish(), failed.requeues()) == (("FAILED", "failed"), 0)
    for job in jobs:
        [end] = lab.events("run_ended", job.name)
        assert lab.lines("metrics.jsonl", job.name)[-1]["step"] == end["steps"]["last"] + 1
        assert len(job.starts()) == 1


@SLOW
@pytest.mark.parametrize("settings", ["UnkillableStepTimeout=600"])
def test_work_that_finished_in_a_stall_past_the_time_limit_does_not_run_again(lab):
    job = Job(lab, "r", "--chain 2 --qos=short --comment='my own'")
    job.wait_for_start()
    first = lab.wait("its record", lambda: lab.events("working", "r") and lab.events("run_started", "r"))[0][
        "job"
    ]
    # The leader reads the chain's jobs once a second.
    time.sleep(3)
    with lab.stalled():
        job.end()
        lab.wait("the time limit", lambda: lab.field(first, "State") != "RUNNING")
        # Past KillWait.
        time.sleep(15)
    assert job.finish() == ("COMPLETED", "finished")
    assert len(job.starts()) == 1
    assert lab.queue(f"-t all -j {job.id} -o %k") == ["my", "own", "ddpl:finished"]


def pad_events(lab, run):
    """To the end of a block, so that the next line needs room."""
    with (lab.home / f"ddpl-runs/{run}/events.jsonl").open("ab") as events:
        events.write(b"\n" * (-events.tell() % 4096))


@SLOW
@pytest.mark.parametrize("nfs", ["3", "4"])
def test_a_full_disk_is_waited_for_and_costs_no_ending(lab):
    output = lab.directory / "notes-stopped/out"
    stopped = Job(lab, "stopped", f"-o {output}", "--checkpoint-every 2s", ranks=2)
    finished, failed = Job(lab, "finished"), Job(lab, "failed", arguments="--exit 1")
    for job in [finished, failed]:
        lab.wait_for_work(job.name)
        pad_events(lab, job.name)
    saved = stopped.wait_for_save()
    lab.control("fill")
    os.kill(stopped.agent(0), signal.SIGUSR1)
    failed.end()
    assert finished.finish() == ("COMPLETED", "finished")
    assert (failed.finish(), failed.requeues()) == (("FAILED", "failed"), 0)
    assert not lab.events("run_ended", "failed")
    lab.wait("the wait for room", lambda: "waiting up to 4m" in output.read_text())
    assert "there is no room for" in output.read_text()
    lab.control("unfill")
    assert min(stopped.wait_for_start(2)) >= saved
    assert (stopped.finish(), stopped.requeues()) == (("COMPLETED", "finished"), 1)
    assert "DDPL_TOKEN" not in output.read_text()
    assert "has finished" in lab.shell("ddpl resume finished").stderr
    assert [end["outcome"] for end in lab.events("run_ended", "finished")] == ["finished"]


def replace_binary(lab):
    """As `cargo install` does."""
    lab.shell("cp bin/ddpl bin/new && mv bin/new bin/ddpl")


@SLOW
def test_a_running_job_does_not_need_its_binary(lab):
    job = Job(lab, "r", options="--max-restarts 1", ranks=2)
    job.wait_for_start()
    replace_binary(lab)
    job.kill_worker(1)
    job.wait_for_start(2)
    assert len(lab.processes("ddpl")) == 2
    os.kill(job.agent(1), signal.SIGUSR1)
    assert job.wait_for_start(3) == [job.wait_for_save()] * 2
    lab.shell("mv bin/ddpl bin/gone && cp bin/gone bin/kept && rm bin/gone")
    job.end()
    assert lab.wait_for_end(job.id) == "COMPLETED"


KEEPS_ITS_TENSORS = """
import os, sys, time, ddpl, torch
model = torch.nn.Linear(100, 100)
model.load_state_dict = lambda state: torch.nn.Module.load_state_dict(model, state, assign=True)
run = ddpl.resume(model=model)
assert "step-" not in open("/proc/self/maps").read()
# The script's own business, which keeps NFS from removing that checkpoint.
held = [open(path) for path in ddpl.run_dir().glob("checkpoints/step-*/manifest.json")]
for step in run.steps(int(os.environ["STEPS"])):
    assert "step-" not in open("/proc/self/maps").read()
    time.sleep(0.3)
"""


@SLOW
@pytest.mark.parametrize("user", ["root"])
@pytest.mark.parametrize("saves", ["--direct-saves", ""])
def test_a_checkpoint_that_is_in_use_fails_no_save(lab, saves):
    (lab.home / "main.py").write_text(KEEPS_ITS_TENSORS)
    for steps in [2, 20]:
        run = f"ddpl run --run-dir ddpl-runs/r {saves} --checkpoint-every 200ms main.py"
        lab.shell(f"STEPS={steps} PYTHON_EXEC={sys.executable} srun {run}")
    assert not lab.events("save_failed", "r")
    assert len([*lab.home.glob("ddpl-runs/r/checkpoints/step-*")]) == 3
    assert (lab.home / "ddpl-runs/r/checkpoints/step-20").exists()


@SLOW
def test_a_job_that_has_lost_its_claim_publishes_and_prunes_nothing(lab):
    """The node remembers that the next claim was not there."""
    script = (
        "import ddpl, os, pathlib, time\n"
        "for step in [1, 2]:\n"
        "    with ddpl.Checkpoints(keep=1).write(step) as path:\n"
        "        path.write_text('x')\n"
        "        while step == 2 and not os.path.exists(os.environ['GATE']): time.sleep(0.01)\n"
    )
    (lab.home / "main.py").write_text(script)
    gate = lab.directory / "gate"
    job = lab.submit("", f"GATE={gate} srun ddpl run --run-dir ddpl-runs/r main.py")
    lab.wait("a checkpoint", (lab.home / "ddpl-runs/r/checkpoints/step-1.pt").exists)
    (lab.home / "ddpl-runs/r/claims/2").write_text("{}")
    gate.touch()
    assert lab.wait_for_end(job) == "FAILED"
    assert "another job has taken over" in lab.output(job)
    assert [path.name for path in lab.home.glob("ddpl-runs/r/checkpoints/step-*")] == ["step-1.pt"]


@SLOW
@pytest.mark.parametrize("nfs", ["3 no-links"])
def test_jobs_and_sweeps_need_no_links_and_a_freeze_is_refused(lab):
    assert lab.shell("ln saver.py a || ln -s saver.py b", check=False).returncode
    job = Job(lab, "r", options="--checkpoint-every 1s", arguments="--shards", ranks=2)
    job.wait_for_save()
    assert job.finish() == ("COMPLETED", "finished")

    def states():
        return {lab.status(f"s/x-{x}")["state"] for x in "ab"}

    lab.shell("ddpl submit --name s --sweep x=a,b -- run sh -c 'ls . | grep -x {x}'")
    lab.wait("the points to fail", lambda: not lab.queue() and states() == {"failed"})
    lab.shell("touch a b; ddpl resume s")
    lab.wait("the points to finish", lambda: states() == {"finished"})

    refusal = lab.shell("echo >data.bin; ddpl submit --name f --freeze --hold -- run saver.py", check=False)
    assert "--freeze needs symbolic links" in refusal.stderr
    assert (refusal.returncode, lab.queue("-n f")) == (2, [])


@SLOW
def test_cgroups_version_2_give_the_limit_and_the_oom_kills(lab):
    """The NFS server's kernel has them, whatever this machine's has."""
    limit = 200 << 20
    worker = "sleep 4; tail /dev/zero"
    line = (
        "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir -p job/task;"
        f" echo +memory >job/cgroup.subtree_control; echo {limit} >job/memory.max;"
        f" echo $$ >job/task/cgroup.procs; cd /export; bin/ddpl run --run-dir r sh -c {shlex.quote(worker)}"
    )
    assert "the kernel's OOM killer ended it" in lab.control("guest", line)
    memory = json.loads((lab.home / "r/logs/performance.json").read_text())["machine"]["memory"]
    assert 0 < memory["used"] <= memory["limit"] == limit


@SLOW
@pytest.mark.parametrize("settings", ["UnkillableStepTimeout=600"])
def test_the_main_job_outlives_a_stall_at_its_time_limit_and_an_upgrade(lab, ddpl, fashion_mnist, tmp_path):
    shutil.copytree(fashion_mnist, lab.home / "data")
    config = HERE.parent.parent / "configs/fashion-mnist.toml"
    shutil.copy(config, lab.home / "train.toml")
    settings = ["--set=train.epochs=2", "--set=train.device=cpu"]
    unbroken = [ddpl, "train", config, *settings, "--nproc-per-node=4", f"--run-dir={tmp_path}"]
    subprocess.run(unbroken, check=True, timeout=600)

    # The network sets the pace, so that the job outlasts its limit on any machine.
    lab.control("throttle", "80mbit")
    train = f"ddpl train train.toml {' '.join(settings)} --set=data.path=data --run-dir ddpl-runs/train"
    job = lab.submit("-N2 --gres=gpu:2 --qos=short --requeue", f"srun {train} --checkpoint-every 5s")
    lab.wait("a checkpoint", lambda: lab.events("saved"))
    replace_binary(lab)
    with lab.stalled():
        lab.wait("a requeue", lambda: lab.field(job, "RestartCnt") == "1", 90)
        time.sleep(20)
    lab.wait("the next run", lambda: len(lab.events("working")) > 1)
    replace_binary(lab)
    lab.wait(
        "a stop that saves", lambda: lab.events("run_ended")[-1:] and lab.events("run_ended")[-1]["run"] > 1
    )
    lab.control("throttle", "off")
    lab.wait("the end", lambda: lab.field(job, "State") == "COMPLETED", 900)
    assert {start["world_size"] for start in lab.events("workers_started")} == {4}
    ours, theirs = (path / "model.safetensors" for path in [lab.home / "ddpl-runs/train", tmp_path])
    assert ours.read_bytes() == theirs.read_bytes()
    print([(event["run"], event["step"]) for event in lab.events("working")], lab.lines("metrics.jsonl")[-1])
