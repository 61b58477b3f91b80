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
        self._saved: dict[str, Any] | None = None
        self.is_empty = False

    @property
    def _generators(self) -> Generators:
        return Generators(passes.generators_of(self.loader))

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def go_on_from(self, saved: dict[str, Any], *, is_inside: bool) -> None:
        """`saved` is a `position`. Unless it `is_inside` an epoch, the next pass is a new one."""
        self._saved = saved if is_inside else None
        passes.make_generators(self.loader, saved["now"])
        # The global ones are the caller's to restore.
        own = passes.generators_of(self.loader)
        self._generators.restore({name: it for name, it in saved["now"].items() if name in own})

    def __iter__(self) -> Iterator[Any]:
        if self.is_empty:
            return
        saved, self._saved, now = self._saved, None, self._generators.snapshot()
        if saved:
            self._generators.restore(saved["start"])
        self._start = self._generators.snapshot()
        self._pass = passes.open_pass(self.loader, *self._place, self._say, saved and saved["loader"])
        if saved:
            self._generators.restore(now)
        # This closes the pass too, if the trainer drops the generator.
        yield from self._pass

    def position(self, prefetched: int = 0) -> dict[str, Any] | None:
        """The trainer has not yet used the last `prefetched` batches."""
        if self._pass is None:
            return None
        position = self._pass.position()
        position = passes.rewound(position, prefetched) if prefetched else position
        return {"loader": position, "start": self._start, "now": self._generators.snapshot()}
