"""What all calls of `ddpl.resume` in a process share: one series of checkpoints, and one count of steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ddpl

from .. import _kept
from .._channel import channel
from .._files import run_dir
from . import checkpoint
from .first_seeds import keep_first_seeds
from .memory import MemorySaves
from .moved_paths import spellings_of
from .ranks import Ranks
from .replay import Replay, Saved, keep_loop
from .schedule import Timer, schedule_for
from .sources import take_over_loaders

_sessions: dict[Path, Session] = {}


def session_here(gpu: int | None) -> Session:
    directory = run_dir()
    # At a prompt, a second call is a cell that has been run again.
    if directory not in _sessions or hasattr(sys, "ps1"):
        _sessions[directory] = Session(directory, gpu)
    return _sessions[directory]


def loops_in_an_epoch() -> Any:
    """Those whose `run.epochs` is under way, if there are any."""
    session = _sessions.get(run_dir())
    return session and session.in_an_epoch


class Session:
    def __init__(self, run_dir: Path, gpu: int | None) -> None:
        self.ranks, self._directory = Ranks(), run_dir / "checkpoints"
        # Before any generator is restored. A script that sets none has another in each run.
        self.seed = torch.initial_seed()
        self.schedule = schedule_for(self.ranks)
        has_memory = self.schedule.allows_memory and MemorySaves.are_offered(run_dir, self.ranks)
        self._memory = MemorySaves(self.ranks) if has_memory else None
        take_over_loaders(self.ranks)
        keep_first_seeds(self.ranks)
        self.spellings = spellings_of(run_dir)
        self.calls = self.outermost_loops = 0
        # The loops, of one call, whose outermost one is under way.
        self.busy: object = None
        self.in_an_epoch: object = None
        # The loop whose end the newest checkpoint holds, its call, and whether that call needs it.
        self._finished: tuple[int, int, bool] | None = None
        newest = self._newest(gpu)
        self.replay = newest and Replay(newest, run_dir, self.ranks)
        self.schedule.set_replaying(bool(newest))
        self.step = newest.steps_of_all_calls if newest else 0
        ddpl.begin(self.step)
        self._offset = channel.offset

    def _newest(self, gpu: int | None) -> Saved | None:
        in_memory = self._memory.newest() if self._memory else None
        found = in_memory or checkpoint.newest(self._directory, self.ranks)
        if found is None:
            if any(self._directory.glob("step-*")):
                self.ranks.say(
                    f"the files in {self._directory} are not from ddpl.resume, which starts at step 0"
                )
            elif reached := checkpoint.saved_by_the_record(self._directory.parent):
                raise RuntimeError(
                    f"the checkpoints in {self._directory}, which had reached step {reached}, are missing."
                    " Put one back, or start afresh in another run directory"
                )
            return None
        saved = Saved(found, self.ranks, self._directory.parent, gpu)
        parents_step = _kept.parents_step(self._directory.parent) if self.ranks.rank == 0 else None
        saved.is_parents = self.ranks.of_first(parents_step) == saved.steps_of_all_calls
        self.ranks.say(f"resuming after step {saved.steps_of_all_calls}, from {found.place}")
        if found.ranks != self.ranks.count:
            self.ranks.say(
                f"that is from {found.ranks} rank(s), and this job has {self.ranks.count}. It goes on from"
                " the same sample, but not to the same bits. Unless the script divides its batch among"
                f" the ranks, the global batch is {self.ranks.count / found.ranks:.3g} times what it was"
            )
        if isinstance(self.schedule, Timer) and not saved.has_same_arguments:
            self.ranks.say(
                f"that run had other arguments. To start afresh, remove {self._directory} or set DDPL_RUN_DIR"
            )
        return saved

    def count_from(self, step: int) -> None:
        """From now on, that step of one call stands for the session's."""
        channel.offset = self._offset + self.step - step

    def begin_outermost(self, call: int) -> int:
        """Returns its number."""
        if self._finished and self.ranks.rank == 0:
            outer, its_call, is_needed = self._finished
            # A later step is from work that was given up.
            listed = checkpoint.series_in(self._directory).listed()
            paths = [path for step, _, path in listed if step == self.job_step()]
            if is_needed or its_call != call:
                keep_loop(self._directory.parent, outer, paths[-1])
        self._finished = None
        self.outermost_loops += 1
        return self.outermost_loops - 1

    def note_finished(self, outer: int, call: int, is_needed: bool) -> None:
        self._finished = outer, call, is_needed

    def end_replay(self) -> None:
        if self.replay:
            self.replay.end()
        self.replay = None
        self.schedule.set_replaying(False)

    def job_step(self) -> int:
        return self.step + self._offset

    def save(self, encode: Callable[[], checkpoint.Encoded]) -> None:
        step = self.job_step()
        if not (self._memory and self._memory.save(step, encode)):
            checkpoint.save(self._directory, step, encode(), self.ranks)
