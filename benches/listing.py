"""`ddpl ls` on 100 and 1,000 runs, and with long metrics. Usage: listing.py [ROUNDS]"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DDPL, HERE, build

LINE = '{"step":%d,"time":"2026-01-01T00:00:00.000Z","loss":0.5,"accuracy":0.5,"lr":0.001}\n'
# Runs, and the lines of each one's metrics.
CASES = [(100, 1000), (1000, 1000), (100, 1_000_000)]


def make_runs(root: Path, model: Path, runs: int, lines: int) -> None:
    root.mkdir()
    metrics = root / "metrics"
    metrics.write_text("".join(LINE % step for step in range(lines)))
    for index in range(runs):
        run_dir = root / f"ddpl-runs/{index:04}-run"
        shutil.copytree(model, run_dir, ignore=shutil.ignore_patterns("*.safetensors", "metrics.jsonl"))
        (run_dir / "metrics.jsonl").hardlink_to(metrics)


def seconds(root: Path, runs: int) -> float:
    start = time.perf_counter()
    listed = subprocess.run([DDPL, "ls"], cwd=root, capture_output=True, text=True, check=True).stdout
    took = time.perf_counter() - start
    assert listed.count("finished") == runs
    return took


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        model, roots = Path(directory, "model"), [Path(directory, str(at)) for at in range(len(CASES))]
        config = HERE.parent / "configs/quickstart.toml"
        subprocess.run([DDPL, "train", config, "--run-dir", model], capture_output=True, check=True)
        for root, case in zip(roots, CASES, strict=True):
            make_runs(root, model, *case)
        times = [
            [seconds(root, case[0]) for root, case in zip(roots, CASES, strict=True)] for _ in range(rounds)
        ]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    print("| Runs | Lines of metrics in each | Time | Ratio to the first |\n|---|---|---|---|")
    for (runs, lines), median in zip(CASES, medians, strict=True):
        print(f"| {runs:,} | {lines:,} | {1000 * median:.0f} ms | {median / medians[0]:.2f} |")


if __name__ == "__main__":
    build()
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
