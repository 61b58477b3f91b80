"""A trainer's loader that knows its position."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .._resume import passes
from .._resume.generators import Generators


class ResumingLoader:
    """Nothing happens before the first batch is asked for, since trainers call `iter` early."""

    def __init__(self, loader: Any, rank: int, ranks: int, say: Callable[[str], None]) -> None:
        self.loader, self._place, self._say = loader, (rank, ranks), say
        self._pass: passes.Pass | None = None
        self._start: Any = None
        self._is_placed = False
        self.is_empty = False

    @property
    def _generators(self) -> Generators:
        return Generators(passes.generators_of(self.loader))

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def take_generators(self, saved: dict[str, Any]) -> None:
        """`saved` is a `position`."""
        passes.make_generators(self.loader, saved["now"])
        # The global ones are the caller's to restore.
        own = passes.generators_of(self.loader)
        self._generators.restore({name: it for name, it in saved["now"].items() if name in own})

    def go_on_from(self, saved: dict[str, Any], *, repeats: int = 0) -> None:
        """The next pass is the rest of that one. It first `repeats` so many batches, and drops them."""
        now, position = self._generators.snapshot(), saved["loader"]
        self._generators.restore(saved["start"])
        batches = self._open(passes.rewound(position, repeats) if repeats else position)
        for _ in range(repeats):
            next(batches, None)
        self._generators.restore(now)
        self._is_placed = True

    def _open(self, position: dict[str, Any] | None) -> passes.Pass:
        self._start = self._generators.snapshot()
        self._pass = passes.open_pass(self.loader, *self._place, self._say, position)
        return self._pass

    def __iter__(self) -> Iterator[Any]:
        if self.is_empty:
            return
        is_placed, self._is_placed = self._is_placed, False
        # This closes the pass too, if the trainer drops the generator.
        yield from self._pass if self._pass and is_placed else self._open(None)

    def position(self, prefetched: int = 0) -> dict[str, Any] | None:
        """The trainer has not yet used the last `prefetched` batches."""
        if self._pass is None:
            return None
        position = self._pass.position()
        position = passes.rewound(position, prefetched) if prefetched else position
        return {"loader": position, "start": self._start, "now": self._generators.snapshot()}
