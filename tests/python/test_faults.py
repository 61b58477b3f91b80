"""Hung Python ranks, and disks that take no checkpoint."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CONFIG = Path(__file__).parent.parent / "fixtures/format-1/c.toml"
DDP = """
    import time, ddpl, torch, torch.distributed as dist
    def load_batch():
        time.sleep(1000)
    dist.init_process_group("gloo")
    for step in range(1, 100):
        if (dist.get_rank(), step) == (1, 5):
            load_batch()
        dist.all_reduce(torch.ones(1))
        ddpl.checkpoint_due(step)
"""


def test_a_hang_report_blames_the_rank_that_is_waited_for(desk):
    desk.write(DDP)
    report = desk.run("--hang-timeout=2s main.py", workers=3, code=1).split("error: ")[-1]
    assert "after step 4: rank 1 on" in report.splitlines()[0]
    culprit, others = report.split("the stack of ")[1:]
    assert "load_batch" in culprit
    assert others.startswith("ranks 0, 2 on")
    assert "all_reduce" in others


def test_a_declared_phase_has_its_own_allowance(desk):
    desk.write("""
        import time, ddpl
        ddpl.checkpoint_due(1)
        with ddpl.phase("evaluation"):
            time.sleep(3)
        ddpl.checkpoint_due(2)
        with ddpl.phase("upload", seconds=1):
            time.sleep(1000)
    """)
    assert "in the phase `upload`" in desk.run("--hang-timeout=1s main.py", code=1)


LOCK = """
import fcntl
for file in [open("lock", "w") for _ in "ab"]: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""
IO_ERROR = "OSError: [Errno 5] Input/output error"
LOADER = """
import torch
class Data(list):
    def __getitem__(self, index):
        read()
next(iter(torch.utils.data.DataLoader(Data([1]), num_workers=1)))
"""


@pytest.mark.parametrize(
    ("ending", "is_nodes", "cause"),
    [
        ("sys.excepthook = lambda *_: print('own hook'); read()", True, IO_ERROR),
        ("try: read()\nexcept OSError as error: raise KeyError(7) from error", True, "KeyError: 7"),
        (LOADER, True, IO_ERROR),
        (f"print('{IO_ERROR}', file=sys.stderr); raise ValueError('a\\nb')", False, "ValueError: a"),
        ("import ssl; raise ssl.SSLError(5, 'closed')", False, "SSLError: closed"),
        ("subprocess.run([sys.executable, '-c', '1 / 0']); sys.exit('error: 3')", False, "error: 3"),
        (LOCK, False, "BlockingIOError: [Errno 11] Resource temporarily unavailable"),
    ],
    ids=["own hook", "cause", "loader", "only printed", "not an errno", "a child's", "a lock"],
)
def test_the_exception_that_ends_a_worker_tells_whether_its_node_is_at_fault(desk, ending, is_nodes, cause):
    # Exit status 2 means bad input, which is tried again only if the node is at fault.
    desk.write(f"{sys.executable} main.py || exit 2", "wrapper")
    desk.write(f"import subprocess, sys\ndef read(): open('/proc/self/mem').read()\n{ending}")
    output = desk.run("--max-restarts=1 sh wrapper", code=1 if is_nodes else 2)
    assert len(desk.events("restarting")) == is_nodes
    assert [event["cause"] for event in desk.events("failed")] == [cause]
    assert ("own hook" in output) == ("own hook" in ending)


def test_a_restart_leaves_no_step_twice_in_tensorboard(desk):
    desk.write("""
        import os, ddpl
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        ddpl.begin(3 * attempt, 8)
        for step in range(3 * attempt + 1, 9):
            ddpl.log(step, attempt=attempt)
            ddpl.checkpoint_due(step)
            assert (attempt, step) != (0, 6)
    """)
    desk.run("--max-restarts=1 main.py")
    expected = [(step, int(step > 3)) for step in range(1, 9)]
    assert [(line["step"], line["attempt"]) for line in desk.lines("metrics.jsonl")] == expected
    board = EventAccumulator(str(desk.home / "run/tensorboard")).Reload()
    assert [(point.step, point.value) for point in board.Scalars("attempt")] == expected


@pytest.mark.parametrize(("fault", "complaint"), [("full", "No space left"), ("read-only", "Read-only")])
def test_a_save_that_fails_harms_nothing_and_the_run_goes_on(disk, desk, fault, complaint):
    (desk.home / "run").mkdir()
    (desk.home / "run/checkpoints").symlink_to(disk)
    train = [desk.ddpl, "train", CONFIG, "--run-dir=run", "--checkpoint-every=200ms"]
    job = desk.spawn(*train, "--set=train.epochs=1000000")

    def wait_for(kind):
        before = len(desk.events(kind))
        desk.wait_until(kind, lambda: len(desk.events(kind)) > before)

    def remount(mode):
        return subprocess.run(["mount", "-o", f"remount,{mode}", disk], check=False).returncode == 0

    def contents():
        return {path: path.read_bytes() for path in disk.glob("step-*")}

    desk.wait_for("run/events.jsonl")
    wait_for("saved")
    if fault == "full":
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1k"], check=False)
    else:
        desk.wait_until("the remount", lambda: remount("ro"))
    wait_for("save_failed")
    earlier = contents()
    wait_for("save_failed")
    assert earlier
    assert contents() == earlier
    assert remount("rw")
    (disk / "filler").unlink(missing_ok=True)
    wait_for("saved")
    job.send_signal(signal.SIGUSR1)
    assert complaint in desk.finish(job, 75)
    assert len(desk.events("workers_started")) == 1
    assert not [*disk.glob(".*")]
