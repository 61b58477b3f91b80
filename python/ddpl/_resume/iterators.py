"""Looking into Python's own iterators and generators, without taking an item."""

from __future__ import annotations

import builtins
import contextlib
import gc
import sys
import zlib
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from .tensor_file import raw_bytes

_MAKERS = ("iter", "reversed", "enumerate", "zip", "map", "filter")
_MOST_NESTED = 200
_DIGESTED_ITEMS, _DIGESTED_VALUES = 4, 4096
# The name of the built-in that makes it, the arguments, and how far it has got.
Parts = tuple[str, tuple[Any, ...], Any]


def parts_of(iterator: Any) -> Parts | None:
    """None unless it is one of Python's own, such as that of a list."""
    if type(iterator).__module__ == "builtins" and isinstance(iterator, Iterator):
        # A generator has no parts, and neither has the iterator of a dict that has grown.
        with contextlib.suppress(TypeError, RuntimeError):
            reduced: Any = iterator.__reduce__()
            maker, arguments, *state = reduced
            name = getattr(maker, "__name__", "")
            if name in _MAKERS:
                return name, tuple(arguments), state[0] if state else None
    return None


def made_from(name: str, arguments: tuple[Any, ...], state: Any) -> Any:
    if name not in _MAKERS:
        raise ValueError(f"`{name}` makes no iterator")
    iterator = getattr(builtins, name)(*arguments)
    if state is not None:
        iterator.__setstate__(state)
    return iterator


def copy_of(iterator: Any) -> Any:
    """One that gives the same items by itself, or None."""
    if not (parts := parts_of(iterator)):
        return None
    name, arguments, state = parts
    copies = tuple(copy_of(it) if isinstance(it, Iterator) else it for it in arguments)
    return None if any(it is None for it in copies) else made_from(name, copies, state)


def _nested_in(iterator: object) -> list[Any]:
    """It, and the iterators that it draws from. Those of a generator's `for` statements have no names."""
    found, seen = [iterator], {id(iterator)}
    for each in found:
        inside = [*vars(each).values()] if hasattr(each, "__dict__") else gc.get_referents(each)
        for it in inside[:_MOST_NESTED] if len(found) < _MOST_NESTED else ():
            # Before Python 3.11, a generator holds all that through its frame. From 3.14, the frame holds
            # the values that a resume has replaced. `zip` has its own in a tuple.
            is_holder = sys.version_info < (3, 11) and type(each) is GeneratorType and it is each.gi_frame
            is_holder |= type(it) in (tuple, list) and len(it) > 0 and hasattr(type(it[0]), "__next__")
            if id(it) not in seen and (is_holder or hasattr(type(it), "__next__")):
                seen.add(id(it))
                found.append(it)
    return found


def suspended_frames(iterator: object) -> list[FrameType]:
    generators = (it for it in _nested_in(iterator) if type(it) is GeneratorType)
    return [it.gi_frame for it in generators if it.gi_frame and not it.gi_running]


def digest_of_next(iterator: object) -> list[Any]:
    """Of the next items of every sequence that it is in the middle of."""
    digests: list[Any] = [len(suspended_frames(iterator))]
    for name, arguments, index in filter(None, map(parts_of, _nested_in(iterator))):
        items, start = arguments[0], index or 0
        if name == "iter" and (isinstance(items, (list, tuple, range)) or _is_array(items)):
            digests.append([len(items) - start, digest_of(items[start : start + _DIGESTED_ITEMS])])
    return digests


def _is_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def digest_of(data: Any, depth: int = 4) -> list[int]:
    """Of the sizes and first values of data that is in memory. It reads no sample from a data set."""
    if isinstance(data, DataLoader):
        return [data.batch_size or 0, *digest_of(data.dataset)]
    if isinstance(data, (Subset, TensorDataset)):
        return digest_of(data.indices if isinstance(data, Subset) else data.tensors)
    if type(data) is torch.Tensor and data.layout == torch.strided and not data.is_meta:
        first = torch.atleast_1d(data)[: 2 * _DIGESTED_ITEMS].flatten()[:_DIGESTED_VALUES]
        return [data.numel(), zlib.crc32(raw_bytes(first))]
    if _is_array(data) and not data.dtype.hasobject:
        return [data.size, zlib.crc32(data.flat[:_DIGESTED_VALUES].tobytes())]
    if isinstance(data, (list, tuple, range)) and depth:
        return [len(data), *(it for item in data[:_DIGESTED_ITEMS] for it in digest_of(item, depth - 1))]
    return [zlib.crc32(ascii(data).encode())] if type(data) in (int, float, str) else []
