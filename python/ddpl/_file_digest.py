"""A digest of a script's file, by which `ddpl verify` compares two runs."""

from __future__ import annotations

import hashlib
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class _Object(list):  # type: ignore[type-arg]
    """Stands for any class or function in a pickle, and only notes what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.extend(arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.append((key, value))

    def __call__(self, *arguments: Any) -> _Object:
        return _Object(self, *arguments)

    __setstate__ = list.append
    __hash__ = object.__hash__  # type: ignore[assignment]


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        super().__init__(archive.open(name))
        self._archive, self._storages = archive, name.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> Any:
        return _Object

    def persistent_load(self, storage: Any) -> int:
        return self._archive.getinfo(f"{self._storages}/{storage[2]}").CRC


def _numbers(value: Any, around: tuple[int, ...] = ()) -> Iterator[float]:
    if isinstance(value, (int, float)):
        yield value
    elif isinstance(value, (list, tuple, dict)) and id(value) not in around:
        for part in sorted(value.items(), key=lambda it: repr(it[0])) if isinstance(value, dict) else value:
            yield from _numbers(part, (*around, id(value)))


def digest_of(path: Path) -> str:
    """The bytes of `torch.save` also tell which equal values were one object, so only its numbers count."""
    digest = hashlib.sha256()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickles = [it for it in archive.namelist() if it.endswith("/data.pkl")]
            parts = [_Reader(archive, it).load() for it in pickles] or [it.CRC for it in archive.infolist()]
            digest.update(repr([*_numbers(parts)]).encode())
    else:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()
