"""Notes the configs that rank 0 reads in the project, and those that any rank writes, which are none.

The launcher's `source/configs.rs` compares them when the next run starts.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

_constants = __import__("_ddpl_constants")
_frozen: Any = sys.modules.get("_ddpl_frozen")
RUN_DIR = os.environ["DDPL_RUN_DIR"]
NOTES = os.path.join(RUN_DIR, "logs", "configs")
HERE, *ROOTS = (os.path.join(it, "") for it in os.environ["_DDPL_SOURCE"].split("\n"))
ENDINGS = tuple(f".{it}" for it in _constants.CONFIGS)
EVENTS = {"open", "os.rename", "os.remove", "os.rmdir"}
# A script that reads more is reading a data set.
MAX_CONFIGS = 200
WORKER = os.getpid()
IS_READER = os.environ.get("RANK") == "0"

# The times of the files that this process has read.
_seen: dict[str, int] = {}


def entry(kind: str, path: str) -> str:
    name = path.removeprefix(HERE).replace("%", "%25").replace("/", "%2F")
    return os.path.join(NOTES, f"{kind}-{name}")


def is_written(path: str) -> bool:
    """By a listing, since this node may remember that the entry was missing."""
    with contextlib.suppress(OSError):
        return os.path.basename(entry("written", path)) in os.listdir(NOTES)
    return False


def _is_in_the_project(path: str) -> bool:
    root = next((it for it in ROOTS if path.startswith(it)), None)
    if root is None or path.startswith(os.path.join(RUN_DIR, "")):
        return False
    return not any(it in _constants.NO_SOURCE or it[0] == "." for it in path[len(root) :].split("/"))


def _note_write(path: str) -> None:
    """One that is not there yet will be newer than the experiment, which says the same."""
    is_frozen = _frozen and _frozen.copy_of(path)
    is_config = path.endswith(ENDINGS) and (_is_in_the_project(path) or os.path.exists(entry("read", path)))
    if is_frozen or (is_config and os.path.exists(path)):
        os.close(os.open(entry("written", path), os.O_WRONLY | os.O_CREAT, 0o600))


def _contents(path: str) -> bytes:
    """The hook passes over a call with O_NOCTTY, which is its own."""
    with open(os.open(path, os.O_RDONLY | os.O_NOCTTY), "rb") as file:
        return file.read()


def _note_read(path: str, source: str) -> None:
    found, copy = os.stat(source), entry("read", path)
    if path in _seen:
        # A script that looks again and again means the file to change.
        return _note_write(path) if _seen[path] != found.st_mtime_ns else None
    _seen[path] = found.st_mtime_ns
    if os.path.exists(copy):
        is_allowed = "DDPL_ALLOW_CHANGES" in os.environ or is_written(path)
        if not is_allowed and _contents(copy) != _contents(source):
            _refuse(path, copy)
    elif (
        found.st_size <= _constants.MAX_CONFIG_BYTES
        and _is_in_the_project(path)
        and found.st_mtime_ns <= os.stat(os.path.join(NOTES, "begun")).st_mtime_ns
    ):
        partial = os.path.join(NOTES, f".{os.getpid()}")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_contents(source))
        os.rename(partial, copy)


def _refuse(path: str, copy: str) -> None:
    """The file was edited after the launcher had looked, as before a restart. No handler may go on."""
    print(
        f"error: {path.removeprefix(HERE)} has changed since this job first read it, so it would mix two"
        f" experiments\n  help: put it back from {copy}, or pass --allow-changes",
        file=sys.stderr,
        flush=True,
    )
    os._exit(2)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS:
        return
    if event == "open":
        return _note(arguments[0], arguments[2])
    # The paths come first, and then the open directory from which each starts.
    count = len(arguments) // 2
    for name, directory in zip(arguments[:count], arguments[count:]):
        if directory in (-1, None):
            _note(name, os.O_WRONLY)


def _note(name: Any, flags: int) -> None:
    if isinstance(name, int) or flags & os.O_NOCTTY:
        return
    name, writes = os.fsdecode(name), flags & (os.O_WRONLY | os.O_RDWR)
    if name.startswith(NOTES) or not (name.endswith(ENDINGS) or (writes and _frozen)):
        return
    # The script's own call will meet the same trouble, if it matters.
    with contextlib.suppress(OSError, ValueError):
        source = os.path.abspath(name)
        path = _frozen.original_of(source) if _frozen else source
        if writes:
            _note_write(path)
        elif IS_READER and os.getpid() == WORKER and (len(_seen) < MAX_CONFIGS or path in _seen):
            _note_read(path, source)


def install() -> None:
    if os.path.isdir(NOTES):
        sys.addaudithook(_hear)
