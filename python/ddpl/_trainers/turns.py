"""Under `--auto-resume`: several trainings in turn, in one series of checkpoints and one count of steps."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from .. import _names
from .._channel import channel
from .._checkpoints import Checkpoints
from .._files import PARTIAL_PREFIX, link_or_copy, rank, remove, run_dir, sync


class Turn:
    """One call of `fit` or `train`. Outside `--auto-resume`, each is the first."""

    def __init__(self, checkpoints: Checkpoints, number: int = 0, steps_before: int = 0) -> None:
        self.checkpoints, self.number, self.steps_before = checkpoints, number, steps_before
        # Where it has ended, once it has.
        self.last_step = 0
        self._is_past = False

    def _kept(self) -> Path:
        return run_dir() / "loops" / f"trainer-{self.number}{self.checkpoints.suffix}"

    def start(self) -> Path | None:
        """The checkpoint to go on from."""
        self._is_past = _names.exists(self._kept())
        if self._is_past:
            return self._kept()
        newest = self.checkpoints.newest()
        step = newest and re.match("step-([0-9]+)", newest.name)
        return newest if step and int(step[1]) > self.steps_before else None

    def step_of_job(self, step: int) -> int:
        if self._is_past:
            raise RuntimeError(
                "this training had ended, and a later one has begun. To make it longer, start afresh in"
                " another run directory"
            )
        return self.steps_before + step

    def next(self, checkpoints: Checkpoints) -> Turn:
        """Sets this one's last checkpoint apart, where the next one's saves do not prune it."""
        steps = self.steps_before + self.last_step
        last = self.checkpoints.directory / f"step-{steps}{self.checkpoints.suffix}"
        if rank() == 0 and not self._is_past and _names.exists(last):
            partial = last.with_name(f"{PARTIAL_PREFIX}trainer")
            remove(partial)
            if last.is_dir():
                shutil.copytree(last, partial, copy_function=link_or_copy)
            else:
                link_or_copy(last, partial)
            _names.make_directories(self._kept().parent)
            sync(partial.replace(self._kept()).parent)
        channel.offset = steps
        return Turn(checkpoints, self.number + 1, steps)


_last: Turn | None = None


def next_turn(suffix: str) -> Turn:
    global _last
    checkpoints = Checkpoints(suffix=suffix)
    _last = _last.next(checkpoints) if _last else Turn(checkpoints)
    return _last
