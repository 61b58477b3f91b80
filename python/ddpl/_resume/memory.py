"""Saves through memory: a rank copies its state into a slot that its agent holds and writes out."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path

import torch

from .._channel import channel
from .checkpoint import Checkpoint, Encoded
from .ranks import Ranks
from .tensor_file import Layout, TensorFile

# So that a header that grows a little needs no new mapping.
_SPARE_BYTES = 64 << 10
_PINNED_FOR_ALL_GPUS = 1


class _Slot:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor
        self._memory: mmap.mmap | None = None
        self._pinned: ctypes.c_void_p | None = None

    def map(self, size: int, pins: bool) -> mmap.mmap:
        if self._memory is None or len(self._memory) < size:
            self._unmap()
            # It fails here, where a missing page would later kill the process.
            os.posix_fallocate(self.descriptor, 0, size + _SPARE_BYTES)
            self._memory = mmap.mmap(self.descriptor, 0, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
            if pins:
                self._pin(self._memory)
        return self._memory

    def _pin(self, memory: mmap.mmap) -> None:
        """Through the driver, since a refusal by the runtime would fail the script's next kernel."""
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        register = ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2
        if register(address, ctypes.c_size_t(len(memory)), _PINNED_FOR_ALL_GPUS) == 0:
            self._pinned = address

    def _unmap(self) -> None:
        if self._pinned:
            ctypes.CDLL("libcuda.so.1").cuMemHostUnregister(self._pinned)
        self._memory = self._pinned = None

    def free(self) -> None:
        self._unmap()
        os.ftruncate(self.descriptor, 0)


class MemorySaves:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._newest, descriptors = channel.open_slots()
        self._slots = [_Slot(it) for it in descriptors]

    @staticmethod
    def are_offered(run_dir: Path, ranks: Ranks) -> bool:
        """The agent writes only to its own run directory, and for the ranks that it knows."""
        expected = {"_DDPL_MEMORY_SAVES": run_dir, "RANK": ranks.rank, "WORLD_SIZE": ranks.count}
        fits = all(os.environ.get(name) == str(value) for name, value in expected.items())
        return all(ranks.gather(fits))

    def newest(self) -> Checkpoint | None:
        """What the workers before a restart have left. Each rank's own copy has all that it needs."""
        if self._newest is None:
            return None
        descriptor = self._slots[self._newest].descriptor
        return Checkpoint("the copy in memory", self._ranks.count, lambda _: TensorFile(descriptor))

    def save(self, step: int, encode: Callable[[], Encoded]) -> bool:
        """False on all ranks if they must save directly. A save that was not due waits for the disk."""
        is_due = channel.owes_a_save()
        if not is_due:
            # This wait may be long, since one rank may evaluate alone.
            self._ranks.gather(None)
        start = time.monotonic()
        encoded = encode()
        layout = Layout(encoded.tensors, encoded.metadata)
        reply = channel.ask_about_memory("copy", {"step": step, "bytes": layout.size})
        if reply["action"] == "copy_into":
            pins = torch.version.hip is None and any(it.is_cuda for it in encoded.tensors.values())
            error = None
            try:
                layout.copy_into(self._slots[reply["slot"]].map(layout.size, pins))
            except (OSError, IndexError) as failure:
                error = f"rank {self._ranks.rank} cannot have the memory ({failure})"
            report = {"seconds": time.monotonic() - start, "waits": not is_due, "error": error}
            reply = channel.ask_about_memory("copied", report)
        if reply["action"] == "kept":
            return True
        for slot in self._slots:
            slot.free()
        return False
