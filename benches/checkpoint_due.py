"""Times asking whether to save. Usage: ddpl run --nproc-per-node 2 checkpoint_due.py ddpl|gloo

Without ddpl, ranks agree on a stop by summing a flag at every step.
"""

import os
import statistics
import sys
import time

import ddpl
import torch
import torch.distributed as dist

STEPS = 5000


def main(how: str) -> None:
    dist.init_process_group("gloo")
    flag, seconds = torch.zeros(1), []
    for step in range(STEPS):
        start = time.perf_counter()
        if how == "ddpl":
            ddpl.checkpoint_due(step)
        else:
            dist.all_reduce(flag)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print("result", statistics.median(seconds))
    dist.barrier()
    # Gloo's threads can abort the interpreter while it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
