"""What the loops of `ddpl.resume` add to a step, to a save and to a resume late in an epoch.

ddpl run benches/resume.py
"""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import ddpl
import torch
from ddpl._resume.askers import Askers
from ddpl._resume.encoding import Encoder
from ddpl._resume.passes import open_pass
from ddpl._resume.schedule import Schedule
from ddpl._resume.scopes import Place
from ddpl._resume.state import TrainingState
from torch.utils.data import DataLoader, Dataset

STEP_S, BATCH, SAMPLES, ROUNDS = 0.01, 64, 1_000_000, 7
AROUND: dict[str, Callable[[Iterable[int]], Iterable[object]]] = {
    "enumerate": enumerate,
    "enumerate around a generator": lambda loop: enumerate(it for it in loop),
}


class Indices(Dataset[int]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        return index


def seconds_between_steps(items: Iterable[object], optimizer: torch.optim.Optimizer) -> float:
    """The mean, so that nothing rare is hidden. Each step keeps the core busy, as a real one would."""
    gaps, ended = [], None
    for _ in items:
        start = time.perf_counter()
        optimizer.step()
        if ended:
            gaps.append(time.perf_counter() - ended)
        while (ended := time.perf_counter()) < start + STEP_S:
            pass
    return statistics.mean(gaps)


def seconds_to_first_batch(batches_done: int) -> float:
    """Only the loader's part of a resume: reading the checkpoint costs the same at any position."""
    loader, start = DataLoader(Indices(SAMPLES), BATCH, shuffle=True), time.perf_counter()
    next(
        open_pass(
            loader, 0, 1, print, {"batches": batches_done, "samples_of_all_ranks": batches_done * BATCH}
        )
    )
    return time.perf_counter() - start


def milliseconds_to_find_changes(around: Callable[[Iterable[int]], Iterable[object]]) -> float:
    """For a model of 1,000 tensors under Adam, with a few variables beside it."""
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(500)))
    optimizer, losses, times = torch.optim.Adam(model.parameters()), list[float](), list[float]()
    collect = TrainingState.collect

    def timed(self: TrainingState, position: dict[str, Any], place: Place) -> dict[str, Any]:
        start = time.perf_counter()
        Encoder().encode(self.variables.changes(*place, self.updates.spent()).entries, "")
        times.append(time.perf_counter() - start + counting.pop())
        return collect(self, position, place)

    def counts(self: Askers, *arguments: Any) -> list[int]:
        start, found = time.perf_counter(), count(self, *arguments)
        counting.append(time.perf_counter() - start)
        return found

    count, counting = Askers.counts, list[float]()
    with (
        mock.patch.object(TrainingState, "collect", timed),
        mock.patch.object(Askers, "counts", counts),
        mock.patch.object(Schedule, "is_due", return_value=True),
    ):
        for _ in around(ddpl.resume(model=model, optimizer=optimizer).steps(2 * ROUNDS)):
            optimizer.zero_grad()
            (loss := model(torch.ones(16)).sum()).backward()
            optimizer.step()
            losses.append(loss.item())
    return statistics.median(times) * 1e3


def main() -> None:
    ours, plain = (torch.optim.SGD([torch.ones(1)]) for _ in range(2))
    run = ddpl.resume(optimizer=ours)
    for name, workers in [("run.steps", None), ("run.batches, 0 workers", 0), ("run.batches, 1 worker", 1)]:
        added = []
        for _ in range(ROUNDS):
            loader = DataLoader(Indices(200 * BATCH), BATCH, shuffle=True, num_workers=workers or 0)
            loops = (run.steps(200), range(200)) if workers is None else (run.batches(loader), loader)
            added.append(seconds_between_steps(loops[0], ours) - seconds_between_steps(loops[1], plain))
        median = statistics.median(added)
        print(f"{name} adds {median * 1e6:.0f} µs, or {median / STEP_S:.2%} of a step of 10 ms")
    for name, around in AROUND.items():
        print(f"finding the changed state takes {milliseconds_to_find_changes(around):.1f} ms with {name}")
    pairs = [(seconds_to_first_batch(1), seconds_to_first_batch(SAMPLES // BATCH - 1)) for _ in range(ROUNDS)]
    early, late = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"a resume takes {early * 1e3:.0f} ms early in an epoch and {late * 1e3:.0f} ms late:"
        f" {late / early:.2f}x"
    )


if __name__ == "__main__":
    main()
