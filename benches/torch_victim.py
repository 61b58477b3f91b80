"""Trains net A under DDP until it is killed, and leaves a file after its first step.

Usage: torch_victim.py [--handle-term] [--loader-child]
"""

import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from models import BATCH, WORKLOADS, net_a
from torch import nn
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    if "--handle-term" in sys.argv:
        # As in a script that notes the signal, to save after its step.
        signal.signal(signal.SIGTERM, lambda *_: None)
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's store outlives a restart, with the dead workers' addresses in it.
    store, rank, ranks = next(rendezvous("env://"))
    dist.init_process_group("gloo", store=PrefixStore(attempt, store), rank=rank, world_size=ranks)
    data = TensorDataset(*WORKLOADS["net A"].load())
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=int("--loader-child" in sys.argv))
    model = nn.parallel.DistributedDataParallel(net_a())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step, (images, labels) in enumerate(itertools.chain.from_iterable(itertools.repeat(loader))):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels).backward()
        optimizer.step()
        if step == 0:
            note = json.dumps({"pid": os.getpid(), "time": time.time()})
            Path(f"attempt-{attempt}-rank-{rank}").write_text(f"{note}\n")


if __name__ == "__main__":
    main()
