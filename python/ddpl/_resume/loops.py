"""The loops of one call of `ddpl.resume`: where they are, when they save, and how they get back there."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from types import FrameType
from typing import Any

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ddpl

from . import interpreter, passes
from .askers import Askers, generator_frames, visible_exits
from .fingerprints import fingerprints
from .objects import some_of
from .replay import Position, Saved, exit_with_failure
from .session import Session
from .sources import Cycle, LoaderIterator
from .state import TrainingState
from .torch_internals import fix_ddp_buckets, is_joining
from .variables import Place

# After so many, the script is taken to update its weights in a way that no hook sees.
_BATCHES_WITHOUT_AN_UPDATE = 32
# The ends of so many outermost loops of one call are kept. Later ones count their changes together.
MOST_LOOPS_KEPT = 10
_END = object()
Items = Generator[Any, None, None]


@dataclass
class Cursor:
    """The place in one outermost loop."""

    at: Position
    length: int | None
    # Only in a loop of epochs.
    epoch_askers: Askers | None = None
    inner_loops: int = 0
    askers: Askers | None = None
    inner_length: int | None = None
    batches: passes.Pass | None = None
    is_in_a_batch: bool = False
    # As they were when this epoch and this loop began.
    starts: dict[str, Any] = field(default_factory=dict)
    # The last step, as ddpl was told it. 0 if unknown.
    total: int | None = None
    owes_a_report: bool = False
    is_end_saved: bool = False
    is_stopping: bool = False


def _place(own: FrameType) -> Place:
    return interpreter.stack(own), generator_frames(own)


class Loops:
    def __init__(self, session: Session, state: TrainingState) -> None:
        self._session, self._state, self._say = session, state, session.ranks.say
        self._call, session.calls = session.calls, session.calls + 1
        self.step = self._last_update = 0
        self._cursor: Cursor | None = None
        self._wrappers: list[DistributedDataParallel] | None = None
        self._is_checked = False
        # The outermost loop at whose start the variables were marked, until its end has been saved.
        self._marked_at: int | None = None
        self._loops_kept = 0
        # The checkpoint that the passed objects hold, during a replay.
        self._loaded: Saved | None = None
        if (replay := session.replay) and replay.newest.call == self._call:
            state.take_settings(replay.newest)
            self._load(replay.newest)
        if replay and state.is_same_script(replay.newest):
            replay.guard_files()

    def _load(self, saved: Saved) -> None:
        if self._loaded is not saved:
            self._state.load_objects(saved)
        self._count_as(saved)

    def _count_as(self, saved: Saved) -> None:
        self._loaded, self._session.step = saved, saved.steps_of_all_calls
        self.step = self._last_update = saved.position["step"]
        self._session.count_from(self.step)

    def _saved(self) -> Saved | None:
        """The checkpoint, until this call's script is back where it was made."""
        return self._session.replay.newest if self._session.replay else None

    def _catch_up(self, own: FrameType) -> None:
        if replay := self._session.replay:
            restored = self._state.restore(replay.newest, _place(own))
            self._count_as(replay.newest)
            self._session.end_replay()
            self._loaded = None
            if restored:
                self._say(f"also restored {some_of(restored)}")

    def _advance(self, steps: int) -> None:
        self.step += steps
        self._session.step += steps

    def _prepare(self) -> None:
        if self._wrappers is None:
            # Neither the other loaders nor DDP's wrapper need have been passed.
            passes.isolate_loaders(interpreter.instances_of(DataLoader))
            has_peers = self._session.ranks.count > 1
            self._wrappers = interpreter.instances_of(DistributedDataParallel) if has_peers else []
            if self._session.ranks.count > 2:
                fix_ddp_buckets(self._wrappers, self._say)

    def _is_uneven(self) -> bool:
        return self._session.ranks.count > 1 and any(map(is_joining, self._wrappers or ()))

    def _agree_on_the_step(self) -> None:
        self._advance(max(self._session.ranks.gather(self.step)) - self.step)

    def _begin_outermost(self, length: int | None, own: FrameType) -> Cursor | None:
        """None if it had ended before the checkpoint."""
        session, state = self._session, self._state
        if isinstance(session.busy, Loops) and session.busy._cursor:
            # The script has left it by hand, or else will hear of it when it asks for more.
            session.busy._end_batch(session.busy._cursor)
            session.busy._cursor = None
        self._prepare()
        outer = session.begin_outermost(self._call)
        if self._marked_at is None:
            self._marked_at = outer
            state.mark(_place(own))
        else:
            state.variables.mark_inner(*_place(own))
        if not (replay := session.replay):
            return Cursor(Position(outer), length)
        replay.guard_files()
        saved = (
            replay.newest if outer == replay.newest.at.outer else replay.end_of(outer, self._call, state.gpu)
        )
        if saved.call != self._call:
            raise ValueError(
                f"{saved.checkpoint.place} is from a script with other loops, or in another order"
            )
        if saved.at.outer > outer:
            self._load(saved)
            return None
        if saved is not replay.newest:
            state.restore(saved, _place(own))
            self._count_as(saved)
            self._release_marks()
            return None
        ending = saved.position.get("ending")
        is_same = saved.position["arguments"] == sys.argv[1:] and saved.position.get("length") == length
        if ending in ("break", "exit") and is_same:
            self._catch_up(own)
            session.note_finished(outer, self._call, self._release_marks())
            self._say(
                "the script had left that loop, and goes on in it only with other arguments or another count"
            )
            if ending == "exit":
                raise SystemExit(0)
            return None
        self._load(saved)
        return Cursor(Position(**asdict(saved.at)), length, is_end_saved=bool(ending))

    def _release_marks(self) -> bool:
        """At a loop's end. Returns whether a replay will need that loop's last checkpoint."""
        if self._loops_kept == MOST_LOOPS_KEPT:
            return False
        self._loops_kept, self._marked_at = self._loops_kept + 1, None
        self._state.variables.release()
        return True

    @contextlib.contextmanager
    def _outermost(self, cursor: Cursor, askers: Askers, own: FrameType) -> Iterator[None]:
        """Saves when the loop ends, unless by an error."""
        self._cursor, self._session.busy = cursor, self
        self._session.count_from(self.step)
        try:
            with visible_exits():
                yield
            self._save_the_end(cursor, "done", own)
        except GeneratorExit:
            is_over = self._cursor is cursor and not cursor.is_stopping and not self._session.replay
            if is_over and (ending := askers.how_it_was_left(own)):
                self._save_after_leaving(cursor, ending, own)
            raise
        finally:
            if self._cursor is cursor:
                self._end_batch(cursor)
                self._cursor = self._session.busy = None

    def _save_after_leaving(self, cursor: Cursor, ending: str, own: FrameType) -> None:
        self._end_batch(cursor)
        if cursor.epoch_askers:
            self._advance(cursor.inner_loops == 0)
            cursor.is_end_saved = False
            cursor.at, cursor.starts, cursor.batches = (
                Position(cursor.at.outer, cursor.at.epoch + 1),
                {},
                None,
            )
        try:
            self._save_the_end(cursor, ending, own)
        except Exception:
            traceback.print_exc()
            exit_with_failure()

    def _save_the_end(self, cursor: Cursor, ending: str, own: FrameType) -> None:
        if not cursor.is_end_saved:
            self._agree_on_the_step()
            self._save(cursor, own, ending)
        self._session.note_finished(cursor.at.outer, self._call, self._release_marks())

    def _end_batch(self, cursor: Cursor) -> None:
        if cursor.is_in_a_batch:
            cursor.is_in_a_batch = cursor.is_end_saved = False
            cursor.at.done += 1
            self._advance(1)

    def epochs(self, count: int, askers: Askers) -> Items:
        own = sys._getframe()
        if self._cursor and self._cursor.epoch_askers:
            raise RuntimeError("run.epochs cannot be inside run.epochs")
        askers.note_ask(own)
        if not (cursor := self._begin_outermost(count, own)):
            return
        cursor.epoch_askers, outer, first = askers, cursor.at.outer, cursor.at.epoch
        with self._outermost(cursor, askers, own):
            if replay := self._session.replay:
                askers.move_counts(replay.newest.position.get("epoch_counts"), first, own)
                if "epoch" in replay.newest.position["starts"] and first < count:
                    self._state.restore_for_epoch(replay.newest)
                    self._advance(replay.newest.position["starts"].get("step", self.step) - self.step)
                else:
                    self._catch_up(own)
            for epoch in range(first, count):
                has_inner_loops = epoch == first or cursor.inner_loops
                cursor.at, cursor.inner_loops = Position(outer, epoch), 0
                cursor.starts = {"epoch": self._state.generators.snapshot(), "step": self.step, "ends": {}}
                cursor.starts["counts"] = self._state.variables.begin_epoch(
                    keeps_moment=bool(has_inner_loops)
                )
                yield epoch
                self._end_epoch(cursor, own)

    def _end_epoch(self, cursor: Cursor, own: FrameType) -> None:
        if self._cursor is not cursor:
            raise RuntimeError("the loops of one ddpl.resume cannot be inside those of another")
        if self._session.replay:
            raise RuntimeError(
                "the checkpoint is from a loop inside this epoch that the script no longer has"
            )
        self._end_batch(cursor)
        left = (cursor.length or 0) - cursor.at.epoch
        cursor.at, cursor.starts = Position(cursor.at.outer, cursor.at.epoch + 1), {}
        cursor.batches, cursor.askers, cursor.is_end_saved = None, None, False
        self._state.variables.moments.clear()
        # With no loop inside it, an epoch is a step.
        if cursor.inner_loops == 0:
            self._tell_total(cursor, left)
            self._advance(1)
        elif self._is_uneven():
            self._agree_on_the_step()
            cursor.owes_a_report = True
        if cursor.inner_loops == 0 or cursor.owes_a_report:
            self._report(cursor, None, own, ends_the_run=left == 1)

    def _tell_total(self, cursor: Cursor, steps_left: int | None) -> None:
        if cursor.total is None:
            cursor.total = self.step + steps_left if steps_left else 0
            ddpl.begin(self.step, cursor.total or None)

    def innermost(
        self, batches: Iterable[Any] | None, measure: Callable[[], int | None], askers: Askers
    ) -> Items:
        """Without `batches`, it counts."""
        own, length, cursor = sys._getframe(), measure(), self._cursor
        askers.note_ask(own)
        is_inner = bool(cursor and cursor.epoch_askers)
        if cursor and is_inner:
            self._end_batch(cursor)
            cursor.at = Position(cursor.at.outer, cursor.at.epoch, cursor.inner_loops)
            cursor.inner_loops += 1
        for path, generator in passes.generators_of(batches).items():
            self._state.generators.add(
                f"{path} of loop {cursor.at.inner if cursor and is_inner else 0}", generator
            )
        if not is_inner and not (cursor := self._begin_outermost(length, own)):
            return
        assert cursor
        at, saved = cursor.at, self._saved()
        if is_inner and saved and at.loop() < saved.at.loop():
            if end := saved.position["starts"].get("ends", {}).get(at.inner):
                cursor.starts["ends"][at.inner] = end
                self._advance(end["step"] - self.step)
                self._state.restore_inner_end(saved, at.inner, _place(own))
                self._state.generators.restore(end["generators"])
            return
        with contextlib.ExitStack() as cleanup:
            if is_inner:
                self._state.variables.mark_inner(*_place(own))
                cleanup.callback(self._note_inner_end, cursor, at, own)
            else:
                cleanup.enter_context(self._outermost(cursor, askers, own))
            cursor.askers, cursor.inner_length, cursor.batches = askers, length, None
            if is_inner and batches is not None:
                passes.set_epoch(batches, at.epoch)
                if isinstance(batches, Iterator) and self._session.ranks.count > 1:
                    self._say("run.batches got an iterator, so call the sampler's set_epoch yourself")
            # A prefetcher must get to the place from which it asked when the save was made.
            lead = saved.position.get("lead", 0) if saved else 0
            items = self._open(cursor, batches, saved, lead)
            if isinstance(items, passes.Pass):
                cleanup.callback(items.close)
            for item in itertools.islice(items, lead):
                yield item
                askers.note_ask(own)
            if saved:
                askers.move_counts(saved.position.get("counts"), at.done, own)
                self._catch_up(own)
            even_batches = self._begin_counting(cursor)
            while (item := next(items, _END)) is not _END:
                cursor.is_in_a_batch, cursor.owes_a_report = True, False
                yield item
                askers.note_ask(own)
                if cursor.at is not at or self._cursor is not cursor:
                    raise RuntimeError("only run.epochs can have another of ddpl's loops inside it")
                if askers.lead and isinstance(items, passes.StreamPass) and items.has_lasting_state():
                    raise RuntimeError(
                        "put the prefetcher inside run.batches, since this stream cannot go back"
                    )
                self._end_batch(cursor)
                if self._has_ended_an_update(cursor) and at.done < even_batches and askers.lead is not None:
                    is_last = at.done == length
                    # A resume into an empty loop would run the code above it for nothing.
                    is_lasting = cursor.batches and cursor.batches.has_lasting_state()
                    cursor.owes_a_report = is_last and is_inner and not is_lasting
                    if not cursor.owes_a_report:
                        self._report(cursor, item, own, ends_the_run=is_last and not is_inner)

    def _note_inner_end(self, cursor: Cursor, at: Position, own: FrameType) -> None:
        """For the code below it, which runs again if a later loop of this epoch is resumed."""
        if cursor.at is at and "ends" in cursor.starts:
            self._state.variables.keep_moment(at.inner, interpreter.stack(own))
            end = {"step": self.step + cursor.is_in_a_batch, "generators": self._state.generators.snapshot()}
            cursor.starts["ends"][at.inner] = end

    def _open(
        self, cursor: Cursor, batches: Iterable[Any] | None, saved: Saved | None, lead: int
    ) -> Iterator[Any]:
        """At the saved place, less `lead` items."""
        ranks, generators, position = self._session.ranks, self._state.generators, None
        if saved:
            cursor.at.done, position = saved.at.done, saved.position["loader"]
            position = position and passes.rewound(position, lead)
        if batches is None:
            first = cursor.at.done - lead
            return (
                itertools.count(first)
                if cursor.inner_length is None
                else iter(range(first, cursor.inner_length))
            )
        if saved:
            generators.restore(saved.position["starts"].get("loop", {}))
        cursor.starts["loop"], cursor.starts["data"] = generators.snapshot(), passes.digest_of(batches)
        is_same_script = saved and self._state.is_same_script(saved)
        if saved and is_same_script and saved.position["starts"].get("data") != cursor.starts["data"]:
            self._say(
                "this loop has other data than before the stop, so the run differs from an unbroken one."
                " If the weights choose the data, do that below the loop, for the next epoch"
            )
        if isinstance(batches, (LoaderIterator, Cycle)):
            if saved and "source" in saved.position["starts"]:
                batches.go_to(saved.position["starts"]["source"])
            cursor.starts["source"] = batches.position()
        cursor.batches = passes.open_pass(batches, ranks.rank, ranks.count, ranks.say, position)
        return cursor.batches

    def _begin_counting(self, cursor: Cursor) -> float:
        """Returns how many batches every rank has."""
        length, even = cursor.inner_length, float("inf")
        if self._is_uneven():
            lengths = self._session.ranks.gather(length)
            if not cursor.epoch_askers:
                raise RuntimeError(
                    "a loop inside DDP's join() can only save if run.epochs is around that block"
                )
            known = [it for it in lengths if it is not None] if None not in lengths else [0]
            even, length = min(known), max(known)
        epochs_left = (cursor.length or 0) - cursor.at.epoch - 1 if cursor.epoch_askers else 0
        self._tell_total(cursor, length and max(0, length - cursor.at.done) + epochs_left * length)
        return even

    def _has_ended_an_update(self, cursor: Cursor) -> bool:
        updates = self._state.updates
        if updates.has_ended_one():
            self._last_update = self.step
            return True
        # Gradients are saved, so any batch will do. A later loop, though, is most likely an evaluation.
        is_overdue = self.step - self._last_update >= _BATCHES_WITHOUT_AN_UPDATE
        return (
            is_overdue and not (updates.has_seen_one and cursor.at.inner) and self._state.are_gradients_seen
        )

    def _report(self, cursor: Cursor, item: object, own: FrameType, ends_the_run: bool) -> None:
        cursor.owes_a_report, schedule = False, self._session.schedule
        if not self._is_checked:
            self._is_checked = True
            self._state.check()
        if cursor.total and self.step >= cursor.total and not ends_the_run:
            # ddpl asks for no save at the last step, and this one is not the last after all.
            cursor.total = 0
            ddpl.begin(self.step - 1)
        # Whatever ends the script from here is no ending of its own.
        cursor.is_stopping = True
        if schedule.is_due(self.step, lambda: fingerprints(self._state, _place(own), item)):
            failure = None
            try:
                self._save(cursor, own, None)
            except OSError as error:
                failure = error
            schedule.saved(self.step, failure)
        cursor.is_stopping = False

    def _save(self, cursor: Cursor, own: FrameType, ending: str | None) -> None:
        askers, epoch_askers = cursor.askers, cursor.epoch_askers
        position = {
            "step": self.step,
            "steps_of_all_calls": self._session.step,
            "call": self._call,
            "marked_at": self._marked_at,
            "at": asdict(cursor.at),
            "length": cursor.length,
            "ending": ending,
            "loader": cursor.batches.position() if cursor.batches else None,
            "lead": askers.lead if askers and not ending else 0,
            "counts": askers.counts(cursor.at.done, None if ending else own) if askers else [],
            "epoch_counts": epoch_askers.counts(cursor.at.epoch, None) if epoch_askers else [],
            "starts": cursor.starts,
        }
        self._session.save(self._state.collect(position, _place(own)))
