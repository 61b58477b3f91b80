"""Noting the files that a script writes, so that they can be put back as they were."""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._files import PARTIAL_PREFIX, remove

_STARTED = time.time()
# Functions that open a file in compiled code, which Python does not hear of, and where each has its path.
_COMPILED_WRITERS = [
    ("torch.serialization", "_open_zipfile_writer", 0),
    ("safetensors.torch", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
]
_plain_open = io.open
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
    _watch_compiled_writers()


def _below(directory: int | None, path: Any) -> Path:
    """As in `shutil.rmtree`, a path may start from an open directory."""
    return Path("" if directory in (-1, None) else f"/proc/self/fd/{directory}", os.fsdecode(path))


def _note(path: Any, only_appends: bool = False) -> None:
    if isinstance(path, (str, bytes, os.PathLike)) and not getattr(_inside, "is_noting", False):
        for files in _watching:
            with _unheard():
                files.note(os.path.realpath(os.fsdecode(path)), only_appends)


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    _inside.is_noting = True
    try:
        # The script's own call will meet the same trouble, if it matters.
        with contextlib.suppress(OSError, ValueError):
            yield
    finally:
        _inside.is_noting = False


def _watch_compiled_writers() -> None:
    for module, name, index in _COMPILED_WRITERS:
        theirs = getattr(sys.modules.get(module), name, None)
        if theirs and getattr(theirs, "func", None) is not _note_and_write:
            setattr(sys.modules[module], name, functools.partial(_note_and_write, theirs, index))


def _note_and_write(write: Callable[..., Any], index: int, *arguments: Any, **options: Any) -> Any:
    for path in arguments[index : index + 1]:
        _note(path)
    return write(*arguments, **options)


def _open_and_count(*arguments: Any, **options: Any) -> Any:
    """Another job may add to the same file, as to a sweep's common table. Only ours may be cut off again."""
    file = _plain_open(*arguments, **options)
    buffer = getattr(file, "buffer", file)
    raw = getattr(buffer, "raw", buffer)
    if "a" in raw.mode and isinstance(raw.name, (str, bytes)) and not getattr(_inside, "is_noting", False):
        # Not a method of the file, which would then be closed only by the garbage collector.
        raw.write = functools.partial(_append, raw.fileno(), os.path.realpath(os.fsdecode(raw.name)))
    return file


def _append(descriptor: int, path: str, data: Any) -> int:
    count = os.write(descriptor, data)
    for files in _watching:
        with _unheard():
            files.note_appended(path, count)
    return count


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
        if io.open is builtins.open is _plain_open:
            # Like the built-in one, a partial does not become a method in a class.
            io.open = builtins.open = functools.partial(_open_and_count)
        _watch_compiled_writers()

    def _note_on(self, path: str) -> Path:
        return self._directory / hashlib.sha256(os.fsencode(path)).hexdigest()

    def note(self, path: str, only_appends: bool) -> None:
        if path.startswith(("/dev/", "/proc/", "/sys/")) or "/__pycache__" in path or PARTIAL_PREFIX in path:
            return
        found = os.stat(path) if os.path.exists(path) else None
        if found and not stat.S_ISREG(found.st_mode):
            return
        note = self._note_on(path)
        is_old = (found and found.st_mtime < _STARTED) or note.with_suffix(".json").exists()
        if self._only_old and not is_old:
            return
        self._directory.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), note.with_suffix(".json").open("x") as file:
            json.dump([path, found and found.st_size], file)
        size = json.loads(note.with_suffix(".json").read_text())[1]
        if size is not None and not note.exists() and not only_appends:
            shutil.copy2(path, note)
            if found and found.st_size > size:
                os.truncate(note, size)

    def note_appended(self, path: str, count: int) -> None:
        if self._note_on(path).with_suffix(".json").exists():
            with self._note_on(path).with_suffix(".appended").open("a") as counts:
                print(count, file=counts)

    def appended(self) -> Counter[str]:
        """How many bytes the script has added to each file."""
        counts = ((path, note.with_suffix(".appended")) for path, _, note in self.noted())
        return Counter({path: sum(map(int, it.read_text().split())) for path, it in counts if it.exists()})

    def noted(self) -> Iterator[tuple[str, int | None, Path]]:
        """Each with its size before, if it existed, and its copy, unless it was only added to."""
        for note in self._directory.glob("*.json"):
            with contextlib.suppress(ValueError):
                path, size = json.loads(note.read_text())
                yield path, size, note.with_suffix("")

    def undo(self, appended: Counter[str] | None = None) -> None:
        """A file that is still open, such as a log, is left as it is. `appended` is that of all ranks."""
        if self in _watching:
            _watching.remove(self)
        if not _watching and getattr(io.open, "func", None) is _open_and_count:
            io.open = builtins.open = _plain_open
        still_open, appended = _open_files(), appended or self.appended()
        for path, size, copy in sorted(self.noted(), key=lambda note: note[0], reverse=True):
            if path in still_open:
                continue
            if size is None:
                with contextlib.suppress(OSError):
                    os.rmdir(path) if os.path.isdir(path) else os.remove(path)
            elif copy.exists():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.move(copy, path)
            elif os.path.exists(path) and os.path.getsize(path) == size + appended[path] > size:
                os.truncate(path, size)
        remove(self._directory)
