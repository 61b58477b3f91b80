"""The run directory, and the checkpoints of one directory."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import _names

# ddpl removes such files from the checkpoints of its run directory when a run begins.
PARTIAL_PREFIX = ".ddpl-partial-"


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def run_dir() -> Path:
    """Where this job keeps its files, and finds them again after a requeue.

    Without ddpl it is ddpl-runs/ and the script's name.
    """
    script = Path(sys.argv[0] if sys.argv else "").stem or "python"
    path = Path(os.environ.get("DDPL_RUN_DIR") or Path("ddpl-runs", script))
    _names.make_directories(path)
    return path.absolute()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """For what is hidden. If it stays, it does no harm."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        # Some file systems have no links.
        sync(Path(shutil.copy(source, target)))


@dataclass(frozen=True)
class Series:
    """The checkpoints step-N and a suffix in one directory."""

    directory: Path
    suffix: str
    keep: int
    # A second save of a step is step-N.1. Otherwise it replaces the first.
    numbers_repeats: bool = False

    def listed(self) -> list[tuple[int, int, Path]]:
        """Each with its step and its repeat, the oldest first."""
        repeat = r"(?:\.([0-9]+))?" if self.numbers_repeats else "()"
        pattern = re.compile(f"step-([0-9]+){repeat}{re.escape(self.suffix)}")
        found = filter(None, map(pattern.fullmatch, _names.listed(self.directory)))
        return sorted((int(name[1]), int(name[2] or 0), self.directory / name[0]) for name in found)

    def path(self, step: int, repeat: int = 0) -> Path:
        return self.directory / f"step-{step}{f'.{repeat}' if repeat else ''}{self.suffix}"

    def hidden_path(self, purpose: str = "") -> Path:
        return self.directory / f"{PARTIAL_PREFIX}{purpose}{uuid.uuid4().hex}{self.suffix}"
