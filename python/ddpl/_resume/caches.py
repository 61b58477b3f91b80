"""Telling a data set's cache, which may be as large as the data, from what training adds to a data set."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Dataset

# By identity.
_filled_by_reading: set[int] = set()


def _dicts_in(dataset: Any, depth: int = 4) -> Iterator[dict[Any, Any]]:
    parts = (
        dataset.datasets if isinstance(dataset, ConcatDataset) else getattr(dataset, "__dict__", {}).values()
    )
    for part in parts:
        if isinstance(part, dict):
            yield part
        elif isinstance(part, Dataset) and depth:
            yield from _dicts_in(part, depth - 1)


@contextlib.contextmanager
def watching(dataset: Any) -> Iterator[None]:
    """Around the reading of a batch."""
    lengths = [(it, len(it)) for it in _dicts_in(dataset)]
    yield
    _filled_by_reading.update(id(it) for it, length in lengths if len(it) > length)


def is_filled_by_reading(value: object) -> bool:
    return id(value) in _filled_by_reading
