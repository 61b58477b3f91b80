"""Any value of a script as a tree of plain ones, and back. Making one again calls none of its code.

A number, a text or None stands for itself. Anything else is a list that begins with its kind.
"""

from __future__ import annotations

import datetime
import functools
import os
import sys
import time
from typing import Any

# Where a variable has no value.
ABSENT: Any = object()
FRESH = ["fresh"]
_YEAR_S = 365 * 86400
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


def _start_of_the_process() -> float:
    with open("/proc/self/stat") as stat:
        ticks = int(stat.read().rpartition(")")[2].split()[19])
    return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


_STARTED = _start_of_the_process()


def named(module: str, name: str) -> Any:
    return functools.reduce(
        lambda it, part: getattr(it, part, ABSENT), name.split("."), sys.modules.get(module)
    )
