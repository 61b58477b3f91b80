"""What `run.batches` was given, as a part of the state.

The code above an inner loop runs again after a resume, but with later weights. If those choose the data,
it would make other data than the first time. So what it has made for the loop is saved, and takes its place.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

import torch

from . import holders, interpreter, iterators, passes
from .holders import Kind, kind_of

# A range is a value.
_IN_MEMORY = (Kind.VALUE, Kind.SEQUENCE, Kind.TENSOR, Kind.ARRAY)


class LoopData:
    def __init__(self, batches: Iterable[Any], *, is_in_an_epoch: bool) -> None:
        """Before its first item is taken."""
        self.batches = batches
        self.opened: passes.Pass | None = None
        self.is_in_an_epoch = is_in_an_epoch
        # What the items follow from. Taking them leaves it as it is.
        self.origin = _origin_of(batches) if is_in_an_epoch else None

    def replace_origin(self, origin: Any) -> None:
        """A loader or a list has been restored in place."""
        if isinstance(self.batches, GeneratorType):
            for name, value in origin.items():
                holders.put(self.batches.gi_frame, name, iterators.copy_of(value) or value)
        elif origin is not self.origin:
            self.batches = iterators.copy_of(origin) or origin
        self.origin = origin

    def to_save(self, known: dict[int, str]) -> Any:
        if not isinstance(self.batches, GeneratorType) or self.origin is None:
            return self.origin
        # A generator may shuffle its argument in place as it is read forward, so it gets a copy of its own.
        return {name: _alias_of(value) for name, value in self.origin.items() if id(value) not in known}

    def stream(self) -> object:
        return self.opened and self.opened.stream()

    def digests(self) -> list[Any]:
        """Of the data's beginning, and of what its iterator will give next."""
        is_in_memory = kind_of(self.batches) in _IN_MEMORY
        return [iterators.digest_of(self.batches), is_in_memory or iterators.digest_of_next(self.stream())]


def _origin_of(batches: Any) -> Any:
    if isinstance(batches, GeneratorType):
        if inspect.getgeneratorstate(batches) != inspect.GEN_CREATED or not batches.gi_frame:
            return None
        arguments = interpreter.read_locals(batches.gi_frame).items()
        kinds = (Kind.VALUE, Kind.TENSOR, Kind.ARRAY)
        # A generator expression's argument is the iterator of its first `for`.
        copies = {name: iterators.copy_of(value) for name, value in arguments}
        plain = {name: value for name, value in arguments if kind_of(value) in kinds}
        return plain | {name: copy for name, copy in copies.items() if copy}
    if kind_of(batches) in _IN_MEMORY:
        return batches
    loader = passes.loader_in(batches)
    return loader if passes.is_indexed(loader) else iterators.copy_of(batches)


def _alias_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()
    return value.view() if kind_of(value) is Kind.ARRAY else value
