"""The share of a job's time that ends in kept steps, with the same crashes under ddpl and torchrun."""

import argparse
import itertools
import json
import math
import os
import random
import signal
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from faults import Launcher, is_alive, running, wait_for
from harness import DDPL, HERE, TORCHRUN, build, run

FLAGS: list[object] = ["--nproc-per-node=2", "--max-restarts=1000", HERE / "torch_goodput.py"]


def under_torchrun(save_every: int) -> Launcher:
    return [*TORCHRUN, *FLAGS], {"SAVE_EVERY": str(save_every)}


def under_ddpl(copy_every: float) -> Launcher:
    own = ["--run-dir=run", "--warm-restart", f"--copy-every={copy_every * 1e3:.0f}ms"]
    return [DDPL, "run", *own, *FLAGS], {"PYTHON_EXEC": sys.executable}


def steps_of(home: Path) -> list[tuple[int, float]]:
    lines = (home / "steps-0").read_text().split("\n")[:-1] if (home / "steps-0").exists() else []
    return [(int(step), float(at)) for step, at in map(str.split, lines)]


def step_and_pauses() -> tuple[float, float, float]:
    """In seconds: a step with nothing in its way, torch.save's pause, and ddpl's."""
    with running(under_torchrun(50)) as (home, _):
        wait_for("steps", lambda: time.sleep(1) or len(steps_of(home)) > 300)  # type: ignore[func-returns-value]
        gaps = [
            after[1] - before[1] for before, after in itertools.pairwise(steps_of(home)) if before[0] % 50
        ]
        theirs = statistics.median(map(float, (home / "pauses").read_text().split()))
    with running(under_ddpl(0.5)) as (home, [agent]):
        wait_for("steps", lambda: time.sleep(1) or len(steps_of(home)) > 300)  # type: ignore[func-returns-value]
        os.kill(agent, signal.SIGUSR1)
        wait_for("the stop", lambda: not is_alive(agent))
        saves = json.loads(run(2, DDPL, "status", "--json", home / "run"))["memory_saves"]
    return statistics.mean(gaps), theirs, saves["pause_seconds"] / saves["copies"]


def living_worker(home: Path, rank: int) -> int | None:
    path = home / f"pid-{rank}"
    pid = int(path.read_text() or 0) if path.exists() else 0
    return pid if pid and is_alive(pid) else None


def steps_kept(launcher: Launcher, crashes: list[tuple[float, int]], seconds: float) -> int:
    with running(launcher) as (home, [pid]):
        start = time.time()
        for at, rank in crashes:
            time.sleep(max(0, start + at - time.time()))
            os.kill(wait_for("a worker", partial(living_worker, home, rank)), signal.SIGKILL)
        time.sleep(max(0, start + seconds - time.time()))
        if not is_alive(pid):
            sys.exit(f"{launcher[0][0]} has ended")
        return steps_of(home)[-1][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--crashes", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    build()
    chance, seconds = random.Random(arguments.seed), arguments.seconds
    # Both sides have the time to come back from the last.
    crashes = sorted((chance.uniform(0, seconds - 20), chance.randrange(2)) for _ in range(arguments.crashes))
    step, *pauses = step_and_pauses()
    # Young's interval, which makes the sum of pauses and lost work least.
    theirs, ours = (math.sqrt(2 * pause * seconds / len(crashes)) for pause in pauses)
    print(f"A step takes {step * 1e3:.1f} ms. Crashes come at {[round(at) for at, _ in crashes]} s.\n")
    print("| Launcher | Pause | Between saves | Time in kept steps |\n|---|---|---|---|")
    for name, launcher, pause, interval in [
        ("ddpl", under_ddpl(ours), pauses[1], ours),
        ("torchrun", under_torchrun(round(theirs / step)), pauses[0], theirs),
    ]:
        share = steps_kept(launcher, crashes, seconds) * step / seconds
        print(f"| {name} | {pause * 1e3:.0f} ms | {interval:.1f} s | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
