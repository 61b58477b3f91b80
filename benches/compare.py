"""Runs ddpl beside its peers, taking turns, and prints the ratios. Needs a Python with PyTorch."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import BUILD, DDPL, HERE, TORCHRUN, Measure, Row, build, descendants, print_ratios, run
from models import BATCH, WORKLOADS

# GNU time gives the peak of the largest descendant.
PEAK = ["/usr/bin/time", "--output=/dev/stdout", "--format=peak %M"]
# glibc otherwise hands PyTorch's activations back to the kernel at every step.
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
AVX2 = {"DDPL_AVX2": "1", "ATEN_CPU_CAPABILITY": "avx2"}
AVX2 |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
# Through shared memory, and with no socket beyond loopback.
MPIRUN = ["mpirun", "--allow-run-as-root", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
MPIRUN += ["--mca", "oob_tcp_if_include", "lo"]


def result(output: str) -> float:
    return float(output.split("result ")[1].split()[0])


def train(cores: int, workers: int, *arguments: object) -> tuple[float, float]:
    """Images a second, and the peak RSS of the largest process."""
    with tempfile.TemporaryDirectory() as run_dir:
        launch = [
            f"--nproc-per-node={workers}",
            f"--run-dir={run_dir}",
            f"--set=train.batch_size={BATCH * workers}",
        ]
        output = run(cores, *PEAK, DDPL, "train", *arguments, *launch)
        reports = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return statistics.median(float(json.loads(it)["images_per_s"]) for it in reports[1:]), peak_mib(output)


def train_torch(cores: int, workers: int, *arguments: object, tuned: bool = True) -> tuple[float, float]:
    env = (TUNED_MALLOC if tuned else {}) | {"OMP_NUM_THREADS": str(cores // workers)}
    script = [f"--nproc-per-node={workers}", HERE / "torch_train.py", *arguments]
    output = run(cores, *PEAK, *TORCHRUN, *script, env=env)
    return result(output), peak_mib(output)


def peak_mib(output: str) -> float:
    return int(output.split("peak ")[1]) / 1024


def part(index: int, measure: Callable[[], tuple[float, float]]) -> Measure:
    return lambda: measure()[index]


def training() -> Iterator[Row]:
    for name, workload in WORKLOADS.items():
        for workers, cores in [(2, 2), (1, 2)]:
            ours = partial(train, cores, workers, *workload.for_ddpl())
            for peer, flags in [("eager", []), ("compiled", ["--compile"])]:
                theirs = partial(train_torch, cores, workers, name, *flags)
                title = f"{name}, {workers} worker(s) on {cores} core(s); DDP, {peer}"
                yield title, "images/s", True, part(0, ours), part(0, theirs)
        # PyTorch needs the least memory when it is eager and malloc is left alone.
        ours, theirs = (
            partial(train, 2, 2, *workload.for_ddpl()),
            partial(train_torch, 2, 2, name, tuned=False),
        )
        yield f"{name}, peak RSS of a worker; DDP", "MiB", False, part(1, ours), part(1, theirs)


def epoch(samples: int) -> tuple[float, float]:
    """Seconds and peak RSS, for a whole run on an augmented data set in CIFAR's format."""
    with tempfile.TemporaryDirectory() as data:
        for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
            records = (bytes([index % 10]) + os.urandom(3072) for index in range(samples // 5))
            Path(data, f"{name}.bin").write_bytes(b"".join(records))
        keys = [
            f"data.path={data}",
            "model.preset=mlp",
            "train.epochs=1",
            "train.log_every=10",
            "optimizer.lr=1e-3",
        ]
        start = time.perf_counter()
        _, memory = train(2, 2, HERE.parent / "configs/cifar10.toml", *(f"--set={key}" for key in keys))
        return time.perf_counter() - start, memory


def growth() -> Iterator[Row]:
    for index, (what, unit) in enumerate([("time", "s"), ("peak RSS", "MiB")]):
        less, more = (part(index, partial(epoch, samples)) for samples in [10_000, 100_000])
        yield f"an epoch of 10,000 images, {what}; ddpl on 100,000", unit, False, less, more


def microseconds(*command: object) -> float:
    return 1e6 * result(run(2, *command, env=TUNED_MALLOC))


def mpi_microseconds(*arguments: object) -> float:
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "all_reduce")
        run(2, "mpicc", "-O3", HERE / "mpi_all_reduce.c", "-o", program)
        return microseconds(*MPIRUN, "-n", 2, program, *arguments)


def all_reduce() -> Iterator[Row]:
    ours = partial(microseconds, DDPL, "run", "--nproc-per-node=2", BUILD / "examples" / "all_reduce")
    mpi = partial(mpi_microseconds)
    gloo = partial(microseconds, *TORCHRUN, "--nproc-per-node=2", HERE / "torch_all_reduce.py")
    for name, size, repeats in [("4 KiB", 4 << 10, 1000), ("1 MiB", 1 << 20, 300), ("16 MiB", 16 << 20, 50)]:
        for peer, theirs in [("Open MPI", mpi), ("Gloo", gloo)]:
            title = f"all-reduce of {name}; {peer}"
            yield title, "µs", False, partial(ours, size, repeats), partial(theirs, size, repeats)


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
    parser.add_argument("--only", default="", help="the rows whose name matches this pattern")
    parser.add_argument("--avx2", action="store_true", help="holds both sides to AVX2")
    arguments = parser.parse_args()
    os.environ.update(AVX2 if arguments.avx2 else {})
    build()
    rows = [*training(), *growth(), *all_reduce(), *asking(), *launching()]
    print_ratios((row for row in rows if re.search(arguments.only, row[0])), arguments.rounds)


if __name__ == "__main__":
    main()
