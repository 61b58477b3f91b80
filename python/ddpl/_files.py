"""The run directory, and checkpoints that are either whole or absent."""

from __future__ import annotations

import errno
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# ddpl removes such files from the checkpoints of its run directory when a run begins.
PARTIAL_PREFIX = ".ddpl-partial-"


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def run_dir() -> Path:
    """Where this job keeps its files, and finds them again after a requeue.

    Without ddpl it is ddpl-runs/ and the script's name.
    """
    script = Path(sys.argv[0] if sys.argv else "").stem or "python"
    path = Path(os.environ.get("DDPL_RUN_DIR") or Path("ddpl-runs", script))
    path.mkdir(parents=True, exist_ok=True)
    return path.absolute()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a directory.
        if error.errno != errno.EINVAL:
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        # Out of sight first: half a directory would pass for a checkpoint.
        shutil.rmtree(path.replace(path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}")))
    else:
        path.unlink(missing_ok=True)


class Checkpoints:
    """The files step-N.pt in a directory, by default checkpoints/ in the run directory."""

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, suffix: str = ".pt", keep: int = 3
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}")
        self.directory = run_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        self._suffix, self._keep = suffix, keep

    def _by_step(self) -> list[tuple[int, Path]]:
        name = re.compile(rf"step-([0-9]+){re.escape(self._suffix)}")
        paths = self.directory.iterdir() if self.directory.exists() else ()
        return sorted((int(match[1]), path) for path in paths if (match := name.fullmatch(path.name)))

    def newest(self) -> Path | None:
        """The checkpoint of the highest step, if there is any."""
        return next((path for _, path in reversed(self._by_step())), None)

    @contextmanager
    def write(self, step: int) -> Iterator[Path]:
        """Gives a temporary path for a file or a directory, which is the checkpoint once the block ends.

        Only then are older ones removed. One rank writes; for a file for each, give each a suffix.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        partial = self.directory / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{self._suffix}"
        try:
            yield partial
            for path in [*(partial.rglob("*") if partial.is_dir() else ()), partial]:
                _sync(path)
            whole = self.directory / f"step-{step}{self._suffix}"
            if whole.is_dir():
                _remove(whole)
            partial.replace(whole)
            _sync(self.directory)
        finally:
            _remove(partial)
        for path in [path for other, path in self._by_step() if other <= step][: -self._keep]:
            _remove(path)
