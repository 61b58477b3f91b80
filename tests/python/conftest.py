"""Users' Python programs under `ddpl run`, on this machine."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


class Desk:
    """A working directory, in which ddpl keeps its run in run/."""

    def __init__(self, ddpl, home):
        self.ddpl, self.home, self.processes = ddpl, home, []
        self.env = os.environ | {
            "PYTHON_EXEC": sys.executable,
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            # Beside other tests, more threads would only spin.
            "OMP_NUM_THREADS": "1",
        }

    def write(self, source, name="main.py"):
        (self.home / name).parent.mkdir(exist_ok=True)
        (self.home / name).write_text(textwrap.dedent(source))

    def spawn(self, *command, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.processes.append(
            subprocess.Popen(command, cwd=self.home, env=self.env | env, text=True, **pipes)
        )
        return self.processes[-1]

    def start(self, line="main.py", workers=1, **env):
        return self.spawn(
            self.ddpl, "run", "--run-dir=run", f"--nproc-per-node={workers}", *line.split(), **env
        )

    def finish(self, process, code=0):
        output = process.communicate(timeout=200)[0]
        assert process.returncode == code, output
        return output

    def run(self, line="main.py", code=0, **options):
        return self.finish(self.start(line, **options), code)

    def wait_for(self, *names):
        self.wait_until(names, lambda: all((self.home / name).exists() for name in names))

    def wait_until(self, what, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert self.processes[-1].poll() is None, self.processes[-1].stdout.read()
            assert time.monotonic() < deadline, f"waited 200 s for {what}"
            time.sleep(0.01)

    def signal_all(self, process, number):
        """As a cluster with proctrack/linuxproc does."""
        for pid in [*descendants(process.pid), process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def lines(self, name):
        return [json.loads(line) for line in (self.home / "run" / name).read_text().split("\n")[:-1]]

    def events(self, kind):
        return [event for event in self.lines("events.jsonl") if event["event"] == kind]


@pytest.fixture(scope="session")
def ddpl(ddpl, tmp_path_factory):
    """A copy, since building the wheel takes the original away for a moment."""
    return Path(shutil.copy(ddpl, tmp_path_factory.mktemp("bin")))


@pytest.fixture
def desk(ddpl, tmp_path):
    desk = Desk(ddpl, tmp_path)
    yield desk
    for process in desk.processes:
        process.kill()
        process.wait()


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a script as a new process would. It is stopped at the first chance from the step `stop` on."""
    import restarts

    return restarts.starter(tmp_path, monkeypatch)


@pytest.fixture
def same_with_stops(start):
    """Checks that a script gives the same result with those stops, and returns it."""
    from restarts import same

    def check(script, stops):
        unbroken = start(script, directory="unbroken")
        for stop in stops:
            assert start(script, stop) is None
        assert same(start(script), unbroken)
        return unbroken

    return check
