"""Usage: saver.py NOTES [--shards] [--exit CODE]. Steps, logs and saves until NOTES/end exists.

It tells the test what it does in NOTES, which is on the local disk and so works in a stall.
"""

import argparse
import os
import pickle
import sys
import time
from pathlib import Path

import ddpl

parser = argparse.ArgumentParser()
parser.add_argument("notes", type=Path)
parser.add_argument("--shards", action="store_true", help="every rank writes its part of a directory")
parser.add_argument("--directory")
parser.add_argument("--exit", type=int, default=0)
parser.add_argument("--resume", type=Path)
options = parser.parse_args()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

checkpoints = ddpl.Checkpoints(options.directory)
newest = options.resume or checkpoints.newest()
step = int(newest.stem.removeprefix("step-")) if newest and newest.exists() else 0
assert not (step and options.shards) or len(os.listdir(newest)) == size
ddpl.begin(step)
with (options.notes / f"starts-{rank}").open("a") as starts:
    print(step, os.getpid(), file=starts)

while not (options.notes / "end").exists():
    step += 1
    time.sleep(0.2)
    print("step", step)
    ddpl.log(step, loss=1 / step)
    if ddpl.checkpoint_due(step):
        error = None
        try:
            if options.shards or rank == 0:
                with checkpoints.write(step) as path:
                    if options.shards:
                        path.mkdir()
                    (path / f"rank-{rank}" if options.shards else path).write_bytes(pickle.dumps(step))
        except OSError as failure:
            error = failure
        ddpl.checkpoint_done(step, error=error)
ddpl.log(step + 1, final=1)
(options.notes / f"ended-{rank}").touch()
sys.exit(options.exit)
