"""Checkpoints that all ranks take at the same step, whenever the job needs one.

    run = ddpl.resume(model=model, optimizer=optimizer)
    for epoch in run.epochs(90):
        for images, labels in run.batches(loader):
            ...

A script that saves by itself asks `checkpoint_due` after each step. In a script that `ddpl run` did
not start, that is never true and nothing is logged.
"""

import sys

# Even a Python that could parse none of the other files gets this far.
if sys.hexversion < 0x03090000:
    raise SystemExit("ddpl needs Python 3.9 or later, and this is " + sys.version.split()[0] + ".")

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Optional, SupportsFloat, SupportsIndex, TypeVar, Union

from . import _kept, _logged
from ._channel import channel
from ._channel import count as _count
from ._checkpoints import Checkpoints
from ._files import rank, run_dir
from ._trial import trial

if TYPE_CHECKING:
    from ._resume.run import Run

__all__ = [
    "Checkpoints",
    "batches",
    "begin",
    "checkpoint_done",
    "checkpoint_due",
    "load_weights",
    "log",
    "phase",
    "resume",
    "run_dir",
    "steps",
]

_T = TypeVar("_T")
_ERROR_CHARACTERS = 2000
_listeners: list[Callable[[dict[str, object]], None]] = []


def _need_torch() -> None:
    import torch

    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 1):
        raise SystemExit(f"ddpl.resume needs PyTorch 2.1 or later, and this is {torch.__version__}.")


def resume(**objects: Any) -> "Run":
    """Loads the newest whole checkpoint into the objects, and gives the loops that save them.

    Each has `state_dict` and `load_state_dict`, or is a random generator. `None` is skipped. Whatever
    else training changes in the script's variables is saved too.
    """
    _need_torch()
    from ._resume.run import Run

    return Run(objects, sys._getframe(1))


def batches(loader: Iterable[_T]) -> Iterable[_T]:
    """`run.batches`, for a function that `run.epochs` calls. Outside an epoch, it is the loader itself."""
    _need_torch()
    from ._resume.run import batches_of_this_epoch

    return batches_of_this_epoch(loader)


def steps(*bounds: Optional[int]) -> Iterable[int]:
    """`run.steps`, for a function that `run.epochs` calls. Outside an epoch, it only counts."""
    _need_torch()
    from ._resume.run import steps_of_this_epoch

    return steps_of_this_epoch(bounds)


def load_weights(path: "Union[str, os.PathLike[str]]", name: str = "model") -> dict[str, Any]:
    """The state dict of the object that `resume` was given as `name`, whole and on the CPU.

    `path` is a checkpoint, or a run directory, of which the newest whole one is taken.
    """
    _need_torch()
    from ._resume import weights

    return weights.load_weights(Path(path), name)


def begin(step: SupportsIndex = 0, total: Optional[SupportsIndex] = None) -> None:
    """Says that work goes on after `step`, up to `total`.

    Optional. It gives the time left, and spares a job a stop at its very last step.
    """
    channel.begin(_count(step), None if total is None else _count(total))


def checkpoint_due(step: SupportsIndex) -> bool:
    """Reports that `step` is finished, and says whether to save now.

    Every rank must report the same rising steps, and then all get the same answers.
    """
    return channel.report_step(_count(step))


def checkpoint_done(step: SupportsIndex, *, error: Union[BaseException, str, None] = None) -> None:
    """Waits until every rank has saved `step`. If the job is stopping, raises `SystemExit(0)`.

    Every rank calls it, even one that has nothing to write. After a save that ddpl did not ask for,
    it does nothing. With `error`, ddpl reports that the save has failed, and the job goes on.
    """
    is_stopping = channel.confirm_save(
        _count(step), None if error is None else str(error)[:_ERROR_CHARACTERS]
    )
    if is_stopping:
        raise SystemExit(0)


def log(
    __step: SupportsIndex,
    __values: Optional[Mapping[str, Union[SupportsFloat, str]]] = None,
    **more: Union[SupportsFloat, str],
) -> None:
    """Adds rank 0's values to metrics.jsonl and to TensorBoard. On other ranks it does nothing."""
    # Python 3.6 and 3.7 could not parse the mark of positional arguments.
    step, values = __step, __values
    if rank() == 0:
        plain = _logged.plain({**(values or {}), **more})
        for line in _logged.lines(plain):
            channel.tell({"type": "log", "step": _count(step) + channel.offset, "values": line})
        if isinstance(score := plain.get(_kept.BEST or ""), (int, float)):
            channel.unreported_score = score
            if channel.on_score:
                channel.on_score()
        if trial and not trial.is_replaying:
            entries = ({"kind": "logged", "name": name, "value": value} for name, value in plain.items())
            trial.record(_count(step) + channel.offset, entries)
        for listener in _listeners:
            listener({**plain, "step": _count(step) + channel.offset})


_phases: list[dict[str, object]] = [{"type": "phase", "name": None}]


@contextmanager
def phase(name: str, seconds: Optional[float] = None) -> Iterator[None]:
    """Marks a long stretch without steps, such as an evaluation, which is no hang for `seconds` (an hour)."""
    allowance = None if seconds is None else math.ceil(min(max(seconds, 0), 2**32 - 1))
    _phases.append({"type": "phase", "name": str(name)[: _logged.NAME_CHARACTERS], "seconds": allowance})
    try:
        channel.tell(_phases[-1])
        yield
    finally:
        _phases.pop()
        channel.tell(_phases[-1])
