"""Iterators that the script draws from by itself, and that can find their places again."""

from __future__ import annotations

import io
import itertools
import os
import stat
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from . import generators, iterators, passes
from .generators import Generators, IsolatedGenerators
from .ranks import Ranks

_plain_iter = DataLoader.__iter__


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
        self.loader, self._ranks, self._passes = loader, ranks, 0
        self._iterator: LoaderIterator | None = None

    def position(self) -> Any:
        return [self._passes, None if self._iterator is None else self._iterator.position()]

    def go_to(self, position: Any) -> None:
        self._passes, self._iterator = position[0], None
        if position[1]:
            passes.set_epoch(self.loader, self._passes - 1)
            self._iterator = LoaderIterator(self.loader, self._ranks)
            self._iterator.go_to(position[1])

    def __next__(self) -> Any:
        if self._iterator is not None and (batch := next(self._iterator, self)) is not self:
            return batch
        passes.set_epoch(self.loader, self._passes)
        self._passes, self._iterator = self._passes + 1, LoaderIterator(self.loader, self._ranks)
        if (batch := next(self._iterator, self)) is self:
            raise ValueError("the loader that run.cycle was given has no batches")
        return batch


class FilePosition(Source):
    """Of a file that the script has open, and reads as it trains."""

    def __init__(self, file: Any) -> None:
        self._file = file

    @staticmethod
    def is_needed(file: Any) -> bool:
        if type(file) not in (io.TextIOWrapper, io.BufferedReader, io.FileIO):
            return False
        try:
            return not file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        except ValueError:
            # It is closed, or is not on a disk.
            return False

    def position(self) -> Any:
        try:
            return [str(self._file.name), str(self._file.tell())]
        except (OSError, ValueError):
            return None

    def go_to(self, position: Any) -> None:
        if position and position[0] == str(self._file.name) and not self._file.closed:
            self._file.seek(int(position[1]))


class Counted(Source):
    """Takes the place of any other iterator in the script's variable, so that it can be read forward."""

    def __init__(self, iterator: Iterator[Any], name: str) -> None:
        self.iterator, self._isolated, self.name, self.count = iterator, IsolatedGenerators(), name, 0
        with self._isolated:
            self._seeds: Any = tuple(it ^ zlib.crc32(name.encode()) for it in generators.draw_seeds())

    def position(self) -> Any:
        return [self._seeds, self.count, iterators.digest_of_next(self.iterator)]

    def read_forward(self, seeds: Any, count: int, say: Callable[[str], None]) -> None:
        self._seeds = seeds
        if count - self.count > 1000:
            say(f"`{self.name}` is read forward by {count - self.count} items. run.cycle would go on at once")
        for _ in range(count - self.count):
            next(self, None)

    def __next__(self) -> Any:
        # A call that finds its end counts too, since that ends a generator.
        self.count += 1
        if not _is_main_thread():
            return next(self.iterator)
        with self._isolated:
            generators.seed(self._seeds, self.count - 1)
            return next(self.iterator)

    def __getattr__(self, name: str) -> Any:
        if name == "iterator":
            raise AttributeError(name)
        return getattr(self.iterator, name)

    def __len__(self) -> int:
        return len(self.iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True
