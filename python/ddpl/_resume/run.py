"""What `ddpl.resume` returns."""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from . import holders, interpreter, objects
from .askers import Askers
from .loops import Loops
from .passes import length_of
from .session import loops_in_an_epoch, session_here
from .sources import Cycle
from .state import TrainingState

T = TypeVar("T")


class Loop(Generic[T]):
    """Its length is the whole loop's, however much of that is left."""

    def __init__(self, begin: Callable[[Askers], Iterator[T]], measure: Callable[[], int | None]) -> None:
        self._begin, self._measure = begin, measure
        self._by_hand: Iterator[T] | None = None
        self._made_at, self._thread = _places(sys._getframe()), threading.get_ident()
        frames = interpreter.stack(sys._getframe())
        holders.note_caller(next(it for it in frames if not holders.is_ddpls(it.f_globals)))

    def __iter__(self) -> Iterator[T]:
        # A `break` drops this generator, which ends the loop even if a progress bar still holds it.
        return self._by_hand or self._begin(Askers(_places(sys._getframe()), self._thread))

    def __next__(self) -> T:
        if self._by_hand is None:
            self._by_hand = self._begin(Askers(self._made_at, self._thread))
        return next(self._by_hand)

    def __len__(self) -> int:
        if (length := self._measure()) is None:
            raise TypeError("this loop has no len()")
        return length

    def __bool__(self) -> bool:
        return True


def _places(frame: FrameType) -> dict[int, int]:
    return {id(it): interpreter.place_of(it) for it in interpreter.stack(frame)}


def _range_of(bounds: tuple[int | None, ...]) -> tuple[int, int | None, int | None]:
    """The start, the stop and the length."""
    if len(bounds) > 2:
        raise TypeError("ddpl's loops count by one. Put another range in run.batches")
    start, stop = bounds if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    start = operator.index(start)  # type: ignore[arg-type]
    if stop is None:
        return start, None, None
    stop = max(start, operator.index(stop))
    return start, stop, stop - start


def _batches(loops: Loops, batches: Iterable[T]) -> Loop[T]:
    def measure() -> int | None:
        return length_of(batches)

    return Loop(lambda askers: loops.innermost(batches, measure, askers), measure)


def _steps(loops: Loops, bounds: tuple[int | None, ...]) -> Loop[int]:
    start, stop, length = _range_of(bounds)
    return Loop(lambda askers: loops.innermost(None, lambda: stop, askers, start), lambda: length)


def batches_of_this_epoch(batches: Iterable[T]) -> Iterable[T]:
    loops = loops_in_an_epoch()
    return _batches(loops, batches) if loops else batches


def steps_of_this_epoch(bounds: tuple[int | None, ...]) -> Iterable[int]:
    if loops := loops_in_an_epoch():
        return _steps(loops, bounds)
    start, stop, _ = _range_of(bounds)
    return itertools.count(start) if stop is None else range(start, stop)


class Run:
    def __init__(self, given: dict[str, Any], caller: FrameType) -> None:
        given = {name: value for name, value in given.items() if value is not None}
        holders.note_caller(caller)
        session = session_here(objects.gpu_of(given.values()))
        self._ranks = session.ranks
        self._state = TrainingState(given, interpreter.stack(caller), session.ranks, session.seed)
        self._loops = Loops(session, self._state)

    @property
    def step(self) -> int:
        """How many batches or steps are finished, over all epochs."""
        return self._loops.progress.step

    @property
    def state(self) -> dict[Any, Any]:
        """Saved and restored with the rest. Each rank has its own."""
        return self._state.values

    @state.setter
    def state(self, values: dict[Any, Any]) -> None:
        objects.update_in_place(self._state.values, {}, deletes=values is not self._state.values)
        self._state.values.update(values)

    def epochs(self, *bounds: int | None) -> Loop[int]:
        """The epochs that are left, from the interrupted one. It takes a stop, or a start and a stop."""
        start, stop, length = _range_of(bounds)
        return Loop(lambda askers: self._loops.epochs(start, stop, askers), lambda: length)

    def batches(self, batches: Iterable[T]) -> Loop[T]:
        """The batches that are left in this epoch."""
        return _batches(self._loops, batches)

    def steps(self, *bounds: int | None) -> Loop[int]:
        """The steps that are left. It takes a stop, or a start and a stop. Without a stop, it has no end."""
        return _steps(self._loops, bounds)

    def cycle(self, loader: Iterable[T]) -> Iterator[T]:
        """The loader's batches, pass after pass. Keep it in a variable, where a resume finds it."""
        return Cycle(loader, self._ranks)

    def ignore(self, *names: str) -> None:
        """Leaves variables out of every save, such as `cache` or `self.logits`."""
        self._state.given.ignored.update(names)
