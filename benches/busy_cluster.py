"""How long a training waits on a busy cluster, with a fixed request and with --time-min.

Each seed gets two real Slurm clusters of three nodes, with the same jobs of another user in both.
It needs root and what tests/slurm/lab needs, and takes about an hour, nearly all of it idle.
"""

import argparse
import json
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness import DDPL, HERE, build

LAB = HERE.parent / "tests/slurm/lab"
SCHEDULER = "SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=2,bf_resolution=5"
NODES = 3
# In minutes. Everybody's limit is at most this, and the training needs three runs of it.
LIMIT, WORK = 8, 15
# The share of the cluster that the other user asks for, and how many minutes of that wait at the start.
LOAD, BACKLOG = 0.7, 10
WIDTHS = [1, 1, 2, 3]
SHORTEST, LONGEST = 20, 360
GIVE_UP_SECONDS = 3 * 3600


class OtherJob(NamedTuple):
    arrives: float
    nodes: int
    seconds: int
    limit: int


class Outcome(NamedTuple):
    queued: float
    finished_after: float
    runs: int
    weights: str
    # How long each of the other user's jobs waited, in their order.
    others: list[int]


def other_jobs(seed: int) -> Iterator[OtherJob]:
    """They arrive at random, last a log-uniform time, and ask for one to three times that."""
    chance, now = random.Random(seed), -60.0 * BACKLOG
    mean_seconds = (LONGEST - SHORTEST) / math.log(LONGEST / SHORTEST)
    rate = LOAD * NODES / (statistics.mean(WIDTHS) * mean_seconds)
    while True:
        now += chance.expovariate(rate)
        seconds = round(SHORTEST * (LONGEST / SHORTEST) ** chance.random())
        limit = min(LIMIT, math.ceil(seconds * chance.uniform(1, 3) / 60))
        yield OtherJob(max(0, now), chance.choice(WIDTHS), seconds, limit)


def measure(ddpl: Path, seed: int, options: list[str]) -> Outcome:
    name = f"busy{os.getpid()}_{seed}_{len(options)}"
    home = Path(f"/tmp/slurm-{name}/home")
    env = os.environ | {"SLURMLAB_NAME": name, "SLURMLAB_CONF": SCHEDULER, "SLURM_TIME_FORMAT": "%s"}
    env |= {"PYTHON_EXEC": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def call(user: str, *words: object) -> str:
        command = [str(LAB), "exec", *map(str, words)]
        own = env | {"SLURMLAB_USER": user}
        done = subprocess.run(command, env=own, cwd=home, capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            sys.exit(f"{words} failed:\n{done.stderr}")
        return done.stdout

    def submit(job: OtherJob) -> None:
        size = [f"--nodes={job.nodes}", f"--time={job.limit}", "--exclusive", "--output=/dev/null"]
        call("alice", "sbatch", *size, f"--wrap=sleep {job.seconds}")

    def waits_of_others() -> list[int]:
        """Those that still wait are left out, with all that came after them."""
        fields = ["--allocations", "--noheader", "--parsable2", "--format=Submit,Start"]
        rows = call("root", "sacct", "--user=alice", f"--starttime=now-{GIVE_UP_SECONDS}", *fields).split()
        waits = []
        for submitted, started in (row.split("|") for row in rows):
            if not started.isdigit():
                break
            waits.append(int(started) - int(submitted))
        return waits

    subprocess.run([LAB, "up"], env=env, check=True)
    try:
        shutil.copy(ddpl, home / "ddpl")
        jobs = other_jobs(seed)
        while (job := next(jobs)).arrives == 0:
            submit(job)
        request = ["--name=it", "--exclusive", f"--time={LIMIT}", *options]
        call("root", "./ddpl", "submit", *request, "--", "run", HERE / "torch_paced.py", 60 * WORK)
        start, weights = time.time(), home / "ddpl-runs/it/weights"
        while not weights.exists():
            if time.time() > start + GIVE_UP_SECONDS:
                sys.exit(call("root", "./ddpl", "status", "it"))
            if time.time() < start + job.arrives:
                time.sleep(0.2)
            else:
                submit(job)
                job = next(jobs)
        status = json.loads(call("root", "./ddpl", "status", "--json", "it"))
        took = time.time() - start
        return Outcome(
            status["queued_seconds"], took, len(status["runs"]), weights.read_text(), waits_of_others()
        )
    finally:
        subprocess.run([LAB, "down"], env=env, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--binary", type=Path, help="use this ddpl, and build none")
    arguments = parser.parse_args()
    if not arguments.binary:
        build()
    seeds = arguments.seeds
    with ThreadPoolExecutor(2 * len(seeds)) as pool:
        started = [
            [pool.submit(measure, arguments.binary or DDPL, seed, own) for own in ([], ["--time-min=1"])]
            for seed in seeds
        ]
        print("Each cell has the fixed request's figure, and then that with --time-min.\n")
        print("| Seed | In the queue | Until finished | Runs | The other user's mean wait |")
        print("|---|---|---|---|---|")
        pairs = []
        for seed, futures in zip(seeds, started, strict=True):
            pairs.append(pair := [future.result() for future in futures])
            # The same jobs on both sides.
            count = min(len(side.others) for side in pair)
            cells = [
                [f"{side.queued:.0f} s" for side in pair],
                [f"{side.finished_after:.0f} s" for side in pair],
                [str(side.runs) for side in pair],
                [f"{statistics.mean(side.others[:count]):.0f} s" for side in pair],
            ]
            print(f"| {seed} | {' | '.join(', '.join(cell) for cell in cells)} ({count} jobs) |", flush=True)
    fixed, with_gaps = (sum(side.queued for side in sides) for sides in zip(*pairs, strict=True))
    print(f"\nWith --time-min, it waited {with_gaps / fixed:.2f} times as long in all.")
    if len({side.weights for pair in pairs for side in pair}) > 1:
        sys.exit("the weights differ")
    print("All ended with the same weights.")


if __name__ == "__main__":
    main()
