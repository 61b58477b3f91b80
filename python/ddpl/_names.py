"""Looking for files that another node has made.

A client of a network file system remembers for up to a minute that a name was not there. A listing
of the parent asks the server. After one, NFS forgets at once, and FUSE in its own time.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

# Longer than any common client keeps a name.
CACHE_TIMEOUT_S = 90


def listed(directory: Path) -> list[str]:
    """The names in a directory, which are none if it does not exist."""
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return os.listdir(directory) if exists(directory) else []


def _is_listed(path: Path) -> bool:
    # A parent that may not be listed leaves only the cache's word.
    with suppress(OSError):
        return path.name in listed(path.parent)
    return False


def exists(path: Path) -> bool:
    """After True, this node can open the path."""
    path = path.absolute()
    await_sight(path, lambda: os.path.lexists(path) or not _is_listed(path) or os.path.lexists(path))
    return path.exists()


def await_sight(path: Path, is_seen: Callable[[], bool]) -> None:
    """For what another node has seen. Some clients cache their listings too."""
    deadline = time.monotonic() + CACHE_TIMEOUT_S
    while not is_seen():
        if time.monotonic() > deadline:
            raise OSError(
                f"rank {os.environ.get('RANK', 0)} still does not see {path} after {CACHE_TIMEOUT_S} s."
                " Keep it on a file system that all nodes share"
            )
        time.sleep(0.2)


def make_directories(path: Path) -> None:
    """Other nodes may be making the same ones."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, FileNotFoundError):
        exists(path)
        path.mkdir(parents=True, exist_ok=True)
