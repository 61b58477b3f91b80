"""Gloo's side of the all-reduce benchmark. Usage: torchrun ... torch_all_reduce.py BYTES REPEATS"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist


def main(size: int, repeats: int) -> None:
    dist.init_process_group("gloo")
    values = torch.empty(size // 4)
    seconds = []
    for _ in range(repeats):
        values.fill_(1.0)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(values)
        seconds.append(time.perf_counter() - start)
    assert bool((values == dist.get_world_size()).all())
    if dist.get_rank() == 0:
        print("result", statistics.median(seconds))
    dist.barrier()
    # Gloo's threads can abort the interpreter while it shuts down.
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
