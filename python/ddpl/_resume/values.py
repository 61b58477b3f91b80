"""Any value of a script as a tree of plain ones, and back. Making one again calls none of its code.

A number, a text or None stands for itself. Anything else is a list that begins with its kind.
"""

from __future__ import annotations

import datetime
import functools
import os
import re
import sys
import time
from typing import Any

# Where a variable has no value.
ABSENT: Any = object()
FRESH = ["fresh"]
_YEAR_S = 365 * 86400
_PID = re.compile("pid|process(?!ed)", re.IGNORECASE)
BY_FIELDS: dict[type, tuple[str, ...]] = {
    complex: ("real", "imag"),
    range: ("start", "stop", "step"),
    datetime.timedelta: ("days", "seconds", "microseconds"),
}


def is_clock(value: object) -> bool:
    """Whether it may be a reading that this process has taken, or a deadline."""
    if type(value) not in (int, float) or not 1 < value < 2**63:  # type: ignore[operator]
        return False
    seconds: Any = value / 1e9 if type(value) is int and value > 1e11 else value
    # A count, as of tokens, may pass by the date.
    if type(value) is int:
        return bool(time.time() - (time.monotonic() - _STARTED) - 1 <= seconds <= time.time()) or (
            value > 1e11 and _STARTED <= seconds <= time.monotonic()
        )
    return bool(abs(seconds - time.time()) < _YEAR_S or _STARTED <= seconds <= time.monotonic())


def with_own_pid(pairs: list[list[Any]]) -> list[list[Any]]:
    """Those keys and nodes of one holder, which may make its generator anew if it is in another process.

    It must still do so if it has something else, such as a file, that a resume leaves it to make again.
    """
    nodes = [it for _, it in pairs if type(it) is list]
    has_generator = any(it[0] == "new" and it[2] == "generator" for it in nodes)
    if not has_generator or any(it[0] in ("fresh", "unsaved") for it in nodes):
        return pairs
    # A count may pass by that number, so the name must tell too.
    keys = [key for key, it in pairs if type(it) is int and it == os.getpid() and _PID.search(str(key))]
    return [[key, ["pid"] if key in keys else it] for key, it in pairs]


def _start_of_the_process() -> float:
    with open("/proc/self/stat") as stat:
        ticks = int(stat.read().rpartition(")")[2].split()[19])
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


_STARTED = _start_of_the_process()


def named(module: str, name: str) -> Any:
    return functools.reduce(
        lambda it, part: getattr(it, part, ABSENT), name.split("."), sys.modules.get(module)
    )
