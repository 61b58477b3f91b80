"""The code that asks one of ddpl's loops for its items: a `for` statement, and whatever is in between."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from . import holders, interpreter
from .passes import MOST_REWOUND
from .scopes import Place
from .sources import Source

# The identity of each frame's code, and the place in it. Hashing the code itself would slow each step.
Site = tuple[tuple[int, int], ...]
# How many built-in iterators are around the loop that is asked from there. Finding out takes a while.
_wrapper_counts: dict[object, int] = {}


class Statement(NamedTuple):
    """The `for` statement that drives a loop."""

    frame: FrameType
    place: int
    line: int


def _chain(frame: FrameType | None) -> list[FrameType]:
    """From that frame out to the `for` statement that drives it, if there is one."""
    frames = []
    while frame:
        frames.append(frame)
        if not interpreter.is_generator(frame) and interpreter.is_asking(frame):
            break
        frame = frame.f_back
    return frames


def refuse(frame: FrameType, why: str) -> NoReturn:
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
        self._found_counters: list[Callable[[], Any]] = []
        self.statement: Statement | None = None
        # How often the loop had been asked when it was first asked from where it is now. None if often.
        self.lead: int | None = 0

    def note_ask(self, own: FrameType) -> None:
        """`own` is the frame of the loop's generator."""
        chain = _chain(own.f_back)
        site: Site = tuple((id(it.f_code), interpreter.place_of(it)) for it in chain)
        self.lead = self._sites.get(site)
        # A prefetcher asks from a few places as it fills up, and then from the same one.
        if self.lead is None and self._asks < MOST_REWOUND:
            self.lead = self._sites[site] = self._asks
            self._look_at(own, chain)
        self._asks += 1

    def _look_at(self, own: FrameType, chain: list[FrameType]) -> None:
        if threading.get_ident() != self._thread:
            refuse(chain[0], "another thread takes its batches. Put that prefetcher inside run.batches")
        for frame in chain:
            around = interpreter.loops_around(frame.f_code, interpreter.place_of(frame))
            before = self._opened_at.get(id(frame), -1)
            if holders.is_own(frame.f_globals) and around - interpreter.loops_around(frame.f_code, before):
                refuse(frame, "a plain `for` takes items from ddpl's loop by hand. Let it go over that loop")
        last = chain[-1]
        is_asking = interpreter.is_asking(last)
        self.statement = Statement(last, interpreter.place_of(last), last.f_lineno) if is_asking else None
        wrappers, site = [], tuple((it.f_code, interpreter.place_of(it)) for it in chain)
        if _wrapper_counts.get(site):
            wrappers = interpreter.wrappers_around([own, *chain], only_new=True)
        if len(wrappers) != _wrapper_counts.get(site):
            wrappers = interpreter.wrappers_around([own, *chain])
            _wrapper_counts[site] = len(wrappers)
        for wrapper in wrappers:
            if not _goes_on(wrapper):
                name = type(wrapper).__name__
                refuse(last, f"{name} would start afresh. Put it inside, as in run.batches({name}(...))")
        counters = [it for it in wrappers if type(it) is enumerate]
        if not all(interpreter.set_count(it, interpreter.count_of(it)) for it in counters):
            refuse(last, "ddpl cannot move `enumerate` on in this Python. Count in a variable")
        self._starts = [*map(interpreter.count_of, counters)]
        self._found_counters = [*map(interpreter.weak_counter, counters)]
        self._are_direct = self._asks == 0 and len(chain) == 1 and len(wrappers) == len(counters)

    def _counters(self, own: FrameType) -> list[Any]:
        """None is kept, since it would keep the loop from ending at a `break`."""
        counters = [find() for find in self._found_counters]
        if None not in counters:
            return counters
        wrappers = interpreter.wrappers_around([own, *_chain(own.f_back)])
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


def _goes_on(wrapper: object) -> bool:
    """Whether that built-in iterator around a loop gives the same items after a resume."""
    first, *others = interpreter.wrapped_by(wrapper)
    is_sound = not isinstance(first, Source) and all(isinstance(it, Source) for it in others)
    return is_sound and type(wrapper).__name__ != "islice"


def generator_frames(own: FrameType) -> list[FrameType]:
    """Those between the loop and its `for` statement, such as a progress bar's or a prefetcher's."""
    return [it for it in _chain(own.f_back) if interpreter.is_generator(it)]


def place_of_script(frame: FrameType) -> Place:
    """From a loop's own frame, or from that of its `for` statement."""
    return interpreter.stack(frame), generator_frames(frame) if interpreter.is_generator(frame) else []
