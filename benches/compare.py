"""Runs ddpl beside its peers, taking turns, and prints the ratios. Needs a Python with PyTorch."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import BUILD, DDPL, FASHION_MNIST, HERE, TORCHRUN, Row, build, descendants, print_ratios, run

# glibc otherwise hands PyTorch's activations back to the kernel at every step.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def result(output: str) -> float:
    return float(output.split("result ")[1])


def ddpl_training(data: Path, workers: int, cores: int) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        settings = [f"--set=train.batch_size={64 * workers}", f"--set=data.path={data}"]
        launch = [f"--nproc-per-node={workers}", f"--run-dir={run_dir}"]
        run(cores, DDPL, "train", HERE / "net-a.toml", *settings, *launch)
        reports = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return statistics.median(float(json.loads(report)["images_per_s"]) for report in reports[1:])


def torch_training(data: Path, workers: int, cores: int, malloc: dict[str, str]) -> float:
    env = malloc | {"OMP_NUM_THREADS": str(cores // workers)}
    return result(
        run(cores, *TORCHRUN, f"--nproc-per-node={workers}", HERE / "torch_net_a.py", data, env=env)
    )


def training(data: Path) -> Iterator[Row]:
    for workers, cores in [(1, 1), (2, 2), (1, 2)]:
        for name, malloc in [("DDP", {}), ("DDP, malloc tuned", TUNED_MALLOC)]:
            yield (
                f"net A, {workers} worker(s) on {cores} core(s); {name}",
                "images/s",
                True,
                partial(ddpl_training, data, workers, cores),
                partial(torch_training, data, workers, cores, malloc),
            )


def microseconds(*command: object) -> float:
    return 1e6 * result(run(2, *command, env=TUNED_MALLOC))


def all_reduce() -> Iterator[Row]:
    ours = [DDPL, "run", "--nproc-per-node=2", BUILD / "examples" / "all_reduce"]
    theirs = [*TORCHRUN, "--nproc-per-node=2", HERE / "torch_all_reduce.py"]
    for name, size, repeats in [("4 KiB", 4 << 10, 1000), ("1 MiB", 1 << 20, 300), ("16 MiB", 16 << 20, 50)]:
        measures = (partial(microseconds, *command, size, repeats) for command in (ours, theirs))
        yield f"all-reduce of {name}; Gloo", "µs", False, next(measures), next(measures)


def asking() -> Iterator[Row]:
    command = [DDPL, "run", "--nproc-per-node=2", sys.executable, HERE / "checkpoint_due.py"]
    ours, theirs = (partial(microseconds, *command, how) for how in ["ddpl", "gloo"])
    yield "checkpoint_due; a flag summed by Gloo", "µs", False, ours, theirs


def milliseconds_to_run(*launcher: object) -> float:
    start = time.perf_counter()
    # With a timeout, Python would poll for the exit and round the time up.
    subprocess.run([*map(str, launcher), "true"], capture_output=True, check=True)
    return 1e3 * (time.perf_counter() - start)


def launcher_memory(file: str, field: str, *launcher: object) -> float:
    """A figure from /proc, summed over the launcher's own processes while its workers run."""
    worker = "echo up; exec sleep 1"
    command = [*map(str, launcher), "sh", "-c", worker]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        process.stdout.readline()
        process.stdout.readline()
        # The workers have no children.
        own = [pid for pid in [process.pid, *descendants(process.pid)] if descendants(pid)]
        texts = [Path(f"/proc/{pid}", file).read_text() for pid in own]
        total = sum(int(re.findall(rf"{field}:\s*(\d+)", text)[0]) for text in texts)
    return total / 1024


def launching() -> Iterator[Row]:
    ours, theirs = [DDPL, "run", "--nproc-per-node=2"], [*TORCHRUN, "--nproc-per-node=2", "--no-python"]
    measures: list[tuple[str, str, Callable[..., float]]] = [
        ("time", "ms", milliseconds_to_run),
        ("memory (peak RSS)", "MiB", partial(launcher_memory, "status", "VmHWM")),
        ("memory (PSS)", "MiB", partial(launcher_memory, "smaps_rollup", "Pss")),
    ]
    for what, unit, measure in measures:
        yield (
            f"launch of 2 workers, {what}; torchrun",
            unit,
            False,
            partial(measure, *ours),
            partial(measure, *theirs),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST)
    parser.add_argument("--only", default="", help="the rows whose name contains this")
    arguments = parser.parse_args()
    build()
    rows = [*training(arguments.data), *all_reduce(), *asking(), *launching()]
    print_ratios((row for row in rows if arguments.only in row[0]), arguments.rounds)


if __name__ == "__main__":
    main()
