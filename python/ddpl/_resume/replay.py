"""The script's second way through the code that leads to where it had stopped."""

from __future__ import annotations

import atexit
import hashlib
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _kept, _names
from .._files import link_or_copy, remove, sync
from .._written_files import WrittenFiles
from . import checkpoint
from .checkpoint import Checkpoint
from .moved_paths import MovedPaths, spellings_of
from .objects import Restorer
from .ranks import Ranks


@dataclass
class Position:
    # Which of the script's outermost loops. If that is of epochs: which epoch, and which loop inside it.
    outer: int = 0
    epoch: int = 0
    inner: int = 0
    # Batches or steps that the innermost loop has finished.
    done: int = 0

    def loop(self) -> tuple[int, int, int]:
        return self.outer, self.epoch, self.inner


def digest_of_arguments(arguments: list[str]) -> str:
    """One may be a secret, and others may read a checkpoint."""
    return hashlib.sha256(ascii(arguments).encode()).hexdigest()


class Saved:
    """A checkpoint, as one rank sees it."""

    def __init__(self, found: Checkpoint, ranks: Ranks, run_dir: Path, gpu: int | None = None) -> None:
        self.checkpoint, self.restorer = found, Restorer(found, ranks.rank % found.ranks, gpu)
        self.position: dict[str, Any] = self.restorer.read("run.position")
        self._follow_paths(ranks, run_dir)
        arguments = self.position["arguments"]
        # The first format has their text.
        arguments = digest_of_arguments(arguments) if isinstance(arguments, list) else arguments
        self.has_same_arguments: bool = arguments == digest_of_arguments(sys.argv[1:])
        self.at = Position(*(self.position["at"][it] for it in ("outer", "epoch", "inner", "done")))
        self.call: int = self.position.get("call", 0)
        self.steps_of_all_calls: int = self.position.get("steps_of_all_calls", self.position["step"])
        # The outermost loop from whose start its variables' changes count.
        self.marked_at: int = self.position.get("marked_at", 0)
        # The first format has none.
        self.has_variables = "call" in self.position
        # It is the checkpoint of `--from`, so any setting may differ.
        self.is_parents = False
        self.is_new_rank = ranks.rank >= found.ranks
        self.restorer.close()

    def _follow_paths(self, ranks: Ranks, run_dir: Path) -> None:
        parent = _kept.parent_of(run_dir)
        old = self.position.get("run_dir") or (parent and spellings_of(Path(parent["run_dir"])))
        moved, place = MovedPaths(old or [], run_dir), self.checkpoint.place
        if moved and isinstance(place, Path):
            tree = self.checkpoint.tree(ranks.rank % self.checkpoint.ranks)
            tree.update({name: moved.follow(it) for name, it in tree.items() if name != "run.position"})
            if ranks.rank == 0:
                moved.bring_files((place / checkpoint.MANIFEST).stat().st_mtime, ranks.say)

    def variables(self) -> list[Any]:
        """Their tensors share the file's pages."""
        if not self.has_variables:
            return []
        entries: list[Any] = self.restorer.read(checkpoint.VARIABLES, on_host=True, copies=False)
        return entries


def _loop_path(run_dir: Path, outer: int) -> Path:
    return run_dir / "loops" / f"loop-{outer}"


def keep_loop(run_dir: Path, outer: int, source: Path) -> None:
    """Sets a finished loop's last checkpoint apart, where no later one prunes it."""
    partial = checkpoint.series_in(run_dir / "checkpoints").hidden_path()
    partial.mkdir()
    for name in _names.listed(source):
        link_or_copy(source / name, partial / name)
    target = _loop_path(run_dir, outer)
    _names.make_directories(target.parent)
    remove(target)
    sync(partial.replace(target).parent)


class Replay:
    """It lasts until the script is back where the newest checkpoint was made."""

    def __init__(self, newest: Saved, run_dir: Path, ranks: Ranks) -> None:
        self.newest, self._run_dir, self._ranks = newest, run_dir, ranks
        self._files = WrittenFiles(checkpoint.series_in(run_dir / "checkpoints").hidden_path(), only_old=True)

    def guard_files(self) -> None:
        """The code that runs again may see later weights than the first time, and write wrong results."""
        self._files.watch()

    def end_of(self, outer: int, call: int, gpu: int | None) -> Saved:
        """The checkpoint of a finished loop, or else the next one of that call."""
        atexit.unregister(self._fail_at_exit)
        atexit.register(self._fail_at_exit)
        kept = self._ranks.of_first(_names.listed(self._run_dir / "loops"))
        for path in (_loop_path(self._run_dir, it) for it in range(outer, self.newest.at.outer)):
            if path.name in kept:
                _names.await_sight(path, path.exists)
                try:
                    saved = Saved(
                        checkpoint.checked(path, self._ranks.rank, self._ranks.count),
                        self._ranks,
                        self._run_dir,
                        gpu,
                    )
                except checkpoint.DamagedCheckpoint as error:
                    raise RuntimeError(f"{path} is damaged: {error}. Restore it, or remove it") from None
                if saved.call == call:
                    break
        else:
            saved = self.newest
        if saved.call != call or saved.marked_at > outer:
            raise RuntimeError(
                f"{_loop_path(self._run_dir, outer)}, the result of a loop that had finished, is missing."
                " Put it back, or start afresh in another run directory"
            )
        return saved

    def end(self) -> None:
        atexit.unregister(self._fail_at_exit)
        # No rank may write a file anew while another puts it back.
        self._files.undo(sum(self._ranks.gather(self._files.appended()), Counter[str]()))
        self._ranks.gather(None)

    def _fail_at_exit(self) -> None:
        self._files.undo()
        if hasattr(sys, "last_value"):
            # An exception has ended it.
            return
        print(
            f"ddpl: the script has ended before the loop in which {self.newest.checkpoint.place} was made."
            " If a plain loop holds ddpl's and stops early, make it run.epochs",
            file=sys.stderr,
        )
        exit_with_failure()


def exit_with_failure() -> None:
    """Where Python would only print an exception, and then exit with 0."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
