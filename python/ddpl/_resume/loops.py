"""The loops of one call of `ddpl.resume`, as the generators that a script's `for` statements drive."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from types import FrameType
from typing import Any

from . import interpreter, passes
from .askers import Askers, place_of_script
from .cursor import Cursor
from .loop_data import LoopData
from .outermost import Outermost
from .progress import Progress
from .replay import Position, Saved
from .session import Session
from .sources import Cycle, LoaderIterator
from .state import TrainingState

_END = object()
Items = Generator[Any, None, None]


def _count(start: int, stop: int | None) -> Iterator[int]:
    return itertools.count(start) if stop is None else iter(range(start, stop))


class Loops:
    def __init__(self, session: Session, state: TrainingState) -> None:
        self._session, self._state, self._ranks = session, state, session.ranks
        self.progress = Progress(session, state)
        self._outermost = Outermost(session, state, self.progress)

    def epochs(self, start: int, stop: int | None, askers: Askers) -> Items:
        own, outermost = sys._getframe(), self._outermost
        if outermost.cursor and outermost.cursor.epoch_askers:
            raise RuntimeError("run.epochs cannot be inside run.epochs")
        askers.note_ask(own)
        cursor = yield from outermost.begin(stop, askers, own, lambda saved: [saved.at.epoch - 1])
        if not cursor:
            return
        if start and not self._session.replay:
            cursor.at.epoch = start
            askers.move_counts(None, start, own)
        cursor.epoch_askers, outer, first = askers, cursor.at.outer, cursor.at.epoch
        with outermost.running(cursor, askers, own), contextlib.ExitStack() as cleanup:
            self._session.in_an_epoch = self
            cleanup.callback(setattr, self._session, "in_an_epoch", None)
            if replay := self._session.replay:
                starts = replay.newest.position["starts"]
                askers.move_counts(replay.newest.position.get("epoch_counts"), first, own)
                if "epoch" in starts and (stop is None or first < stop):
                    self._state.restore_for_epoch(replay.newest)
                    self.progress.go_to(starts.get("step", self.progress.step))
                else:
                    outermost.catch_up(own)
            for epoch in _count(first, stop):
                has_inner_loops = epoch == first or cursor.inner_loops > 0
                cursor.at, cursor.inner_loops = Position(outer, epoch), 0
                cursor.starts = {
                    "epoch": self._state.generators.snapshot(),
                    "step": self.progress.step,
                    "ends": {},
                    "counts": self._state.variables.begin_epoch(keeps_moment=has_inner_loops),
                }
                yield epoch
                self._end_epoch(cursor, own)

    def _end_epoch(self, cursor: Cursor, own: FrameType) -> None:
        progress = self.progress
        if self._outermost.cursor is not cursor:
            raise RuntimeError("the loops of one ddpl.resume cannot be inside those of another")
        if self._session.replay:
            raise RuntimeError(
                "the checkpoint is from a loop inside this epoch that the script no longer has"
            )
        progress.end_batch(cursor)
        left = None if cursor.length is None else cursor.length - cursor.at.epoch
        cursor.go_to_next_epoch()
        self._state.variables.end_epoch()
        # With no loop inside it, an epoch is a step.
        if cursor.inner_loops == 0:
            progress.tell_total(cursor, left)
            progress.go_to(progress.step + 1)
        elif progress.is_uneven():
            progress.agree_on_the_step()
            cursor.owes_a_report = True
        if cursor.inner_loops == 0 or cursor.owes_a_report:
            progress.report(cursor, None, own, ends_the_run=left == 1)
        else:
            progress.end_scored_epoch(cursor, own, ends_the_run=left == 1)

    def innermost(
        self, batches: Iterable[Any] | None, measure: Callable[[], int | None], askers: Askers, start: int = 0
    ) -> Items:
        """Without `batches`, it counts from `start`, and `measure` gives where it stops."""
        own, length, outermost = sys._getframe(), measure(), self._outermost
        samples = itertools.count() if batches is None else batches
        if outermost.is_on_the_way_out:
            yield from itertools.islice(samples, 1)
            return
        askers.note_ask(own)
        cursor = outermost.cursor
        if cursor and cursor.epoch_askers:
            self.progress.end_batch(cursor)
            cursor.at = Position(cursor.at.outer, cursor.at.epoch, cursor.inner_loops)
            cursor.inner_loops += 1
            self._add_generators(batches, cursor.at.inner)
            if self._pass_finished_inner_loop(cursor, own):
                return
            running = self._running_inside(cursor, own)
        else:
            self._add_generators(batches, 0)
            if not (cursor := (yield from outermost.begin(length, askers, own, lambda _: samples))):
                return
            running = outermost.running(cursor, askers, own)
        at, saved = cursor.at, self._session.replay.newest if self._session.replay else None
        with running, contextlib.ExitStack() as cleanup:
            cursor.askers, cursor.inner_length, cursor.batches = askers, length, None
            # A prefetcher must get to the place from which it asked when the save was made.
            lead = saved.position.get("lead", 0) if saved else 0
            items: Iterator[Any]
            if start and not saved:
                at.done = start
                askers.move_counts(None, start, own)
            if batches is None:
                items = self._open_steps(cursor, saved, lead)
            else:
                items = cursor.batches = self._open_batches(cursor, batches, saved, lead, own)
                cleanup.callback(cursor.batches.close)
                cleanup.callback(setattr, self._state.variables, "data", None)
            for item in itertools.islice(items, lead):
                yield item
                askers.note_ask(own)
            if saved:
                askers.move_counts(saved.position.get("counts"), at.done, own)
                outermost.catch_up(own)
            even_batches = self.progress.begin_batches(cursor)
            while (item := next(items, _END)) is not _END:
                cursor.is_in_a_batch, cursor.owes_a_report = True, False
                yield item
                askers.note_ask(own)
                if cursor.at is not at or outermost.cursor is not cursor:
                    raise RuntimeError("only run.epochs can have another of ddpl's loops inside it")
                self._end_step(cursor, askers, item, own, even_batches)

    def _end_step(
        self, cursor: Cursor, askers: Askers, item: object, own: FrameType, even_batches: float
    ) -> None:
        progress, batches = self.progress, cursor.batches
        is_lasting = batches is not None and batches.has_lasting_state()
        if askers.lead and is_lasting and isinstance(batches, passes.StreamPass):
            raise RuntimeError("put the prefetcher inside run.batches, since this stream cannot go back")
        progress.end_batch(cursor)
        if progress.has_ended_an_update(cursor) and cursor.at.done < even_batches and askers.lead is not None:
            is_last, is_inner = cursor.at.done == cursor.inner_length, cursor.epoch_askers is not None
            # A resume into an empty loop would run the code above it for nothing.
            cursor.owes_a_report = is_last and is_inner and not is_lasting
            if not cursor.owes_a_report:
                progress.report(cursor, item, own, ends_the_run=is_last and not is_inner)

    def _add_generators(self, batches: Iterable[Any] | None, loop: int) -> None:
        for path, generator in passes.generators_of(batches).items():
            self._state.generators.add(f"{path} of loop {loop}", generator)

    def _pass_finished_inner_loop(self, cursor: Cursor, own: FrameType) -> bool:
        """False unless a later loop of this epoch is being resumed."""
        replay, at = self._session.replay, cursor.at
        if not replay or at.loop() >= replay.newest.at.loop():
            return False
        if end := replay.newest.position["starts"].get("ends", {}).get(at.inner):
            cursor.starts["ends"][at.inner] = end
            self.progress.go_to(end["step"])
            self._state.restore_inner_end(replay.newest, at.inner, place_of_script(own))
            self._state.generators.restore(end["generators"])
        return True

    @contextlib.contextmanager
    def _running_inside(self, cursor: Cursor, own: FrameType) -> Iterator[None]:
        """Notes the loop's end for the code below it, which runs again if a later loop is resumed."""
        at, variables = cursor.at, self._state.variables
        variables.mark_inner(*place_of_script(own))
        try:
            yield
        finally:
            if cursor.at is at and "ends" in cursor.starts:
                variables.keep_moment(at.inner, interpreter.stack(own))
                cursor.starts["ends"][at.inner] = {
                    "step": self.progress.step + cursor.is_in_a_batch,
                    "generators": self._state.generators.snapshot(),
                }

    def _open_steps(self, cursor: Cursor, saved: Saved | None, lead: int) -> Iterator[int]:
        """At the saved place, less `lead` steps."""
        if saved:
            cursor.at.done, count = saved.at.done, saved.position.get("inner_length", cursor.inner_length)
            if cursor.epoch_askers and self._state.is_unchanged(saved) and count != cursor.inner_length:
                self._ranks.say(f"this epoch keeps the {count} steps that it had before the stop")
                cursor.inner_length = count
        return _count(cursor.at.done - lead, cursor.inner_length)

    def _open_batches(
        self, cursor: Cursor, batches: Iterable[Any], saved: Saved | None, lead: int, own: FrameType
    ) -> passes.Pass:
        """At the saved place, less `lead` batches."""
        ranks, state, position = self._ranks, self._state, None
        data = LoopData(batches, is_in_an_epoch=cursor.epoch_askers is not None)
        state.variables.data = data
        if cursor.epoch_askers:
            passes.set_epoch(batches, cursor.at.epoch)
            if isinstance(batches, Iterator) and ranks.count > 1:
                ranks.say("run.batches got an iterator, so call the sampler's set_epoch yourself")
        if saved:
            cursor.at.done, position = saved.at.done, saved.position["loader"]
            position = position and passes.rewound(position, lead)
            state.restore_data(saved, place_of_script(own))
            batches = data.batches
            cursor.inner_length = passes.length_of(batches)
            state.generators.restore(saved.position["starts"].get("loop", {}))
        cursor.starts["loop"] = state.generators.snapshot()
        if isinstance(batches, (LoaderIterator, Cycle)):
            if saved and "source" in saved.position["starts"]:
                batches.go_to(saved.position["starts"]["source"])
            cursor.starts["source"] = batches.position()
        data.opened = passes.open_pass(batches, ranks.rank, ranks.count, ranks.say, position)
        return data.opened
