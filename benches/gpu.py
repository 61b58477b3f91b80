"""Proves ddpl on this machine's GPU, then times it beside PyTorch. Needs a Python with PyTorch."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch_train_gpu
from harness import DDPL, HERE, Row, print_ratios
from models import WORKLOADS, Workload, net_a

PATIENCE_S = 120
# All traffic stays on this machine, and ddpl takes NVIDIA's libraries from this Python if it must.
ENV = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "PYTHON_EXEC": sys.executable}
SYNTHETIC = 'data={format="synthetic", train_samples=60000, mean=0.5, std=0.25}'


class Failed(Exception):
    pass


def expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise Failed(complaint)


@dataclass
class Run:
    """One run directory, and the command that trains in it."""

    command: list[str]
    directory: Path

    def reports(self) -> list[dict[str, float]]:
        path = self.directory / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def finish(self) -> bytes:
        done = subprocess.run(self.command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
        expect(done.returncode == 0, done.stderr)
        return (self.directory / "model.safetensors").read_bytes()

    def disturb(self, how: Callable[[int], None]) -> tuple[int, str, float]:
        """Calls `how` with the pid after the first steps: the exit code, stderr, and seconds to exit."""
        with subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            try:
                deadline = time.monotonic() + PATIENCE_S
                while not self.reports() and process.poll() is None:
                    expect(time.monotonic() < deadline, f"waited {PATIENCE_S} s for the first steps")
                    time.sleep(0.01)
                if process.poll() is None:
                    how(process.pid)
                start = time.monotonic()
                stderr = process.communicate(timeout=PATIENCE_S)[1].decode()
                return process.returncode, stderr, time.monotonic() - start
            finally:
                process.kill()


@dataclass
class Bench:
    ddpl: Path
    data: Path | None
    scratch: Path
    rounds: int

    def run(self, config: Path, *settings: str, workers: int = 1) -> Run:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        data = f"data.path={self.data}" if self.data else SYNTHETIC
        options = [
            f"--set={setting}" for setting in (data, "train.device=cuda", "train.cuda_graph=true", *settings)
        ]
        options += [f"--run-dir={directory}", f"--nproc-per-node={workers}", "--max-restarts=0"]
        return Run([str(self.ddpl), "train", str(config), *options], directory)

    def recipe(self, *settings: str, workers: int = 1) -> Run:
        return self.run(HERE.parent / "configs/fashion-mnist.toml", *settings, workers=workers)

    def doctor(self) -> None:
        command = [str(self.ddpl), "doctor", f"--nproc-per-node={max(2, torch.cuda.device_count())}"]
        code = subprocess.run(command, timeout=PATIENCE_S, check=False).returncode
        expect(code == 0, f"exit code {code}")

    def accuracy(self) -> None:
        name, least = ("Fashion-MNIST", 0.915) if self.data else ("synthetic data", 0.95)
        for setting in ["precision=f32", "precision=f16", "precision=auto", "deterministic=false"]:
            run, start = self.recipe(f"train.{setting}"), time.monotonic()
            run.finish()
            accuracy, seconds = run.reports()[-1]["test_accuracy"], time.monotonic() - start
            print(f"{name}, {setting}: {accuracy:.2%} of the test set, in {seconds:.1f} s")
            expect(accuracy >= least, f"below {least:.1%}")

    def check_resume(self, *settings: str, workers: int = 1) -> None:
        unbroken, broken = (self.recipe(*settings, workers=workers) for _ in range(2))
        code, stderr, _ = broken.disturb(lambda pid: os.kill(pid, signal.SIGINT))
        expect(code == 128 + signal.SIGINT, f"exit code {code} after Ctrl-C\n{stderr}")
        [checkpoint] = (broken.directory / "checkpoints").iterdir()
        expect(broken.finish() == unbroken.finish(), f"{settings}: the weights differ")
        print(f"{' '.join(settings)}, {workers} rank(s): the same bits after resuming {checkpoint.stem}")

    def resume(self) -> None:
        for precision in ["f32", "f16", "auto"]:
            self.check_resume(f"train.precision={precision}", "train.steps=5000")

    def ranks(self) -> None:
        # Ranks that share a GPU take turns on it, which makes each step slow.
        self.check_resume("train.precision=f16", "train.steps=200", "train.log_every=10", workers=2)
        losses = []
        for workers in [1, 2]:
            run = self.recipe("train.precision=f32", "train.steps=10", workers=workers)
            run.finish()
            losses.append(run.reports()[-1]["test_loss"])
        print(f"test loss after 10 steps on one rank and on two: {losses[0]:.6f} and {losses[1]:.6f}")
        expect(abs(losses[0] - losses[1]) < 1e-3, "they differ")

        code, stderr, seconds = self.recipe("train.log_every=10", workers=2).disturb(kill_last_worker)
        expect(code == 1 and "rank 1" in stderr and "SIGKILL" in stderr, f"exit code {code}\n{stderr}")
        print(f"the job ended {seconds:.2f} s after a rank was killed, and named it")

    def ddpl_speed(self, workload: Workload, batch: int, steps: int) -> float:
        keys = [f"batch_size={batch}", f"steps={steps}", f"log_every={steps // 10}", "precision=auto"]
        config, *own = (word.removeprefix("--set=") for word in workload.for_ddpl())
        if workload.build is not net_a:
            own.insert(0, "data={format='synthetic',train_samples=20000,test_samples=8}")
        run = self.run(Path(config), *own, *(f"train.{key}" for key in keys))
        run.finish()
        return statistics.median(report["images_per_s"] for report in run.reports()[1:])

    def compare_speeds(self, model: str, batch: int, steps: int, graphed: bool) -> Row:
        ours = partial(self.ddpl_speed, WORKLOADS[model], batch, steps)
        theirs = partial(torch_train_gpu.images_per_s, WORKLOADS[model], batch, graphed, steps, steps // 10)
        return (
            f"{model}, batch {batch}; PyTorch, {'CUDA graph' if graphed else 'eager'}",
            "images/s",
            True,
            ours,
            theirs,
        )

    def speed(self) -> None:
        cases = [("net A", 64, 2000), ("net A", 1024, 1000), ("ResNet-18", 64, 300), ("ResNet-18", 512, 100)]
        print_ratios(
            (self.compare_speeds(*case, graphed) for case in cases for graphed in [False, True]), self.rounds
        )


def kill_last_worker(agent: int) -> None:
    def children(pid: int) -> list[int]:
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    os.kill(children(children(agent)[-1])[0], signal.SIGKILL)


def main() -> None:
    parts = {
        part.__name__: part for part in [Bench.doctor, Bench.accuracy, Bench.resume, Bench.ranks, Bench.speed]
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ddpl", type=Path, default=DDPL)
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's directory [default: synthetic data]")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    if not arguments.ddpl.is_file():
        sys.exit(f"{arguments.ddpl} is missing: run cargo build --release, or give --ddpl")
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU")
    os.environ.update(ENV)

    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.ddpl.resolve(), arguments.data, Path(scratch), arguments.rounds)
        start = time.monotonic()
        for name in arguments.only:
            print(f"\n== {name} (at {time.monotonic() - start:.0f} s)", flush=True)
            try:
                parts[name](bench)
            # GPU time is scarce, so no part may cost the others their turn.
            except Exception as failure:
                print(f"FAILED: {type(failure).__name__}: {failure}")
                failed.append(name)
    print(f"\n== done in {time.monotonic() - start:.0f} s")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
