"""Proves ddpl on this machine's GPU, and times it beside PyTorch. Needs a Python with PyTorch.

The parts run with the most valuable first. Each has a deadline, and each result is written as it comes.
"""

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gpu_jobs import Run, execute, expect
from harness import DDPL, HERE, descendants
from models import WORKLOADS

ROOT = HERE.parent
# All traffic stays on this machine, and ddpl takes NVIDIA's libraries from this Python if it must.
ENV = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "PYTHON_EXEC": sys.executable,
}
SMALL_NET, RESNET = "fashion-mnist", "fashion-mnist-resnet"
# On Fashion-MNIST, a little below what the CPU reaches.
LEAST_ACCURACY = {SMALL_NET: 0.915, RESNET: 0.935}
LEAST_SYNTHETIC_ACCURACY = 0.95
SCRIPT_WAYS = ["autocast", "fused Adam", "torch.compile", "a CUDA graph"]
# Steps to time, for each model and batch size.
TIMED_STEPS = {
    ("ResNet-18", 512): 100,
    ("net A", 64): 2000,
    ("net A", 1024): 1000,
    ("ResNet-18", 64): 300,
    ("ResNet-20", 512): 300,
}

# It returns its result, or raises.
Check = Callable[[], str]


@dataclass
class Bench:
    ddpl: Path
    data: Path | None
    scratch: Path
    is_tiny: bool
    deadline: float = 0
    speeds: dict[tuple[object, ...], float] = field(default_factory=dict)

    def run(self, config: Path, *settings: str, workers: int = 1) -> Run:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        options = [f"--set={setting}" for setting in ("train.device=cuda", *settings)]
        options += [f"--run-dir={directory}", f"--nproc-per-node={workers}", "--max-restarts=0"]
        return Run([self.ddpl, "train", config, *options], directory, self.deadline)

    def recipe(self, name: str, *settings: str, workers: int = 1) -> Run:
        data = [
            f"data.path={self.data}"
            if self.data
            else "data={format='synthetic',train_samples=60000,mean=0.5,std=0.25}"
        ]
        if self.is_tiny:
            data = [
                "data={format='synthetic',train_samples=16,test_samples=4,shape=[1,8,8]}",
                "train.batch_size=4",
            ]
        return self.run(ROOT / f"configs/{name}.toml", *data, *settings, workers=workers)

    def gpus(self) -> int:
        return len(json.loads(execute([self.ddpl, "plan", "--json"], self.deadline))["visible_devices"])

    def doctor(self, workers: int) -> str:
        return "\n" + execute([self.ddpl, "doctor", f"--nproc-per-node={workers}"], self.deadline)

    def ddpl_speed(self, model: str, batch: int, *settings: str) -> float:
        """Images a second. A later row reuses it."""
        if (key := (model, batch, *settings)) not in self.speeds:
            steps, size = (2, 2) if self.is_tiny else (TIMED_STEPS[model, batch], batch)
            height, width, channels = WORKLOADS[model].shape
            shape = [channels, 8, 8] if self.is_tiny else [channels, height, width]
            samples = size * (steps if self.is_tiny else 40)
            config, *own = (word.removeprefix("--set=") for word in WORKLOADS[model].for_ddpl())
            own.append(f"data={{format='synthetic',train_samples={samples},test_samples=2,shape={shape}}}")
            keys = [
                f"batch_size={size}",
                f"steps={steps}",
                f"log_every={max(1, steps // 10)}",
                "precision=auto",
            ]
            # A model that diverged would end the run.
            own.append("optimizer.lr=1e-6")
            run = self.run(Path(config), *own, *(f"train.{it}" for it in keys), *settings)
            run.finish()
            self.speeds[key] = statistics.median(report["images_per_s"] for report in run.reports()[1:])
        return self.speeds[key]

    def compare(self, model: str, batch: int, mode: str, is_augmented: bool = False) -> str:
        settings = ["augment.crop_padding=4", "augment.flip=true"] if is_augmented else []
        plain, graphed = (
            self.ddpl_speed(model, batch, *settings, *more) for more in [[], ["train.cuda_graph=true"]]
        )
        peer: list[object] = [sys.executable, HERE / "torch_train_gpu.py", model, mode]
        peer += ["2", "2", "--tiny"] if self.is_tiny else [batch, TIMED_STEPS[model, batch]]
        printed = execute([*peer, *["--augment"] * is_augmented], self.deadline)
        theirs = float(re.findall(r"images/s: (\S+)", printed)[-1])
        return (
            f"PyTorch {theirs:,.0f} images/s; ddpl {plain:,.0f} ({plain / theirs:.2f}x), "
            f"and with graphs {graphed:,.0f} ({graphed / theirs:.2f}x)"
        )

    def cost_of_precision(self, precision: str) -> str:
        speed, best = (
            self.ddpl_speed("ResNet-18", 512, *it) for it in [[f"train.precision={precision}"], []]
        )
        return f"{speed:,.0f} images/s ({speed / best:.2f}x of auto)"

    def resume(self, name: str, precision: str, workers: int = 1) -> str:
        """The unbroken run has graphs, which must not change a bit either."""
        # At a constant rate the end can be chosen after the stop.
        settings = [
            f"train.precision={precision}",
            "schedule={type='constant'}",
            "optimizer.lr=0.001",
            "train.log_every=2",
        ]
        broken = self.recipe(name, *settings, "train.steps=1000000", workers=workers)
        saved = broken.interrupt()
        end = f"train.steps={saved + (2 if self.is_tiny else 100)}"
        unbroken = self.recipe(name, *settings, "train.cuda_graph=true", workers=workers).use_engines_of(
            broken
        )
        expect(broken.finish(end) == unbroken.finish(end), "the weights differ")
        return f"the same bits after resuming from step {saved}"

    def accuracy(self, name: str, setting: str, workers: int = 1, stops: bool = False) -> str:
        epochs = 4 if self.is_tiny else 12
        run, start = self.recipe(name, setting, f"train.epochs={epochs}", workers=workers), time.monotonic()
        stop = ""
        if stops:
            step = run.interrupt(lambda run: any(report["epoch"] >= epochs / 2 for report in run.reports()))
            stop = f", with a stop at step {step}"
        run.finish()
        accuracy, data = (
            run.reports()[-1]["test_accuracy"],
            "Fashion-MNIST" if self.data else "synthetic data",
        )
        result = f"{accuracy:.2%} on {data}, in {time.monotonic() - start:.0f} s{stop}"
        least = LEAST_ACCURACY[name] if self.data else LEAST_SYNTHETIC_ACCURACY
        # Flips and shifts make other patterns of the synthetic ones.
        is_judged = not self.is_tiny and (self.data or name == SMALL_NET)
        expect(not is_judged or accuracy >= least, f"{result}, which is below {least:.1%}")
        return result

    def two_ranks_follow_one(self, sums: str, tolerance: float) -> str:
        losses = []
        for workers in [1, 2]:
            settings = ["train.precision=f32", "train.steps=10", f"train.all_reduce_precision={sums}"]
            run = self.recipe(SMALL_NET, *settings, workers=workers)
            run.finish()
            losses.append(run.reports()[-1]["test_loss"])
        result = f"test losses of {losses[0]:.6f} and {losses[1]:.6f} after 10 steps"
        expect(abs(losses[0] - losses[1]) < tolerance, result)
        return result

    def kill_a_rank(self) -> str:
        killed_at = []

        def kill(agent: int) -> None:
            environments = {pid: Path(f"/proc/{pid}/environ").read_bytes() for pid in descendants(agent)}
            # The last, since a keeper comes before its worker.
            os.kill(
                [pid for pid, it in environments.items() if b"RANK=1" in it.split(b"\0")][-1], signal.SIGKILL
            )
            killed_at.append(time.monotonic())

        run = self.recipe(SMALL_NET, "train.steps=1000000", "train.log_every=2", workers=2)
        output = run.disturb(kill, 1, Run.reports)
        expect(bool(re.search("rank 1 .*SIGKILL", output)), output)
        return f"the job named it, and ended {time.monotonic() - killed_at[0]:.2f} s later"

    def users_script(self) -> str:
        run = self.recipe(SMALL_NET)
        command = [self.ddpl, "run", f"--run-dir={run.directory}", ROOT / "examples/ddp.py", "--epochs=2"]
        execute(command, self.deadline)
        first, *_, last = (report["loss"] for report in run.reports())
        expect(last < first, f"the loss went from {first} to {last}")
        return f"the loss fell from {first:.3f} to {last:.3f} on {self.gpus()} rank(s)"

    def script(self, way: str, *words: str, options: tuple[str, ...] = ()) -> Run:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        command: list[object] = [self.ddpl, "run", f"--run-dir={directory}", *options, HERE / "gpu_script.py"]
        return Run([*command, way, *words, *["--tiny"] * self.is_tiny], directory, self.deadline)

    def script_resumes(self, way: str) -> str:
        unbroken, broken = self.script(way), self.script(way)
        step = broken.interrupt(lambda run: (run.directory / "may-stop").exists())
        weights = []
        for run in [unbroken, broken]:
            execute(run.command, self.deadline)
            weights.append([it.read_text() for it in sorted(run.directory.glob("weights-*"))])
        expect(weights[0] == weights[1] != [], "the weights differ")
        return f"the same bits after resuming from step {step}, on {len(weights[0])} rank(s)"

    def pause_and_figures(self) -> str:
        size, seconds = (64, 3) if self.is_tiny else (16384, 20)
        options = ("--nproc-per-node=1", "--checkpoint-every=1s")
        run = self.script("busy", f"--size={size}", f"--seconds={seconds}", options=options)
        execute(run.command, self.deadline)
        events = map(json.loads, (run.directory / "events.jsonl").read_text().splitlines())
        pauses = [
            it["seconds"] - it["writing"] for it in events if it["event"] == "saved" and "writing" in it
        ]
        expect(len(pauses) > 1, f"only {len(pauses)} saves went through memory")
        gpus = json.loads((run.directory / "logs/performance.json").read_text())["gpus"]
        expect(self.is_tiny or bool(gpus and gpus["busy"] > 0), f"NVML's figures are {gpus}")
        pause = f"{pauses[0] * 1e3:.0f} ms at first, then {statistics.median(pauses[1:]) * 1e3:.0f} ms"
        return f"a copy of {size * size * 4 / 2**20:g} MiB pauses for {pause}; NVML says {gpus}"

    def cost_of_the_hook(self) -> str:
        seconds = []
        for options in [(), ("--no-python-hook",)]:
            words = ["--seconds=0.2"] * self.is_tiny
            run = self.script("busy", *words, options=("--nproc-per-node=1", *options))
            seconds.append(
                float(re.findall(r"seconds a step: (\S+)", execute(run.command, self.deadline))[-1])
            )
        return f"a small step takes {seconds[0] * 1e6:.0f} µs with it, and {seconds[1] * 1e6:.0f} µs without"

    def sanitize(self, tool: str) -> str:
        path = os.pathsep.join([os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"])
        if not (sanitizer := shutil.which("compute-sanitizer", path=path)):
            return "not run, since compute-sanitizer is not installed"
        # Only ddpl's own kernels: the libraries' would take all the time.
        source = "".join(
            it.read_text() for it in (ROOT / "crates/trainer/src/backend/cuda/kernels").iterdir()
        )
        command: list[object] = [sanitizer, "--tool", tool, "--error-exitcode", "3"]
        # A list in one option would ask for a kernel that has all the names.
        for name in re.findall(r"__global__ void (\w+)", source):
            command += ["--kernel-name", f"kne={name}"]
        command += ["--target-processes", "all", "--report-api-errors", "no"]
        return execute([*command, self.ddpl, "doctor", "--nproc-per-node=1"], self.deadline).splitlines()[-1]


def parts(bench: Bench) -> dict[str, tuple[float, dict[str, Check]]]:
    """Each with its seconds, and its checks by name."""

    def rows(cases: list[tuple[str, int]], *modes: str, augmented: bool = False) -> dict[str, Check]:
        return {
            f"{model}{', augmented' * augmented}, batch {batch}, beside {mode}": partial(
                bench.compare, model, batch, mode, augmented
            )
            for model, batch in cases
            for mode in modes
        }

    *plain, resnet20 = TIMED_STEPS
    # At a tiny size the other batch sizes would be the same work again.
    plain = plain[:2] if bench.is_tiny else plain
    precisions = ["auto", "f32", "tf32", "f16"]
    return {
        "doctor": (240, {"one rank": partial(bench.doctor, 1)}),
        "script": (
            450,
            {f"a resume with {way}": partial(bench.script_resumes, way) for way in SCRIPT_WAYS}
            | {"a pinned copy, and NVML": bench.pause_and_figures, "the hook": bench.cost_of_the_hook},
        ),
        "speed": (420, rows(plain, "eager", "graph")),
        "resume": (
            300,
            {f"ResNet-20, augmented, in {it}": partial(bench.resume, RESNET, it) for it in precisions}
            | {"two convolutions with dropout": partial(bench.resume, SMALL_NET, "auto")},
        ),
        "ranks": (
            420,
            {
                "doctor": lambda: bench.doctor(max(2, bench.gpus())),
                "two ranks beside one": partial(bench.two_ranks_follow_one, "f32", 1e-3),
                "a ResNet's resume": partial(bench.resume, RESNET, "auto", workers=2),
                "a rank is killed": bench.kill_a_rank,
                "examples/ddp.py": bench.users_script,
                "sums in bf16": partial(bench.two_ranks_follow_one, "bf16", 2e-2),
            },
        ),
        "compile": (450, rows(plain[:2], "compile")),
        "accuracy": (
            420,
            {
                setting: partial(bench.accuracy, SMALL_NET, f"train.{setting}")
                for setting in [*(f"precision={it}" for it in precisions), "deterministic=false"]
            },
        ),
        "recipe": (
            450,
            {
                "ResNet-20 on two ranks": partial(
                    bench.accuracy, RESNET, "train.precision=auto", 2, stops=True
                )
            },
        ),
        "more-speed": (
            450,
            {f"ResNet-18, batch 512, in {it}": partial(bench.cost_of_precision, it) for it in ["f32", "tf32"]}
            | rows([resnet20], "eager", "graph", "compile", augmented=True),
        ),
        "sanitizer": (
            450,
            {tool: partial(bench.sanitize, tool) for tool in ["memcheck", "synccheck", "racecheck"]},
        ),
    }


def run_part(bench: Bench, seconds: float, checks: dict[str, Check], say: Callable[[str], None]) -> list[str]:
    """Returns the checks that failed."""
    end, failed = time.monotonic() + seconds, []
    for left, (name, check) in zip(range(len(checks), 0, -1), checks.items(), strict=True):
        # One that hangs leaves the others a third of the time.
        bench.deadline = end - (end - time.monotonic()) / 3 if left > 1 else end
        try:
            say(f"ok      {name}: {check()}")
        # GPU time is scarce, so no fault may cost the other checks their turn.
        except Exception as failure:
            say(f"FAILED  {name}: {type(failure).__name__}: {failure}")
            failed.append(name)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ddpl", type=Path, default=DDPL)
    parser.add_argument("--data", type=Path, help="Fashion-MNIST's directory [default: synthetic data]")
    parser.add_argument("--out", type=Path, default="gpu-results.txt", help="results are added to this file")
    parser.add_argument("--only", nargs="+", metavar="PART", help="these parts, in this order")
    parser.add_argument("--seconds", type=float, help="for each part, in place of its own deadline")
    parser.add_argument("--tiny", action="store_true", help="to test this script: PyTorch stays on the CPU")
    arguments = parser.parse_args()
    if not arguments.ddpl.is_file():
        sys.exit(f"{arguments.ddpl} is missing: run cargo build --release, or give --ddpl")
    os.environ.update(ENV)

    def say(text: str) -> None:
        print(text, flush=True)
        with arguments.out.open("a") as out:
            print(text, file=out)

    failed, start = [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.ddpl.resolve(), arguments.data, Path(scratch), arguments.tiny)
        known = parts(bench)
        if not set(arguments.only or []) <= set(known):
            parser.error(f"the parts are {', '.join(known)}")
        if arguments.tiny:
            say("At this size the figures say nothing about any GPU.")
        for name in arguments.only or known:
            say(f"\n== {name} (at {time.monotonic() - start:.0f} s)")
            seconds, checks = known[name]
            failed += [f"{name}: {it}" for it in run_part(bench, arguments.seconds or seconds, checks, say)]
    say(f"\n== done in {time.monotonic() - start:.0f} s" + "".join(f"\nfailed: {it}" for it in failed))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
