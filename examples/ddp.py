"""DDP with mixed precision, which resumes in the middle of an epoch to the same bits.

srun ddpl run examples/ddp.py --epochs 20
"""

import argparse
import os

import ddpl
import torch
import torch.distributed as dist
from common import Batches, dataset, network
from torch import nn
from torch.utils.data import DataLoader


def main(epochs: int) -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")

    torch.manual_seed(0)
    data, net = dataset(), network().to(device)
    optimizer = torch.optim.AdamW(net.parameters())
    scaler = torch.amp.GradScaler(device.type)

    checkpoints, step = ddpl.Checkpoints(), 0
    if path := checkpoints.newest():
        saved = torch.load(path, map_location=device)
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        scaler.load_state_dict(saved["scaler"])
        step = saved["step"]

    def save() -> None:
        if dist.get_rank() == 0:
            state = {
                "net": net.state_dict(),
                "optimizer": optimizer.state_dict(),
                "scaler": scaler.state_dict(),
            }
            with checkpoints.write(step) as path:
                torch.save({**state, "step": step}, path)

    # Without this option DDP regroups the gradients after its first step, and sums in another order.
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    batches = Batches(len(data), epochs, steps_done=lambda: step)
    ddpl.begin(step, batches.total_steps)
    for images, labels in DataLoader(data, batch_sampler=batches, num_workers=1):
        step += 1
        # Dropout then depends on the step, so no generator needs saving.
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        with torch.autocast(device.type, torch.float16):
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

        if step % 10 == 0:
            ddpl.log(step, loss=loss)
        if ddpl.checkpoint_due(step):  # true on every rank at the same step
            save()
            ddpl.checkpoint_done(step)  # exits here if the job is stopping
    save()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args().epochs)
