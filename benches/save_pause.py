"""How long a save holds up a script: `ddpl.resume` beside torch.save, async_save and a plain copy.

ddpl run --run-dir DIR --checkpoint-every 3s benches/save_pause.py MEGABYTES
"""

import os
import shutil
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import ddpl
import torch
from ddpl._channel import channel
from torch import nn
from torch.distributed.checkpoint.state_dict_saver import async_save

ROUNDS, TENSORS = 5, 100
MATRIX = torch.ones(700, 700)
# The pause, and the steps that were taken until the save was on the disk.
Save = tuple[float, list[float]]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def step() -> float:
    return timed(lambda: MATRIX @ MATRIX)


def bytes_in_use() -> int:
    """By the whole machine, so that the agent's count too."""
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(lines[name].split()[0]) for name in ["AnonPages", "Shmem"]) * 1024


def ddpl_saves(model: nn.Module) -> tuple[list[Save], int]:
    """Also the most memory that was added."""
    run, saves, before, most = ddpl.resume(model=model), list[Save](), bytes_in_use(), 0
    confirm, saved_step, ended = channel.confirm_save, [0], time.perf_counter()

    def note_save(step: int, error: str | None) -> bool:
        saved_step[0] = step
        return confirm(step, error)

    channel.confirm_save = note_save  # type: ignore[method-assign]
    for index in run.steps(10**9):
        if index and index == saved_step[0]:
            saves.append((time.perf_counter() - ended, []))
        is_writing = saves and not (ddpl.run_dir() / f"checkpoints/step-{saved_step[0]}").exists()
        most = max(most, bytes_in_use() - before)
        if is_writing:
            saves[-1][1].append(step())
        if len(saves) > ROUNDS and (not is_writing or "--no-peers" in sys.argv):
            return saves, most
        if not is_writing:
            step()
        ended = time.perf_counter()
    raise AssertionError


def synced_save(model: nn.Module) -> Save:
    def save() -> None:
        with (ddpl.run_dir() / "peer.pt").open("wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    pause = timed(save)
    (ddpl.run_dir() / "peer.pt").unlink()
    return pause, []


def background_save(model: nn.Module) -> Save:
    start, steps = time.perf_counter(), []
    future = async_save(model.state_dict(), checkpoint_id=ddpl.run_dir() / "peer", no_dist=True)
    pause = time.perf_counter() - start
    while not future.done():  # type: ignore[union-attr]
        steps.append(step())
    shutil.rmtree(ddpl.run_dir() / "peer")
    return pause, steps


def plain_copies(model: nn.Module) -> list[Save]:
    pairs = [(it.clone(), it) for it in model.buffers()]
    return [(timed(lambda: [to.copy_(it) for to, it in pairs]), []) for _ in range(ROUNDS)]


def main() -> None:
    warnings.simplefilter("ignore")
    size, model = int(sys.argv[1]) * 10**6, nn.Module()
    for index in range(TENSORS):
        model.register_buffer(f"part{index}", torch.rand(size // TENSORS // 4))
    usual = statistics.median(step() for _ in range(200))
    [first, *ours], added = ddpl_saves(model)
    print(f"ddpl's first pause was {first[0] * 1e3:.0f} ms. It added {added / size:.2f} copies of the state.")
    if "--no-peers" in sys.argv:
        return
    rows = {
        "ddpl": ours,
        "torch.save and sync": [synced_save(model) for _ in range(ROUNDS)],
        "async_save": [background_save(model) for _ in range(ROUNDS)],
        "a plain copy": plain_copies(model),
    }
    print("| Save | Pause | Beside ddpl's | Write | Steps meanwhile |\n|---|---|---|---|---|")
    for name, saves in rows.items():
        pause, own = (statistics.median(pause for pause, _ in it) for it in (saves, ours))
        steps = [step for _, steps in saves for step in steps]
        meanwhile = f"{sum(steps) / ROUNDS:.2f} s | {statistics.mean(steps) / usual:.2f}x" if steps else " | "
        print(f"| {name} | {pause * 1e3:.0f} ms | {pause / own:.2f}x | {meanwhile} |")


if __name__ == "__main__":
    main()
