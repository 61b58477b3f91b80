"""Trains under DDP and knows nothing of ddpl. Its flags give it the faults that ddpl should find."""

import argparse
import itertools
import random
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--slower", type=float, default=1, help="rank 1's work, beside the others'")
parser.add_argument("--sleeps", action="store_true", help="in place of computing, as if on a GPU")
parser.add_argument("--slow-data", choices=["decoding", "disk"])
parser.add_argument("--loader-workers", type=int, default=0)
parser.add_argument("--leak", type=int, default=0, help="MiB in each step")
parser.add_argument("--evaluations", type=int, help="their seed")
flags = parser.parse_args()
MATRIX = torch.ones(400, 400)


def compute(units):
    for _ in range(round(units)):
        MATRIX @ MATRIX


class Data:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        if flags.slow_data == "decoding":
            compute(5)
        elif flags.slow_data == "disk":
            time.sleep(0.015)
        return torch.rand(32)


dist.init_process_group("gloo")
rank, leaked = dist.get_rank(), []
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(Data(), 4, num_workers=flags.loader_workers)
work, chance = flags.slower if rank == 1 else 1, random.Random(f"{flags.evaluations} {rank}")
for step, batch in enumerate(itertools.islice(loader, flags.steps)):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    time.sleep(0.025 * work) if flags.sleeps else compute(20 * work)
    loss.backward()
    optimizer.step()
    leaked.append(torch.ones(flags.leak << 18))
    # Rank 0 always has the longest.
    if flags.evaluations is not None and step % (10 + flags.evaluations) == 0:
        compute(chance.uniform(200, 500) if rank == 0 else chance.uniform(0, 100))
        dist.barrier()
# A thread of Gloo's that is still tidying up when Python ends aborts the process.
time.sleep(0.2)
dist.destroy_process_group()
