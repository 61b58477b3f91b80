"""The code that asks one of ddpl's loops for its items: a `for` statement, and whatever is in between."""

from __future__ import annotations

import contextlib
import gc
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, GeneratorType
from typing import Any, NoReturn

from . import holders, interpreter
from .passes import MOST_REWOUND
from .sources import Source

_STOPPING_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
Site = tuple[tuple[CodeType, int], ...]
# How many built-in iterators are around the loop that is asked from there. Finding out takes a while.
_wrapper_counts: dict[Site, int] = {}


def _chain(frame: FrameType | None) -> list[FrameType]:
    """From that frame out to the `for` statement that drives it, if there is one."""
    frames = []
    while frame:
        frames.append(frame)
        if not interpreter.is_generator(frame) and interpreter.is_asking(frame):
            break
        frame = frame.f_back
    return frames


def _site(chain: list[FrameType]) -> Site:
    return tuple((it.f_code, interpreter.place_of(it)) for it in chain)


def _refuse(frame: FrameType, why: str) -> NoReturn:
    raise RuntimeError(f"the loop at {frame.f_code.co_filename}:{frame.f_lineno} could not resume: {why}")


class Askers:
    def __init__(self, opened_at: dict[int, int], thread: int) -> None:
        """`opened_at` has the place of each frame, by its identity, when it called iter() on the loop."""
        self._opened_at, self._thread = opened_at, thread
        self._sites: dict[Site, int] = {}
        self._asks = 0
        # What each `enumerate` around the loop started from, and whether it is right around it.
        self._starts: list[int] = []
        self._are_direct = True
        # The generator inside the only one, by which that is found sooner.
        self._inside: Callable[[], object] = lambda: None
        self._statement: tuple[FrameType, int] | None = None
        # How often the loop had been asked when it was first asked from where it is now. None if often.
        self.lead: int | None = 0

    def note_ask(self, own: FrameType) -> None:
        """`own` is the frame of the loop's generator."""
        chain = _chain(own.f_back)
        site = _site(chain)
        self.lead = self._sites.get(site)
        # A prefetcher asks from a few places as it fills up, and then from the same one.
        if self.lead is None and self._asks < MOST_REWOUND:
            self.lead = self._sites[site] = self._asks
            self._look_at(own, chain, site)
        self._asks += 1

    def _look_at(self, own: FrameType, chain: list[FrameType], site: Site) -> None:
        if threading.get_ident() != self._thread:
            _refuse(chain[0], "another thread takes its batches. Put that prefetcher inside run.batches")
        for frame in chain:
            around = interpreter.loops_around(frame.f_code, interpreter.place_of(frame))
            before = self._opened_at.get(id(frame), -1)
            if holders.is_own(frame.f_globals) and around - interpreter.loops_around(frame.f_code, before):
                _refuse(frame, "a plain `for` takes items from ddpl's loop by hand. Let it go over that loop")
        last = chain[-1]
        self._statement = (last, interpreter.place_of(last)) if interpreter.is_asking(last) else None
        wrappers = []
        if _wrapper_counts.get(site):
            wrappers = interpreter.wrappers_around([own, *chain], only_new=True)
        if len(wrappers) != _wrapper_counts.get(site):
            wrappers = interpreter.wrappers_around([own, *chain])
            _wrapper_counts[site] = len(wrappers)
        for wrapper in wrappers:
            first, *others = interpreter.wrapped_by(wrapper)
            is_sound = not isinstance(first, Source) and all(isinstance(it, Source) for it in others)
            if type(wrapper).__name__ == "islice" or not is_sound:
                name = type(wrapper).__name__
                _refuse(last, f"{name} would start afresh. Put it inside, as in run.batches({name}(...))")
        counters = [it for it in wrappers if type(it) is enumerate]
        if not all(interpreter.set_count(it, interpreter.count_of(it)) for it in counters):
            _refuse(last, "ddpl cannot move `enumerate` on in this Python. Count in a variable")
        self._starts = [*map(interpreter.count_of, counters)]
        if len(counters) == 1 and isinstance(inside := interpreter.wrapped_by(counters[0])[0], GeneratorType):
            self._inside = weakref.ref(inside)
        self._are_direct = self._asks == 0 and len(chain) == 1 and len(wrappers) == len(counters)

    def _counters(self, own: FrameType) -> list[Any]:
        """None is kept, since it would keep the loop from ending at a `break`."""
        if inside := self._inside():
            wrappers = gc.get_referrers(inside)
        else:
            wrappers = interpreter.wrappers_around([own, *_chain(own.f_back)]) if self._starts else []
        return [it for it in wrappers if type(it) is enumerate]

    def counts(self, done: int, own: FrameType | None) -> list[int]:
        """What each `enumerate` is to give after `done` items. Without `own`, the loop is not being asked."""
        if self._are_direct or not own:
            return [start + done for start in self._starts]
        return [*map(interpreter.count_of, self._counters(own))]

    def move_counts(self, counts: list[int] | None, done: int, own: FrameType) -> None:
        """A checkpoint of the first format has none, and its script expects them to start afresh."""
        counters = self._counters(own)
        if counts is not None:
            for at, counter in enumerate(counters):
                is_known = len(counts) == len(counters)
                interpreter.set_count(counter, counts[at] if is_known else self._starts[at] + done)
        self._starts = [interpreter.count_of(it) - done for it in counters]

    def how_it_was_left(self, own: FrameType) -> str | None:
        """While the loop is being closed: `break`, as for `return` too, `exit`, or None for an error."""
        if not self._statement or self._statement[0] not in interpreter.stack(own):
            return None
        if interpreter.is_leaving(*self._statement):
            return "break"
        # An exit from a signal's handler comes at any moment, and means that the work is not done.
        if any(holders.is_own(getattr(it, "__globals__", {})) for it in _handlers()):
            return None
        exits = [it for it in gc.get_objects() if type(it) is SystemExit]
        return "exit" if exits and not any(it.code for it in exits) else None


def _handlers() -> Iterator[Any]:
    for handler in map(signal.getsignal, _STOPPING_SIGNALS):
        handler = getattr(handler, "func", handler)
        yield handler if hasattr(handler, "__globals__") else getattr(type(handler), "__call__", None)  # noqa: B004


def generator_frames(own: FrameType) -> list[FrameType]:
    """Those between the loop and its `for` statement, such as a progress bar's or a prefetcher's."""
    return [it for it in _chain(own.f_back) if interpreter.is_generator(it)]


@contextlib.contextmanager
def visible_exits() -> Iterator[None]:
    """Before Python 3.12, the exception of `sys.exit` is no object until it is caught."""

    def exit(code: Any = None, /) -> NoReturn:
        raise SystemExit(code)

    theirs, sys.exit = sys.exit, exit
    try:
        yield
    finally:
        sys.exit = theirs if sys.exit is exit else sys.exit
