"""The steps of one call of `ddpl.resume`: counting them, telling ddpl of them, and saving when it is due."""

from __future__ import annotations

import math
from types import FrameType
from typing import Any

from torch.nn.parallel import DistributedDataParallel

import ddpl

from .. import _kept
from . import interpreter
from .askers import place_of_script
from .checkpoint import Encoded
from .cursor import Cursor
from .fingerprints import fingerprints
from .replay import Saved
from .scores import Scores
from .session import Session
from .state import TrainingState
from .torch_internals import fix_ddp_buckets, is_joining

# After so many, the script is taken to update its weights in a way that no hook sees.
_BATCHES_WITHOUT_AN_UPDATE = 32


class Progress:
    def __init__(self, session: Session, state: TrainingState) -> None:
        self._session, self._state, self._ranks = session, state, session.ranks
        self.call, session.calls = session.calls, session.calls + 1
        self.step = self._last_update = self._last_report = 0
        # The outermost loop at whose start the variables were marked, until its end has been saved.
        self.marked_at: int | None = None
        self._wrappers: list[DistributedDataParallel] = []
        self._is_checked = False
        self.scores = Scores(state.sums_of_weights, self._ranks)

    def prepare_ddp(self) -> None:
        """Its wrapper need not have been passed."""
        if self._ranks.count > 1:
            self._wrappers = interpreter.instances_of(DistributedDataParallel)
        if self._ranks.count > 2:
            fix_ddp_buckets(self._wrappers, self._ranks.say)

    def is_uneven(self) -> bool:
        return any(map(is_joining, self._wrappers))

    def count_as(self, saved: Saved) -> None:
        self._session.step = saved.steps_of_all_calls
        self.step = self._last_update = self._last_report = saved.position["step"]
        self._session.count_from(self.step)

    def go_to(self, step: int) -> None:
        self._session.step += step - self.step
        self.step = step

    def agree_on_the_step(self) -> None:
        self.go_to(max(self._ranks.gather(self.step)))

    def end_batch(self, cursor: Cursor) -> None:
        if cursor.is_in_a_batch:
            cursor.is_in_a_batch = cursor.is_end_saved = False
            cursor.at.done += 1
            self.go_to(self.step + 1)

    def tell_total(self, cursor: Cursor, steps_left: int | None) -> None:
        if cursor.total is None:
            cursor.total = self.step + steps_left if steps_left else 0
            ddpl.begin(self.step, cursor.total or None)

    def begin_batches(self, cursor: Cursor) -> float:
        """Returns how many batches every rank has."""
        length, even = cursor.inner_length, math.inf
        if self.is_uneven():
            lengths = self._ranks.gather(length)
            if not cursor.epoch_askers:
                raise RuntimeError(
                    "a loop inside DDP's join() can only save if run.epochs is around that block"
                )
            known = [it for it in lengths if it is not None] if None not in lengths else [0]
            even, length = min(known), max(known)
        if not length or (cursor.epoch_askers and cursor.length is None):
            self.tell_total(cursor, None)
            return even
        epochs_left = (cursor.length or 0) - cursor.at.epoch - 1 if cursor.epoch_askers else 0
        self.tell_total(cursor, max(0, length - cursor.at.done) + epochs_left * length)
        return even

    def has_ended_an_update(self, cursor: Cursor) -> bool:
        updates = self._state.updates
        if updates.has_ended_one():
            self._last_update = self.step
            return True
        # Gradients are saved, so any batch will do. A later loop, though, is most likely an evaluation.
        is_overdue = self.step - self._last_update >= _BATCHES_WITHOUT_AN_UPDATE
        return (
            is_overdue and not (updates.has_seen_one and cursor.at.inner) and self._state.are_gradients_seen
        )

    def end_scored_epoch(self, cursor: Cursor, own: FrameType, ends_the_run: bool) -> None:
        """Under `--keep-best`, an evaluation's score must not wait for the next epoch's first update."""
        if not _kept.BEST or not self._state.are_gradients_seen:
            return
        if self.step > self._last_report:
            self.report(cursor, None, own, ends_the_run)
        elif not ends_the_run:
            self.scores.save_if_better(
                self._session.job_step(), lambda: self._save(cursor.position(own), own)
            )

    def report(self, cursor: Cursor, item: object, own: FrameType, ends_the_run: bool) -> None:
        cursor.owes_a_report, schedule = False, self._session.schedule
        self._last_report = self.step
        if self._state.updates.has_outdated_the_score():
            self._ranks.say(
                f"the weights have changed since `{_kept.BEST}` was logged, so the best checkpoint is one"
                " update later than its score. Evaluate at the end of a step or an epoch"
            )
        self._state.variables.notices.refuse_if_lost_was_used()
        if not self._is_checked:
            self._is_checked = True
            self._state.check_first_update(place_of_script(own))
        if cursor.total and self.step >= cursor.total and not ends_the_run:
            # ddpl asks for no save at the last step, and this one is not the last after all.
            cursor.total = 0
            ddpl.begin(self.step - 1)
        # Whatever ends the script from here is no ending of its own.
        cursor.is_stopping = True
        if schedule.is_due(self.step, lambda: fingerprints(self._state, place_of_script(own), item)):
            failure = None
            try:
                self._save(cursor.position(own), own)
            except OSError as error:
                failure = error
            schedule.saved(self.step, failure)
        cursor.is_stopping = False

    def save_the_end(self, cursor: Cursor, own: FrameType, ending: str, left_by: str | None) -> None:
        self._state.variables.notices.refuse_if_lost_was_used()
        self.agree_on_the_step()
        self._save(cursor.position(None) | {"ending": ending, "left_by": left_by}, own)

    def _save(self, position: dict[str, Any], own: FrameType) -> None:
        counts = {"step": self.step, "steps_of_all_calls": self._session.step}
        position |= counts | {
            "call": self.call,
            "marked_at": self.marked_at,
            "run_dir": self._session.spellings,
        }
        state = self._state.collect(position, place_of_script(own))
        self._session.save(lambda: Encoded(state, self._state.find_trained))
