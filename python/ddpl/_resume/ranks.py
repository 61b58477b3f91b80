"""Agreeing with the other ranks, in a process group of our own that needs no GPU."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")
# One rank may evaluate alone while the others wait to save.
_TIMEOUT = timedelta(hours=12)


class Ranks:
    def __init__(self) -> None:
        is_joined = dist.is_available() and dist.is_initialized()
        if not is_joined and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError(
                f"this job has {os.environ['WORLD_SIZE']} ranks, but no process group. Call"
                " torch.distributed.init_process_group before ddpl.resume, or launch with --nproc-per-node 1"
            )
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
        self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.count > 1 else None
        self._said: set[str] = set()
        if self._group:
            atexit.register(self._leave)

    def _leave(self) -> None:
        """A thread of Gloo's that is still tidying up when Python ends aborts the process."""
        with contextlib.suppress(ValueError, AssertionError, RuntimeError):
            dist.destroy_process_group(self._group)
        self._group = None

    def gather(self, own: T) -> list[T]:
        """Every rank gets every rank's."""
        values: list[Any] = [own] * self.count
        if self.count > 1:
            dist.all_gather_object(values, own, self._group)
        return values

    def of_first(self, own: T) -> T:
        """Every rank gets rank 0's."""
        box = [own]
        if self.count > 1:
            dist.broadcast_object_list(box, 0, self._group)
        return box[0]

    def say(self, text: str) -> None:
        """Once, for all ranks."""
        if self.rank == 0 and text not in self._said:
            self._said.add(text)
            print(f"ddpl: {text}", file=sys.stderr, flush=True)
