"""Leaves the exception that ends a worker in a file, by which its agent tells a node's fault from a bug.

Python keeps that exception in `sys.last_value`, so the script's `sys.excepthook` is left alone.
"""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import sys

MAX_TEXT = 16_000
TRACEBACK = "Traceback (most recent call last):"
# Python's functions that start a process.
FORKS = {"fork", "forkpty", "fork_exec", "_fork_exec", "posix_spawn", "posix_spawnp"}


def is_from_a_fork(error: BaseException) -> bool:
    """A lock or a socket that would block has the same errno."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry is not None and not FORKS.isdisjoint(entry.tb_frame.f_code.co_names)


def errnos(error: BaseException | None) -> list[int]:
    """Follows the chain of causes that a traceback would show."""
    numbers, seen = [], set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # These two modules put numbers of their own there.
        is_systems = isinstance(error, OSError) and type(error).__module__ not in ("ssl", "socket")
        number = getattr(error, "errno", None)
        if is_systems and type(number) is int and (number != errno.EAGAIN or is_from_a_fork(error)):
            numbers.append(number)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return numbers


def telling_line(text: str) -> str:
    """Returns "Type: message". A DataLoader's message quotes its child's traceback, which says more."""
    lines = text.rpartition(TRACEBACK)[2].splitlines()
    return next((line for line in lines if line[:1].strip()), text.partition("\n")[0])


def record(path: str, worker: int) -> None:
    error = getattr(sys, "last_value", None)
    if error is None or os.getpid() != worker:
        return
    # Whatever fails here, the script's own traceback must stay the last thing that it prints.
    with contextlib.suppress(Exception):
        import json

        text = f"{type(error).__name__}: {error}".removesuffix(": ").encode(errors="replace").decode()
        line = telling_line(text)[:MAX_TEXT]
        if len(text) > 2 * MAX_TEXT:
            text = f"{text[:MAX_TEXT]}\n{text[-MAX_TEXT:]}"
        with open(path, "w") as file:
            json.dump({"errnos": errnos(error), "text": text, "line": line}, file)


def install() -> None:
    path = os.environ["DDPL_SOCKET"] + ".exception"
    atexit.register(record, path, os.getpid())
    # A shell script has got over the failure of an earlier Python.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
