"""Iterators that the script draws from by itself, and that can find their places again."""

from __future__ import annotations

import itertools
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from . import generators, passes
from .generators import Generators, IsolatedGenerators
from .ranks import Ranks
from .tensor_file import raw_bytes
from .torch_internals import version_of

_plain_iter = DataLoader.__iter__
_DIGESTED_VALUES = 4096


def _is_main_thread() -> bool:
    """Another cannot have the global generators to itself."""
    return threading.current_thread() is threading.main_thread()


class Source:
    def position(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Any:
        return self


class LoaderIterator(Source):
    """One pass over a loader."""

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self.loader, self._ranks = loader, ranks
        self._generators = Generators(passes.generators_of(loader))
        self._start = self._generators.snapshot()
        self._pass = passes.open_pass(loader, ranks.rank, ranks.count, ranks.say, None)

    def position(self) -> Any:
        return [self._start, self._pass.position()]

    def go_to(self, position: Any) -> None:
        self._pass.close()
        meanwhile, (self._start, saved) = self._generators.snapshot(), position
        self._generators.restore(self._start)
        self._pass = passes.open_pass(
            self.loader, self._ranks.rank, self._ranks.count, self._ranks.say, saved
        )
        self._generators.restore(meanwhile)

    def __next__(self) -> Any:
        return next(self._pass)

    def __len__(self) -> int:
        return len(self.loader)


def take_over_loaders(ranks: Ranks) -> None:
    """From now on, `iter(loader)` knows its place, even one that the script makes in the middle of a loop."""

    def iterate(loader: DataLoader[Any]) -> Iterator[Any]:
        if _is_main_thread() and not IsolatedGenerators.depth:
            return LoaderIterator(loader, ranks)
        is_cut = isinstance(passes.most_batches, int)
        return (
            itertools.islice(_plain_iter(loader), int(passes.most_batches)) if is_cut else _plain_iter(loader)
        )

    DataLoader.__iter__ = iterate  # type: ignore[method-assign,assignment]


def cut_loaders(batches: int) -> None:
    whole = DataLoader.__len__
    passes.most_batches = batches
    DataLoader.__len__ = lambda self: min(whole(self), batches)  # type: ignore[method-assign]


class Cycle(Source):
    """What `run.cycle` returns."""

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        if isinstance(loader, Iterator):
            raise TypeError("run.cycle needs a loader that can start again, and not an iterator")
        self._loader, self._ranks, self._passes = loader, ranks, 0
        self._iterator: LoaderIterator | None = None

    def position(self) -> Any:
        return [self._passes, None if self._iterator is None else self._iterator.position()]

    def go_to(self, position: Any) -> None:
        self._passes, self._iterator = position[0], None
        if position[1]:
            passes.set_epoch(self._loader, self._passes - 1)
            self._iterator = LoaderIterator(self._loader, self._ranks)
            self._iterator.go_to(position[1])

    def __next__(self) -> Any:
        if self._iterator is not None and (batch := next(self._iterator, self)) is not self:
            return batch
        passes.set_epoch(self._loader, self._passes)
        self._passes, self._iterator = self._passes + 1, LoaderIterator(self._loader, self._ranks)
        if (batch := next(self._iterator, self)) is self:
            raise ValueError("the loader that run.cycle was given has no batches")
        return batch


class Counted(Source):
    """Takes the place of any other iterator in the script's variable, so that it can be read forward."""

    def __init__(self, iterator: Iterator[Any], name: str) -> None:
        self._iterator, self._isolated, self.name, self.count = iterator, IsolatedGenerators(), name, 0
        with self._isolated:
            self._seeds: Any = tuple(it ^ zlib.crc32(name.encode()) for it in generators.draw_seeds())
        # The first tensor or number of the last item, and its version.
        self._last: tuple[Any, int] = None, 0

    def position(self) -> Any:
        return [self._seeds, self.count, self._digest()]

    def go_to(self, position: Any, say: Callable[[str], None]) -> None:
        self._seeds, count, digest = position
        if count - self.count > 1000:
            say(f"`{self.name}` is read forward by {count - self.count} items. run.cycle would go on at once")
        for _ in range(count - self.count):
            next(self, None)
        if self.count != count or (None not in (digest, self._digest()) and digest != self._digest()):
            say(
                f"`{self.name}` has given other items than the first time, so this run is not the same as an"
                " unbroken one. Seed it, or use run.cycle"
            )

    def _digest(self) -> int | None:
        value, version = self._last
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and version_of(value) == version:
            return zlib.crc32(raw_bytes(value.flatten()[:_DIGESTED_VALUES]))
        return zlib.crc32(repr(value).encode()) if isinstance(value, (int, float)) else None

    def __next__(self) -> Any:
        if _is_main_thread():
            with self._isolated:
                generators.seed(self._seeds, self.count)
                item = first = next(self._iterator)
        else:
            item = first = next(self._iterator)
        self.count += 1
        while isinstance(first, (list, tuple, Mapping)) and first:
            first = next(iter(first.values() if isinstance(first, Mapping) else first))
        self._last = (first, version_of(first) if isinstance(first, torch.Tensor) else 0)
        return item

    def __getattr__(self, name: str) -> Any:
        if name == "_iterator":
            raise AttributeError(name)
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True
