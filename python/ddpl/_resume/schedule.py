"""Who says when to save: ddpl, a clock in a script that ddpl did not start, or `ddpl verify`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import ddpl

from .._channel import channel
from .._trial import Trial, trial
from .ranks import Ranks
from .sources import cut_loaders

SAVE_EVERY_S = 600.0
_LOOK_EVERY_S = 5.0
Fingerprints = Callable[[], list[dict[str, Any]]]


class Schedule:
    """ddpl's own."""

    allows_memory = True

    def is_due(self, step: int, fingerprints: Fingerprints) -> bool:
        return ddpl.checkpoint_due(step)

    def saved(self, step: int, failure: OSError | None) -> None:
        """Raises `SystemExit` if the job stops."""
        ddpl.checkpoint_done(step, error=failure)

    def set_replaying(self, is_replaying: bool) -> None:
        pass


class Timer(Schedule):
    """Rank 0's clock decides. It also says at which step all ranks look again, so most steps cost nothing."""

    allows_memory = False

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._steps_left, self._interval = ranks, 1, 1
        self._saved_at = self._looked_at = time.monotonic()

    def is_due(self, step: int, fingerprints: Fingerprints) -> bool:
        self._steps_left -= 1
        if self._steps_left > 0:
            return False
        now = time.monotonic()
        fitting = self._interval * min(_LOOK_EVERY_S, SAVE_EVERY_S) / max(now - self._looked_at, 1e-9)
        interval = max(1, min(int(fitting), 2 * self._interval))
        is_due, self._interval = self._ranks.of_first((now - self._saved_at >= SAVE_EVERY_S, interval))
        self._steps_left, self._looked_at = self._interval, now
        return is_due

    def saved(self, step: int, failure: OSError | None) -> None:
        if failure:
            self._ranks.say(f"step {step} could not be saved, and training goes on: {failure}")
        self._saved_at = time.monotonic()


class TrialSchedule(Schedule):
    allows_memory = False

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        cut_loaders(trial.batches_in_an_epoch)

    def is_due(self, step: int, fingerprints: Fingerprints) -> bool:
        self._trial.record(step + channel.offset, fingerprints())
        return super().is_due(step, fingerprints)

    def set_replaying(self, is_replaying: bool) -> None:
        self._trial.is_replaying = is_replaying


def schedule_for(ranks: Ranks) -> Schedule:
    if channel.join_saves():
        return TrialSchedule(trial) if trial else Schedule()
    if "DDPL_SOCKET" in os.environ:
        raise RuntimeError("call ddpl.resume in the process that ddpl started, and not in a child of it")
    return Timer(ranks)
