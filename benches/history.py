"""A resume and `ddpl status` after 1 and 10 million logged lines. Usage: history.py [ROUNDS]"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DDPL, build

LINE = '{"step":%d,"time":"2026-01-01T00:00:00.000Z","loss":0.%d,"accuracy":0.5,"lr":0.001}\n'
SIZES = [1_000_000, 10_000_000]
LOST_STEPS = 1000


def measure(*words: object) -> tuple[float, float]:
    """Seconds, and the peak memory of its largest process in MiB."""
    start = time.perf_counter()
    process = subprocess.Popen([DDPL, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"ddpl {words} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def log(run_dir: Path, steps: range) -> None:
    with open(run_dir / "metrics.jsonl", "a") as file:
        file.writelines(LINE % (step, step) for step in steps)


def resume(run_dir: Path, saved: int) -> tuple[float, float]:
    log(run_dir, range(saved + 1, saved + 1 + LOST_STEPS))
    return measure("run", "--run-dir", run_dir, sys.executable, "-c", f"import ddpl; ddpl.begin({saved})")


def status(run_dir: Path, saved: int) -> tuple[float, float]:
    return measure("status", run_dir, "--html", run_dir / "page.html")


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        runs = [(Path(directory, str(size)), size) for size in SIZES]
        for run_dir, size in runs:
            run_dir.mkdir()
            log(run_dir, range(1, size + 1))
        print("| Benchmark | 1 million lines | 10 million | Ratio |\n|---|---|---|---|")
        for command in [resume, status]:
            results = [[command(*run) for run in runs] for _ in range(rounds)]
            for at, (what, unit) in enumerate([("time", "s"), ("memory", "MiB")]):
                short, long = (statistics.median(pair[side][at] for pair in results) for side in [0, 1])
                cells = [f"{short:.2f} {unit}", f"{long:.2f} {unit}", f"{long / short:.2f}"]
                print(f"| {command.__name__}, {what} | {' | '.join(cells)} |")


if __name__ == "__main__":
    build()
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
