"""The order in which one pass takes a data set's indices."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from .generators import Generators
from .packing import pack, unpack

# A sampler is asked for about this many indices at once, so an endless one is no trouble.
_INDICES_AT_ONCE = 1 << 21
# Their order follows from the generators and the data set's length.
_PLAIN = (SequentialSampler, RandomSampler, DistributedSampler)


class Order:
    """A resume draws it again. If it may follow from what training has changed since, it is saved too."""

    def __init__(
        self, loader: DataLoader[Any], sampler: Iterable[Any], generators: Generators, layout: Any, saved: Any
    ) -> None:
        """A saved order is taken if it is for the same `layout`, batch size and data set."""
        self._loader, self._generators, self._sampler = loader, generators, iter(sampler)
        self._count = _INDICES_AT_ONCE // (getattr(sampler, "batch_size", None) or 64) + 1
        self._first = [*itertools.islice(self._sampler, self._count)]
        self._state = generators.snapshot() if len(self._first) == self._count else None
        self._layout, self._length = [layout, getattr(sampler, "batch_size", None)], self._length_now()
        inner = getattr(loader.batch_sampler, "sampler", loader.sampler)
        self._is_plain = type(inner) in _PLAIN and type(sampler) in (BatchSampler, *_PLAIN)
        if saved and saved["layout"] == self._layout and self._length in saved["lengths"]:
            self._take(unpack(saved["batches"]))

    def _length_now(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self._loader.dataset)  # type: ignore[arg-type]
        return None

    def _take(self, batches: list[Any]) -> None:
        if self._packed is not None and unpack(self._packed) == batches:
            return
        self._first, self._is_plain = batches, False
        del self._packed

    @functools.cached_property
    def _packed(self) -> torch.Tensor | None:
        if (packed := pack(self._first)) is not None:
            return packed
        # NumPy's and PyTorch's integers.
        with contextlib.suppress(TypeError):
            return pack([[*map(operator.index, batch)] for batch in self._first])
        return None

    def saved(self) -> dict[str, Any] | None:
        length = self._length_now()
        if (self._is_plain and length == self._length) or self._packed is None:
            return None
        return {"layout": self._layout, "lengths": [self._length, length], "batches": self._packed}

    def batches(self) -> Iterator[Any]:
        """It does not hold the loader, whose persistent workers keep it alive."""
        return _in_chunks(self._first, self._sampler, self._count, self._generators, self._state)


def _in_chunks(
    chunk: list[Any], sampler: Iterator[Any], count: int, generators: Generators, state: Any
) -> Iterator[Any]:
    """Draws the later chunks as if at once, whatever else draws in between."""
    yield from chunk
    while state and len(chunk) == count:
        meanwhile = generators.snapshot()
        generators.restore(state)
        chunk, state = [*itertools.islice(sampler, count)], generators.snapshot()
        generators.restore(meanwhile)
        yield from chunk
