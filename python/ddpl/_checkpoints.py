"""Checkpoints that a script writes itself, and that are either whole or absent."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import _kept, _names, _standalone
from ._channel import channel, count
from ._files import Series, remove, run_dir, sync, world_size
from ._store import Store
from ._trial import trial


class Checkpoints:
    """The files step-N.pt in a directory, by default checkpoints/ in the run directory."""

    def __init__(
        self, directory: str | os.PathLike[str] | None = None, *, suffix: str = ".pt", keep: int = 3
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, not {keep}")
        self.directory = run_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        if trial and run_dir() not in self.directory.parents:
            # A trial leaves the user's own checkpoints alone.
            self.directory = run_dir() / self.directory.relative_to("/")
        self.suffix, self._keep = suffix, _kept.NEWEST or min(operator.index(keep), 2**32)

    def _series(self) -> Series:
        return Series(self.directory, self.suffix, self._keep)

    def newest(self) -> Path | None:
        """The checkpoint of the highest step, if there is any. All ranks get the same."""
        series = self._series()
        store = Store(series)
        if store.knows_the_ranks() and (least := store.ask("newest")["newest"]) is not None:
            _names.await_sight(series.path(least), lambda: any(step >= least for step, *_ in series.listed()))
        return next((path for *_, path in reversed(series.listed()) if _names.exists(path)), None)

    @contextmanager
    def write(self, step: int, *, alone: bool = False) -> Iterator[Path]:
        """Gives a temporary path for a file or a directory, which becomes the checkpoint when it is whole.

        Only then are older ones removed. A file is whole when the block ends. A directory is one rank's
        part, to be put together with those of the others, unless this rank writes it `alone`.
        """
        step, series = count(step), self._series()
        if _kept.MARKS_STEPS and channel.step_to_save() not in (None, step):
            raise ValueError(
                f"ddpl has asked for step {channel.step_to_save()}, and could not keep it under the name"
                f" of step {step}. With --keep-every or --keep-best, count the steps through the whole job,"
                " and give write() the one that checkpoint_due() was given"
            )
        _names.make_directories(self.directory)
        store, partial = Store(series), series.hidden_path()
        has_peers = world_size() > 1 and not alone
        is_led = has_peers and store.knows_the_ranks()
        if is_led:
            store.ask("enter", step=step)
        try:
            yield partial
            # A rank may have nothing to add to what others write.
            part = partial if partial.exists() or not has_peers else None
            for path in [*partial.rglob("*"), partial] if part else ():
                sync(path)
        except BaseException:
            is_part = has_peers and not partial.is_file()
            remove(partial)
            with suppress(OSError):
                if is_led:
                    store.leave(step, None, has_failed=True)
                elif is_part:
                    _standalone.report_failure(series, step)
            raise
        if not has_peers or partial.is_file():
            store.publish(partial, step)
        elif is_led:
            store.leave(step, part)
        else:
            _standalone.gather(series, step, part, lambda whole: store.publish(whole, step))
