"""A user's script for gpu.py: DDP with NCCL and `ddpl.resume`, in one of several ways."""

import argparse
import hashlib
import os
import time
from collections.abc import Callable

import ddpl
import torch
import torch.distributed as dist
from gpu import SCRIPT_WAYS
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STOP_AT = 21


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """Its warm-up steps come before `ddpl.resume`, which must load into the tensors that the graph holds."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def train(way: str, device: torch.device) -> None:
    on_gpu, is_graph = device.type == "cuda", way == "a CUDA graph"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(128 * dist.get_world_size(), 64))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=1, pin_memory=on_gpu)
    bare = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 64)).to(device)
    model: Callable[[torch.Tensor], torch.Tensor] = (
        bare if is_graph else nn.parallel.DistributedDataParallel(bare)
    )
    if way == "torch.compile":
        model = torch.compile(model, backend="inductor" if on_gpu else "aot_eager")
    optimizer = torch.optim.Adam(bare.parameters(), fused=way == "fused Adam", capturable=is_graph and on_gpu)
    scaler, inputs = (
        torch.amp.GradScaler(device.type, enabled=way == "autocast"),
        torch.zeros(8, 64, device=device),
    )

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=way == "autocast"):
            loss = (model(inputs) - inputs).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    take_step = as_graph(step) if is_graph and on_gpu else step
    run = ddpl.resume(model=model, optimizer=optimizer, scaler=scaler)
    for _ in run.epochs(4):
        for (batch,) in run.batches(loader):
            inputs.copy_(batch)
            take_step()
            if run.step == STOP_AT:
                (ddpl.run_dir() / "may-stop").touch()
                time.sleep(1)
    digest = hashlib.sha256(repr([it.tolist() for it in bare.parameters()]).encode())
    (ddpl.run_dir() / f"weights-{dist.get_rank()}").write_text(digest.hexdigest())


def keep_busy(device: torch.device, size: int, seconds: float) -> None:
    """Prints how long a step takes, of those that are no save."""
    model = nn.ParameterList([torch.randn(size, size, device=device)])
    optimizer, times, inputs = torch.optim.SGD(model.parameters()), [], torch.ones(8, size, device=device)
    end = time.monotonic() + seconds
    for _ in ddpl.resume(model=model, optimizer=optimizer).steps():
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := (inputs @ model[0]).square().mean()).backward()
        optimizer.step()
        loss.item()
        times.append(time.perf_counter() - start)
        if time.monotonic() > end:
            break
    print("seconds a step:", sorted(times)[len(times) // 2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=[*SCRIPT_WAYS, "busy"])
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--tiny", action="store_true", help="stay on the CPU")
    arguments = parser.parse_args()
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    device = torch.device("cpu") if arguments.tiny else torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if not arguments.tiny:
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if arguments.tiny else "nccl")
    if arguments.way == "busy":
        keep_busy(device, arguments.size, arguments.seconds)
    else:
        train(arguments.way, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
