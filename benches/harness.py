"""What the benchmarks share: the programs, and a table in which ddpl and its peer take turns."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("CARGO_TARGET_DIR", HERE.parent / "target")) / "release"
DDPL = BUILD / "ddpl"
TORCHRUN: list[object] = [Path(sys.executable).with_name("torchrun"), "--master-addr=127.0.0.1"]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

Measure = Callable[[], float]
# What is measured, in which unit, whether more is better, and how: for ddpl and for its peer.
Row = tuple[str, str, bool, Measure, Measure]


def build() -> None:
    subprocess.run(["cargo", "build", "--release", "--bins", "--examples"], cwd=HERE, check=True)


def run(cores: int, *command: object, env: dict[str, str] | None = None) -> str:
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    done = subprocess.run(
        ["taskset", "-c", cpus, *map(str, command)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def descendants(pid: int) -> list[int]:
    """Each process comes before its children."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [each for child in children for each in [child, *descendants(child)]]


def print_ratios(rows: Iterable[Row], rounds: int) -> None:
    print("| Benchmark; peer | ddpl | Peer | ddpl is better by | Range |\n|---|---|---|---|---|")
    for name, unit, more_is_better, ours, theirs in rows:
        pairs = [(ours(), theirs()) for _ in range(rounds)]
        ratios = [a / b if more_is_better else b / a for a, b in pairs]
        medians = " | ".join(f"{statistics.median(side):,.1f} {unit}" for side in zip(*pairs, strict=True))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {medians} | {statistics.median(ratios):.2f}x | {spread} |", flush=True)
