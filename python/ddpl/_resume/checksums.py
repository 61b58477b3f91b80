"""Telling by their contents whether values have changed, where nothing cheaper shows it."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
import zlib
from collections.abc import Collection, Container
from typing import Any

import torch

from . import generators, holders
from .holders import ATOMS, Kind, contents_of, kind_of
from .torch_internals import version_of

SMALL_BYTES = 1 << 20


def checksum_of(value: Any) -> Any:
    """Of a tensor or an array. None for an array that cannot be written to, or is a file's."""
    if not isinstance(value, torch.Tensor):
        numpy = sys.modules["numpy"]
        if not value.flags.writeable or isinstance(value, numpy.memmap):
            return None
        if value.dtype.hasobject:
            return digest_inside(value.ravel().tolist(), ())
        data = numpy.asarray(value).ravel("K").view("uint8")
        if len(data) <= SMALL_BYTES:
            return zlib.crc32(data)
        # A sum is many times faster, but sees no shuffle.
        rest = data[SMALL_BYTES : len(data) // 8 * 8]
        return zlib.crc32(data[:SMALL_BYTES]), int(rest.view("uint64").sum()), data[-8:].tobytes()
    data = value.detach().resolve_conj().resolve_neg().reshape(-1)
    data = (data if data.stride() == (1,) else data.new_empty(data.shape).copy_(data)).view(torch.uint8)
    is_aligned = data.numel() % 8 == data.storage_offset() % 8 == 0
    if is_aligned:
        return data.view(torch.int64).sum()
    whole = data.numel() // 8 * 8
    return data[:whole].clone().view(torch.int64).sum() + (data[whole:].long() * 251).cumsum(0).sum()


def is_flat(items: Collection[Any]) -> bool:
    """Whether they are numbers, text, or tuples of those. Nothing inside them can then change."""
    kinds = {*map(type, items)}
    if kinds == {tuple}:
        kinds = {*map(type, itertools.chain.from_iterable(items))}
    return kinds <= ATOMS


class _Digester(pickle.Pickler):
    """Pickle goes through built-in collections at the speed of C, and asks about everything else."""

    def __init__(self, known: Container[int]) -> None:
        super().__init__(self, 4)
        self._known, self._seen = known, set[int]()
        # Not entered at once, since a chain of objects can be deeper than the stack.
        self.waiting: list[Any] = []
        self.digest = 0

    def write(self, data: Any) -> None:
        self.digest = zlib.crc32(data, self.digest)

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if id(value) not in self._known and id(value) not in self._seen:
            self._seen.add(id(value))
            self.waiting.append(_inside(value))
        return tuple, (id(value),)


def _inside(value: Any) -> Any:
    kind = kind_of(value)
    if kind is Kind.TENSOR:
        return version_of(value)
    if kind is Kind.ARRAY:
        return checksum_of(value)
    if kind is Kind.GENERATOR:
        return generators.digest_of(value)
    is_entered = kind is Kind.OBJECT and holders.is_state(value)
    return contents_of(value) if is_entered or kind in (Kind.SEQUENCE, Kind.MAPPING) else None


def digest_inside(contents: Any, known: Container[int]) -> int:
    """Of all that those contents hold, at any depth, less the objects that are known by their identities."""
    digester = _Digester(known)
    digester.waiting = [contents]
    with contextlib.suppress(RecursionError):
        while waiting := digester.waiting:
            digester.waiting = []
            digester.dump(waiting)
    return digester.digest
