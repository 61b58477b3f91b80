"""The life of an outermost loop: where it begins after a resume, and the save at its end."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from . import endings, interpreter, passes
from .askers import Askers, place_of_script
from .cursor import Cursor
from .objects import some_of
from .progress import Progress
from .replay import Position, Saved, exit_with_failure
from .session import Session
from .state import TrainingState

# The ends of so many outermost loops of one call are kept. Later ones count their changes together.
MOST_LOOPS_KEPT = 10
# Gives items that a finished loop's body can take.
Samples = Callable[[Saved], Iterable[Any]]


@contextlib.contextmanager
def _failing_the_script() -> Iterator[None]:
    """Python only prints an error that is raised while a loop is being dropped."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        exit_with_failure()


class Outermost:
    def __init__(self, session: Session, state: TrainingState, progress: Progress) -> None:
        self._session, self._state, self._progress = session, state, progress
        self.cursor: Cursor | None = None
        # While a replay takes the script to the statement by which it had left a loop.
        self.is_on_the_way_out = False
        self._is_prepared = False
        self._loops_kept = 0
        # The checkpoint that the passed objects hold, during a replay.
        self._loaded: Saved | None = None
        if replay := session.replay:
            state.compare_with(replay.newest)
            if replay.newest.call == progress.call:
                state.take_settings(replay.newest)
                self._load(replay.newest)
            if state.is_same_script(replay.newest):
                replay.guard_files()

    def _load(self, saved: Saved) -> None:
        if self._loaded is not saved:
            self._state.load_objects(saved)
        self._loaded = saved
        self._progress.count_as(saved)

    def catch_up(self, frame: FrameType) -> None:
        """Ends the replay, if there is one: the script is back where the checkpoint was made."""
        if replay := self._session.replay:
            restored = self._state.restore(replay.newest, place_of_script(frame))
            self._progress.count_as(replay.newest)
            self._session.end_replay()
            self._loaded = None
            if restored:
                self._session.ranks.say(f"also restored {some_of(restored)}")

    def begin(
        self, length: int | None, askers: Askers, own: FrameType, samples: Samples
    ) -> Generator[Any, None, Cursor | None]:
        """Returns None if the loop had ended before the checkpoint."""
        outer = self._mark(own)
        if not (replay := self._session.replay):
            return Cursor(Position(outer), length)
        replay.guard_files()
        saved, call = replay.newest, self._progress.call
        if outer != saved.at.outer:
            saved = replay.end_of(outer, call, self._state.gpu)
        if saved.call != call:
            raise ValueError(
                f"{saved.checkpoint.place} is from a script with other loops, or in another order"
            )
        if saved.at.outer > outer:
            self._load(saved)
            return None
        ending = saved.position.get("ending")
        is_same = saved.has_same_arguments and saved.position.get("length") == length and not saved.is_parents
        if saved is not replay.newest or (ending in ("break", "exit") and is_same):
            yield from self._pass_through(saved, askers, own, samples)
            return None
        self._load(saved)
        return Cursor(replace(saved.at), length, is_end_saved=bool(ending))

    def _mark(self, own: FrameType) -> int:
        """Returns the number of the loop that begins."""
        session, progress = self._session, self._progress
        if isinstance(session.busy, Outermost) and session.busy.cursor:
            # The script has left it by hand, or else will hear of it when it asks for more.
            session.busy._progress.end_batch(session.busy.cursor)
            session.busy.cursor = None
        if not self._is_prepared:
            self._is_prepared = True
            passes.isolate_loaders(interpreter.instances_of(DataLoader))
            progress.prepare_ddp()
        outer = session.begin_outermost(progress.call)
        if progress.marked_at is None:
            progress.marked_at = outer
            self._state.mark(place_of_script(own))
        else:
            self._state.variables.mark_inner(*place_of_script(own))
        return outer

    def _pass_through(self, saved: Saved, askers: Askers, own: FrameType, samples: Samples) -> Iterator[Any]:
        """Leaves a finished loop as the script had left it."""
        way_out = endings.way_out(askers.statement, saved.position.get("left_by"))
        if not way_out:
            self._restore_end(saved, own)
            return
        self._state.restore_for_epoch(saved)
        self.is_on_the_way_out, has_arrived = True, False

        def arrive(frame: FrameType) -> None:
            nonlocal has_arrived
            self.is_on_the_way_out, has_arrived = False, True
            self._state.restore(saved, place_of_script(frame))

        try:
            with interpreter.jump(*way_out, arrive):
                yield next(iter(samples(saved)))
        except GeneratorExit:
            # Again, since the save was made after the value of the `return` had been worked out.
            if has_arrived:
                with _failing_the_script():
                    self._restore_end(saved, own)
            raise
        finally:
            self.is_on_the_way_out = False
        raise RuntimeError(
            f"the script had left its loop at {way_out[0].f_code.co_filename}:{way_out[1]}, and ddpl cannot"
            " get there again. Leave by a `break`, with no `else` on the loop"
        )

    def _restore_end(self, saved: Saved, frame: FrameType) -> None:
        session = self._session
        if session.replay and saved is not session.replay.newest:
            self._state.restore(saved, place_of_script(frame))
            self._loaded = saved
            self._progress.count_as(saved)
            self._release_marks()
            return
        self.catch_up(frame)
        session.note_finished(saved.at.outer, self._progress.call, self._release_marks())
        session.ranks.say(
            "the script had left that loop, and goes on in it only with other arguments or another count"
        )
        if saved.position["ending"] == "exit":
            raise SystemExit(0)

    def _release_marks(self) -> bool:
        """At a loop's end. Returns whether a replay will need that loop's last checkpoint."""
        if self._loops_kept == MOST_LOOPS_KEPT:
            return False
        self._loops_kept, self._progress.marked_at = self._loops_kept + 1, None
        self._state.variables.release()
        return True

    @contextlib.contextmanager
    def running(self, cursor: Cursor, askers: Askers, own: FrameType) -> Iterator[None]:
        """Saves when the loop ends, unless by an error."""
        endings.refuse_if_held(askers.statement, own)
        self.cursor, self._session.busy = cursor, self
        self._progress.scores.loop_begins()
        self._session.count_from(self._progress.step)
        try:
            with endings.visible_exits():
                yield
            self._end(cursor, own, "done", None)
        except GeneratorExit:
            is_over = self.cursor is cursor and not cursor.is_stopping and not self._session.replay
            if is_over and (ending := endings.how_it_was_left(askers.statement, own)):
                self._end_early(cursor, own, *ending)
            raise
        finally:
            if self.cursor is cursor:
                self._progress.end_batch(cursor)
                self.cursor = self._session.busy = None

    def _end_early(self, cursor: Cursor, own: FrameType, ending: str, left_by: str | None) -> None:
        self._progress.end_batch(cursor)
        if cursor.epoch_askers:
            self._progress.go_to(self._progress.step + (cursor.inner_loops == 0))
            cursor.go_to_next_epoch()
            self._state.variables.end_epoch()
        with _failing_the_script():
            self._end(cursor, own, ending, left_by)

    def _end(self, cursor: Cursor, own: FrameType, ending: str, left_by: str | None) -> None:
        if not cursor.is_end_saved:
            self._progress.save_the_end(cursor, own, ending, left_by)
        self._progress.scores.loop_ends(self._session.job_step())
        self._session.note_finished(cursor.at.outer, self._progress.call, self._release_marks())
