"""The run directory, and checkpoints that are either whole or absent."""

from __future__ import annotations

import errno
import glob
import os
import re
import shutil
import sys
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ._channel import channel
from ._trial import trial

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
    if path.is_dir():
        # Out of sight first: half a directory would pass for a checkpoint.
        shutil.rmtree(path.replace(path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}")))
    else:
        path.unlink(missing_ok=True)


def _move_into(source: Path, target: Path) -> None:
    """Adds a directory's files to those of another."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.is_dir() and not path.is_symlink():
            _move_into(path, target / path.name)
        else:
            path.replace(target / path.name)
    sync(target)


# Directories of the save that is due, to which other ranks may yet add.
_unpublished: list[Callable[[], None]] = []
_writes: Counter[Path] = Counter()


def publish_shared() -> None:
    while _unpublished:
        _unpublished.pop(0)()


class _StagingDir:
    """A hidden directory, in which the ranks that write one checkpoint put their files together."""

    def __init__(self, whole: Path) -> None:
        _writes[whole] += 1
        launch = ["DDPL_RUN_NUMBER", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"]
        token = zlib.crc32(repr([*map(os.environ.get, launch), _writes[whole]]).encode())
        self.whole, self.path = whole, whole.with_name(f"{PARTIAL_PREFIX}{token:08x}-{whole.name}")
        # It stays if the rank fails, and so keeps the checkpoint from being published.
        self.mark = self.path / f"writing-{rank()}"
        # A rank that leaves may remove the directory in between.
        for _ in range(100):
            with suppress(FileNotFoundError, FileExistsError):
                self.path.mkdir(exist_ok=True)
                self.mark.touch()
                return
        raise OSError(f"cannot write in {self.path}")

    def has_company(self) -> bool:
        return any(path != self.mark for path in self.path.iterdir())

    def leave(self, is_shared: bool) -> None:
        self.mark.unlink()
        if not is_shared:
            with suppress(OSError):
                self.path.rmdir()

    def take_files(self, target: Path) -> bool:
        """True for one rank, when no rank is writing."""
        try:
            if any(self.path.glob("writing-*")):
                return False
            (self.path / "files").rename(target)
        except FileNotFoundError:
            return False
        return True

    def is_first_to_publish(self) -> bool:
        try:
            (self.path / "published").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


class Checkpoints:
    """The files step-N.pt in a directory, by default checkpoints/ in the run directory."""

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, suffix: str = ".pt", keep: int = 3
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}")
        self.directory = run_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        if trial and run_dir() not in self.directory.parents:
            # A trial leaves the user's own checkpoints alone.
            self.directory = run_dir() / self.directory.relative_to("/")
        self._suffix, self._keep = suffix, keep

    def _by_step(self) -> list[tuple[int, Path]]:
        name = re.compile(rf"step-([0-9]+){re.escape(self._suffix)}")
        paths = self.directory.iterdir() if self.directory.exists() else ()
        return sorted((int(match[1]), path) for path in paths if (match := name.fullmatch(path.name)))

    def newest(self) -> Path | None:
        """The checkpoint of the highest step, if there is any."""
        # A lone writer expects to find what it has just written.
        publish_shared()
        return next((path for _, path in reversed(self._by_step())), None)

    def _partial(self) -> Path:
        return self.directory / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}{self._suffix}"

    @contextmanager
    def write(self, step: int) -> Iterator[Path]:
        """Gives a temporary path for a file or a directory, which is the checkpoint once the block ends.

        Only then are older ones removed. If several ranks each write a directory, they become one
        when all have finished: in a save that was due, at `checkpoint_done`.
        """
        self.directory.mkdir(parents=True, exist_ok=True)
        partial, whole = self._partial(), self.directory / f"step-{step}{self._suffix}"
        staging = _StagingDir(whole) if int(os.environ.get("WORLD_SIZE", "1")) > 1 else None
        try:
            yield partial
            # A rank may have nothing to add to what others write.
            has_no_part = staging is not None and not partial.exists() and staging.has_company()
            is_shared = staging is not None and (has_no_part or partial.is_dir())
            if not has_no_part:
                for path in [*(partial.rglob("*") if partial.is_dir() else ()), partial]:
                    sync(path)
            if staging and partial.is_dir():
                _move_into(partial, staging.path / "files")
            if staging:
                staging.leave(is_shared)
            if not (staging and is_shared):
                self._publish(partial, whole, step)
            elif channel.owes_a_save():
                _unpublished.append(lambda: self._publish_shared(staging, step))
            else:
                self._publish_shared(staging, step)
        finally:
            remove(partial)

    def _publish_shared(self, staging: _StagingDir, step: int) -> None:
        partial = self._partial()
        if not staging.take_files(partial):
            return
        if staging.is_first_to_publish():
            self._publish(partial, staging.whole, step)
        else:
            # Outside a save that was due, nothing told the first rank to wait for this one.
            _move_into(partial, staging.whole)
            remove(partial)

    def _publish(self, partial: Path, whole: Path, step: int) -> None:
        if whole.is_dir():
            remove(whole)
        partial.replace(whole)
        sync(self.directory)
        for path in [path for other, path in self._by_step() if other <= step][: -self._keep]:
            remove(path)
            for staging in self.directory.glob(f"{PARTIAL_PREFIX}*-{glob.escape(path.name)}"):
                shutil.rmtree(staging, ignore_errors=True)
