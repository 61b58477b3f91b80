"""Files in safetensors' layout, without needing that package."""

from __future__ import annotations

import json
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

_NAMES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32",
    "int32": "I32", "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32",
    "float64": "F64", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
DTYPE_NAMES = {getattr(torch, ours): theirs for ours, theirs in _NAMES.items() if hasattr(torch, ours)}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_CHUNK_BYTES = 16 << 20
T = TypeVar("T")


def raw_bytes(tensor: torch.Tensor) -> bytearray:
    """A copy on the host."""
    copy = bytearray(tensor.numel() * tensor.element_size())
    if copy:
        torch.frombuffer(copy, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return copy


class Layout:
    """Where in its file each tensor goes."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
        # The widest come first, so that each is aligned.
        self._tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))
        entries: dict[str, object] = {"__metadata__": metadata}
        end = 0
        for name, tensor in self._tensors.items():
            start, end = end, end + tensor.numel() * tensor.element_size()
            entries[name] = {
                "dtype": DTYPE_NAMES[tensor.dtype],
                "shape": [*tensor.shape],
                "data_offsets": [start, end],
            }
        # Spelled as the agent spells it.
        text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._header = struct.pack("<Q", len(text)) + text
        self.size = len(self._header) + end

    def write(self, path: Path, meanwhile: Callable[[], T]) -> tuple[int, T]:
        """Syncs the file, and returns its CRC-32. The host holds one tensor at a time.

        `meanwhile` runs while the disk is at work.
        """
        with path.open("wb") as file:
            file.write(self._header)
            checksum = zlib.crc32(self._header)
            for tensor in self._tensors.values():
                file.write(data := raw_bytes(tensor))
                checksum = zlib.crc32(data, checksum)
            file.flush()
            if hasattr(os, "posix_fadvise"):
                # Linux begins to write the pages, and does not wait.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            result = meanwhile()
            os.fsync(file.fileno())
        return checksum, result

    def copy_into(self, memory: mmap.mmap) -> None:
        memory[: (at := len(self._header))] = self._header
        for tensor in self._tensors.values():
            if count := tensor.numel():
                place = torch.frombuffer(memory, dtype=tensor.dtype, count=count, offset=at)
                place.view(tensor.shape).copy_(tensor.detach())
                at += count * tensor.element_size()


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


class TensorFile:
    """One that is known to be whole, by its path or its descriptor."""

    def __init__(self, source: Path | int) -> None:
        with open(source, "rb", closefd=isinstance(source, Path)) as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._start = 8 + struct.unpack_from("<Q", self._map)[0]
        self._entries: dict[str, Any] = json.loads(self._map[8 : self._start])
        self.metadata: dict[str, str] = self._entries.pop("__metadata__")
        # A tensor holds the memoryview that it was made from.
        self._views: list[weakref.ref[memoryview]] = []

    def count_views(self) -> int:
        return sum(view() is not None for view in self._views)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def view(self, name: str) -> torch.Tensor:
        """It shares the file's pages, and so must only be read."""
        entry = self._entries[name]
        (start, end), dtype = entry["data_offsets"], _DTYPES[entry["dtype"]]
        if start == end:
            return torch.empty(entry["shape"], dtype=dtype, device="cpu")
        data = memoryview(self._map)[self._start + start : self._start + end]
        self._views.append(weakref.ref(data))
        return torch.frombuffer(data, dtype=dtype).view(entry["shape"])
