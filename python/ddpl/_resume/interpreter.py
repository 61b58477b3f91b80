"""What only CPython's insides can tell or do. The tests run this on the oldest and the newest Python."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import gc
import inspect
import itertools
import linecache
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, GeneratorType
from typing import Any, TypeVar

T = TypeVar("T")
_CACHE = dis.opmap.get("CACHE")
_FOR_ITER = dis.opmap["FOR_ITER"]
# What drops a `for` statement's iterator at a `break` or a `return`.
_DROPS = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in dis.opmap}
_WRAPPERS = (enumerate, zip, map, filter, itertools.islice)


def stack(frame: FrameType | None) -> list[FrameType]:
    """From that one outward."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def place_of(frame: FrameType) -> int:
    """The instruction that it is at. Python 3.11 and 3.12 may point into the cache behind that."""
    code, place = frame.f_code.co_code, frame.f_lasti
    while place > 0 and code[place] == _CACHE:
        place -= 2
    return place


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def read_locals(frame: FrameType) -> dict[str, Any]:
    found = dict(frame.f_locals)
    _drop_snapshot(frame)
    return found


def write_local(frame: FrameType, name: str, value: object) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _drop_snapshot(frame)


def _drop_snapshot(frame: FrameType) -> None:
    """It would keep the last batch's tensors alive. The script may hold it, though, from `locals()`."""
    if sys.version_info < (3, 13) and is_function(frame):
        snapshot = frame.f_locals
        if sys.getrefcount(snapshot) <= 3 and not sys.gettrace():
            snapshot.clear()


@functools.cache
def _for_statements(code: CodeType) -> dict[int, int]:
    """Where each asks for its next item, and where it ends."""
    found, start = {}, None
    for it in dis.get_instructions(code):
        start = it.offset if start is None else start
        if it.opcode == _FOR_ITER:
            # Python 3.9 may count a long jump's prefix as the place.
            found[start] = found[it.offset] = it.argval
        start = start if it.opcode == dis.EXTENDED_ARG else None
    return found


def is_asking(frame: FrameType) -> bool:
    """Whether a `for` statement of it waits for its next item."""
    return place_of(frame) in _for_statements(frame.f_code)


def loops_around(code: CodeType, place: int) -> set[int]:
    """The ends of the `for` statements that have that place in their bodies."""
    statements = _for_statements(code)
    return {end for start, end in statements.items() if start < place < end} - {statements.get(place)}


def is_leaving(frame: FrameType, asked_at: int) -> bool:
    """Whether it leaves that `for` statement by `break` or `return`, and not for an exception."""
    if asked_at not in _for_statements(frame.f_code) or frame.f_code.co_code[place_of(frame)] not in _DROPS:
        return False
    # A handler drops things too, as it begins. From Python 3.12 on, its `break` is set apart from the loop.
    is_inside = asked_at < place_of(frame) < _for_statements(frame.f_code)[asked_at]
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return is_inside or line.split()[:1] in (["break"], ["return"])


def lines_before(frame: FrameType) -> list[int]:
    """Of the instructions up to the one that it is at, the nearest first."""
    starts = dis.findlinestarts(frame.f_code)
    return [line for place, line in starts if line and place <= place_of(frame)][::-1]


def instances_of(kind: type[T]) -> list[T]:
    """All in this process."""
    everything = gc.get_objects()
    kinds = {it for it in {*map(type, everything)} if kind in it.__mro__}
    return [*itertools.compress(everything, map(kinds.__contains__, map(type, everything)))]


@contextlib.contextmanager
def jump(frame: FrameType, line: int, block: range, arrived: Callable[[FrameType], None]) -> Iterator[None]:
    """Moves a frame to that line as a debugger does, once it is in the same block.

    Python would also allow a jump from a `for` into a `with`, and take the iterator for the manager.
    """
    tracer, frames_tracer = sys.gettrace(), frame.f_trace

    def stop_tracing() -> None:
        frame.f_trace = frames_tracer
        sys.settrace(tracer)

    def trace(_: FrameType, event: str, __: object) -> Any:
        if event != "line" or frame.f_lineno not in block:
            return trace
        try:
            # Python warns that it gives unset variables a value.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                frame.f_lineno = line  # type: ignore[misc]
        except ValueError:
            return trace
        arrived(frame)
        return stop_tracing()

    frame.f_trace = trace
    sys.settrace(lambda *_: None)
    try:
        yield
    finally:
        stop_tracing()


def wrapped_by(wrapper: object) -> list[Any]:
    if type(wrapper) in (enumerate, zip, map):
        return [it for it in wrapper.__reduce__()[1] if hasattr(it, "__next__")]
    return [it for it in gc.get_referents(wrapper) if hasattr(it, "__next__")]


def wrappers_around(frames: Iterable[FrameType], *, only_new: bool = False) -> list[Any]:
    """The built-in iterators, such as `enumerate`, through which those frames are being asked."""
    # A list display would hold itself, and with that keep the loop from ending at a `break`.
    everything = gc.get_objects(0) + gc.get_objects(1) if only_new else gc.get_objects()
    is_wrapper = map(frozenset(_WRAPPERS).__contains__, map(type, everything))
    left, found = [*itertools.compress(everything, is_wrapper)], []
    for frame in frames:
        is_method = frame.f_code.co_name == "__next__" and frame.f_code.co_argcount
        asked = [read_locals(frame).get(frame.f_code.co_varnames[0])] if is_method else []

        def is_asked(it: Any, frame: FrameType = frame, asked: list[Any] = asked) -> bool:
            return (type(it) is GeneratorType and it.gi_frame is frame) or any(it is one for one in asked)

        while outer := [it for it in left if any(map(is_asked, wrapped_by(it)))]:
            asked += outer
            found += outer
            left = [it for it in left if it not in outer]
    return found


def count_of(counter: enumerate[Any]) -> int:
    count: int = counter.__reduce__()[1][1]  # type: ignore[assignment]
    return count


def _references_to_inside(counter: enumerate[Any]) -> int:
    return sys.getrefcount(wrapped_by(counter)[0])


def weak_counter(counter: enumerate[Any]) -> Callable[[], Any]:
    """A weak reference, which `enumerate` does not have. It gives None if it cannot be sure.

    A generator that nothing else holds lives exactly as long as the `enumerate` around it.
    """
    is_its_own = _references_to_inside(counter) == _references_to_inside(enumerate(it for it in range(0)))
    if not is_its_own or type(wrapped_by(counter)[0]) is not GeneratorType:
        return lambda: None
    inside, address = weakref.ref(wrapped_by(counter)[0]), id(counter)
    return lambda: inside() and ctypes.cast(address, ctypes.py_object).value


def set_count(counter: enumerate[Any], count: int) -> bool:
    """False if this Python keeps the count elsewhere than right after the object's header."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value == count_of(counter):
        field.value = count
    return count_of(counter) == count
