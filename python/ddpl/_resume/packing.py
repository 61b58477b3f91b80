"""Long collections of plain values as one tensor of bytes, which is many times faster than item by item."""

from __future__ import annotations

import io
import pickle
from typing import Any, NoReturn

import torch

from .tensor_file import raw_bytes

_PROTOCOL = 4


class _Packer(pickle.Pickler):
    def reducer_override(self, value: object) -> NoReturn:
        """Pickle asks about all but numbers, text and the built-in collections."""
        raise pickle.PicklingError


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """So that loading runs no code."""
        raise ValueError(f"it names {module}.{name} where only plain values can be")


def pack(value: object) -> torch.Tensor | None:
    """None if it holds other than plain values."""
    file = io.BytesIO()
    try:
        _Packer(file, _PROTOCOL).dump(value)
    except (pickle.PicklingError, RecursionError):
        return None
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Any:
    return _Unpacker(io.BytesIO(raw_bytes(packed))).load()
