"""Noting the files that a script writes, so that they can be put back as they were."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import stat
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._files import PARTIAL_PREFIX, remove

_STARTED = time.time()
_APPEND_S = 1
_WRITES = os.O_WRONLY | os.O_RDWR
_watching: list[WrittenFiles] = []
_inside = threading.local()


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching or event not in ("open", "os.rename", "os.remove", "os.mkdir", "import"):
        return
    if event == "open" and arguments[2] & _WRITES:
        _note(arguments[0], only_appends=bool(arguments[2] & os.O_APPEND))
    elif event == "os.rename":
        source, target = _below(arguments[2], arguments[0]), _below(arguments[3], arguments[1])
        inside = (
            [it.relative_to(source) for it in source.rglob("*")] if PARTIAL_PREFIX not in source.name else []
        )
        for path in [Path(), *inside]:
            _note(source / path)
            _note(target / path)
    elif event in ("os.remove", "os.mkdir"):
        _note(_below(arguments[-1], arguments[0]))
    _watch_torch()


def _below(directory: int | None, path: Any) -> Path:
    """As in `shutil.rmtree`, a path may start from an open directory."""
    return Path("" if directory in (-1, None) else f"/proc/self/fd/{directory}", os.fsdecode(path))


def _note(path: Any, only_appends: bool = False) -> None:
    if isinstance(path, (str, bytes, os.PathLike)) and not getattr(_inside, "is_noting", False):
        _inside.is_noting = True
        try:
            for files in _watching:
                # The script's own call will meet the same trouble, if it matters.
                with contextlib.suppress(OSError, ValueError):
                    files.note(os.path.realpath(os.fsdecode(path)), only_appends)
        finally:
            _inside.is_noting = False


def _watch_torch() -> None:
    """`torch.save` opens its file in C++, which Python does not hear of."""
    module: Any = sys.modules.get("torch.serialization")
    theirs = getattr(module, "_open_zipfile_writer", None)
    if theirs and theirs.__module__ != __name__:
        module._open_zipfile_writer = lambda target: _note(target) or theirs(target)  # type: ignore[func-returns-value]


def _has_another_writer(path: str, note: Path) -> bool:
    """Whether it was added to well after this script last opened it, as a sweep's common table may be."""
    return os.path.getmtime(path) > note.with_suffix(".json").stat().st_mtime + _APPEND_S


def _open_files() -> set[str]:
    return {os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd")}


class WrittenFiles:
    _has_hook = False

    def __init__(self, directory: Path, *, only_old: bool) -> None:
        """Its notes and copies go into `directory`. With `only_old`, it notes only earlier runs' files."""
        self._directory, self._only_old = directory, only_old

    def watch(self) -> None:
        if not WrittenFiles._has_hook:
            WrittenFiles._has_hook = True
            sys.addaudithook(_hear)
        if self not in _watching:
            _watching.append(self)
        _watch_torch()

    def note(self, path: str, only_appends: bool) -> None:
        if path.startswith(("/dev/", "/proc/", "/sys/")) or "/__pycache__" in path or PARTIAL_PREFIX in path:
            return
        found = os.stat(path) if os.path.exists(path) else None
        if found and not stat.S_ISREG(found.st_mode):
            return
        note = self._directory / hashlib.sha256(os.fsencode(path)).hexdigest()
        is_old = (found and found.st_mtime < _STARTED) or note.with_suffix(".json").exists()
        if self._only_old and not is_old:
            return
        self._directory.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), note.with_suffix(".json").open("x") as file:
            json.dump([path, found and found.st_size], file)
        size = json.loads(note.with_suffix(".json").read_text())[1]
        if size is None or note.exists():
            return
        if not only_appends:
            shutil.copy2(path, note)
            if found and found.st_size > size:
                os.truncate(note, size)
        elif _has_another_writer(path, note):
            note.with_suffix(".json").write_text("")
        else:
            note.with_suffix(".json").touch()

    def noted(self) -> Iterator[tuple[str, int | None, Path]]:
        """Each with its size before, if it existed, and its copy, unless it was only added to."""
        for note in self._directory.glob("*.json"):
            with contextlib.suppress(ValueError):
                path, size = json.loads(note.read_text())
                yield path, size, note.with_suffix("")

    def undo(self) -> None:
        """A file that is still open, such as a log, is left as it is."""
        if self in _watching:
            _watching.remove(self)
        still_open = _open_files()
        for path, size, copy in sorted(self.noted(), key=lambda note: note[0], reverse=True):
            if path in still_open:
                continue
            if size is None:
                with contextlib.suppress(OSError):
                    os.rmdir(path) if os.path.isdir(path) else os.remove(path)
            elif copy.exists():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.move(copy, path)
            elif (
                os.path.exists(path) and os.path.getsize(path) > size and not _has_another_writer(path, copy)
            ):
                os.truncate(path, size)
        remove(self._directory)
