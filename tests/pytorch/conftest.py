"""Running the trainer on a config that is given as Python values."""

import json
import subprocess

import pytest
from safetensors.torch import load_file, save_file


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, default=str)


class Trainer:
    def __init__(self, ddpl, home):
        self.ddpl, self.home, self.runs = ddpl, home, 0

    def call(self, *words, code=0):
        done = subprocess.run(
            [self.ddpl, *map(str, words)],
            cwd=self.home,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert done.returncode == code, done.stderr
        return done.stdout if "--json" in words else done.stdout + done.stderr

    def configure(self, start=None, **tables):
        """`start` is a module whose weights to start from."""
        tables = {"optimizer": {"type": "sgd"}} | tables
        tables["train"] = {"steps": 1, "batch_size": 8, "log_every": 1, "device": "cpu"} | tables.get(
            "train", {}
        )
        if start:
            save_file(start.state_dict(), self.home / "start.safetensors")
            tables["model"] = tables["model"] | {"weights": "start.safetensors"}
        (self.home / "c.toml").write_text(
            "".join(f"{key} = {toml(value)}\n" for key, value in tables.items())
        )

    def train(self, workers=1):
        """The reports and the final weights of a new run."""
        self.runs += 1
        self.run_dir = self.home / f"run-{self.runs}"
        self.said = self.call("train", "c.toml", f"--nproc-per-node={workers}", f"--run-dir={self.run_dir}")
        reports = [json.loads(line) for line in (self.run_dir / "metrics.jsonl").read_text().splitlines()]
        return reports, load_file(self.run_dir / "model.safetensors")

    def evaluate(self, *options):
        """The scores, and the model's outputs."""
        scores = json.loads(self.call("eval", "c.toml", "--json", "--outputs=outputs.safetensors", *options))
        return scores, load_file(self.home / "outputs.safetensors")["outputs"]


@pytest.fixture
def trainer(ddpl, tmp_path):
    return Trainer(ddpl, tmp_path)
