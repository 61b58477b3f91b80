"""The release binary on stand-ins for NVIDIA's libraries."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


class Machine:
    """A directory to work in, with train.toml, and as many GPUs as a command asks for."""

    def __init__(self, ddpl, standins, home):
        self.ddpl, self.home, self.processes = ddpl, home, []
        self.env = {"PATH": "/usr/bin:/bin", "LD_LIBRARY_PATH": standins, "NCCL_SOCKET_IFNAME": "lo"}
        shutil.copy(HERE / "train.toml", home)

    def start(self, line, gpus=1, **env):
        """Lower-case keywords set the stand-ins' variables."""
        env = {name if name.isupper() else f"STANDIN_{name.upper()}": value for name, value in env.items()}
        env = self.env | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))} | env
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        env = {name: str(value) for name, value in env.items()}
        process = subprocess.Popen([self.ddpl, *line.split()], cwd=self.home, env=env, text=True, **pipes)
        self.processes.append(process)
        return process

    def finish(self, process, code=0):
        output = process.communicate(timeout=200)[0]
        assert process.returncode == code, output
        return output

    def run(self, line, code=0, **options):
        return self.finish(self.start(line, **options), code)

    def start_training(self, run, keys="", **options):
        settings = "".join(f" --set {key if '.' in key else 'train.' + key}" for key in keys.split())
        return self.start(f"train train.toml --max-restarts 0 --run-dir {run}{settings}", **options)

    def train(self, run, keys="", code=0, **options):
        """`keys` are those of [train], unless they have a dot."""
        return self.finish(self.start_training(run, keys, **options), code)

    def reports(self, run):
        path = self.home / run / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_for_steps(self, run, reports=1):
        deadline = time.monotonic() + 100
        while len(self.reports(run)) < reports:
            assert time.monotonic() < deadline, "waited 100 s for the first steps"
            time.sleep(0.01)

    def weights(self, run):
        return (self.home / run / "model.safetensors").read_bytes()


@pytest.fixture
def machine(ddpl, standins, tmp_path):
    machine = Machine(ddpl, standins, tmp_path)
    yield machine
    for process in machine.processes:
        process.kill()
        process.wait()
