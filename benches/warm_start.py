"""Times a compiled model's first step on a node with an empty disk, with and without the run's caches."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from harness import DDPL, HERE, Row, build, print_ratios


def seconds_to_first_step(model: str, losses: set[str], run_dir: Path | None) -> float:
    """Each start has a new disk at a new path, and without `run_dir` a new run directory."""
    with tempfile.TemporaryDirectory() as disk:
        options = [f"--run-dir={run_dir or Path(disk, 'run')}", "--nproc-per-node=1"]
        env = os.environ | {"TMPDIR": disk, "PYTHON_EXEC": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
        command = [str(DDPL), "run", *options, str(HERE / "torch_compiled.py"), model]
        start = time.perf_counter()
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            losses.add(next(line for line in process.stdout if "loss" in line))
            took = time.perf_counter() - start
            process.terminate()
    return took


def main() -> None:
    build()
    for model in ["transformer", "perceptron"]:
        with tempfile.TemporaryDirectory(dir=".") as directory:
            run_dir, losses = Path(directory, "run"), set[str]()
            warm, cold = (partial(seconds_to_first_step, model, losses, it) for it in [run_dir, None])
            warm()
            row: Row = (f"First step of a {model}; a cold cache", "s", False, warm, cold)
            print_ratios([row], rounds=3)
            assert len(losses) == 1, losses
            (archive,) = run_dir.glob("logs/compile-caches/*")
            print(f"The archive has {archive.stat().st_size / 1e6:.2f} MB", flush=True)


if __name__ == "__main__":
    main()
