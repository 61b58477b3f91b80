"""Publishing checkpoints where no ddpl can do it, as under plain `python` or torchrun.

`publish` follows run_dir/checkpoints.rs. Both are held to publishing.json in the tests' fixtures.
"""

from __future__ import annotations

import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import _kept, _names
from ._files import PARTIAL_PREFIX, Series, rank, remove, sync, world_size

_PRUNED = "pruned-"
_NOTICE_AFTER_S = 60
_TIMEOUT_S = 30 * 60
_FAILED = "failed"
_gatherings: Counter[Path] = Counter()


def publish(series: Series, partial: Path, step: int, claim: tuple[Path, int] | None) -> None:
    """`claim` is a run directory, and the run that must still hold it."""
    older = [found for found in series.listed() if found[0] <= step]
    repeats = [repeat + 1 for same, repeat, _ in older if same == step and series.numbers_repeats]
    whole = series.path(step, max(repeats, default=0))
    if claim and any(
        name.isdecimal() and int(name) > claim[1] for name in _names.listed(claim[0] / "claims")
    ):
        raise OSError("another job has taken over the run directory")
    # A rename replaces only a file by a file.
    if whole.is_dir() or (partial.is_dir() and whole.exists()):
        whole.replace(series.hidden_path(_PRUNED))
    partial.replace(whole)
    sync(series.directory)

    older = [found for found in older if found[2] != whole]
    saved = [step, *(found[0] for found in older)]
    marked = _kept.marked_steps(claim[0] if claim else series.directory.parent, saved)
    for path in [path for old, _, path in older[::-1][series.keep - 1 :] if old not in marked]:
        try:
            # Half of a directory that is being removed would pass for a checkpoint.
            path.replace(series.hidden_path(_PRUNED))
        except OSError as error:
            print(f"ddpl: cannot remove the old checkpoint {path}: {error}", file=sys.stderr, flush=True)
    for path in series.directory.glob(f"{PARTIAL_PREFIX}{_PRUNED}*"):
        remove(path)


def _merge(part: Path, target: Path) -> None:
    for path in [*part.iterdir()]:
        if path.is_dir() and not path.is_symlink() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        else:
            path.replace(target / path.name)
    sync(target)


def _meeting_place(series: Series, step: int) -> Path:
    """The same on all ranks, and another for each save and each launch."""
    _gatherings[series.path(step)] += 1
    launch = ["DDPL_RUN_NUMBER", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"]
    token = zlib.crc32(repr([*map(os.environ.get, launch), _gatherings[series.path(step)]]).encode())
    place = series.directory / f"{PARTIAL_PREFIX}{token:08x}-{series.path(step).name}"
    _names.make_directories(place)
    return place


def report_failure(series: Series, step: int) -> None:
    """So that the other ranks do not wait for this one's part."""
    (_meeting_place(series, step) / _FAILED).touch()


def gather(series: Series, step: int, part: Path | None, publish_whole: Callable[[Path], None]) -> None:
    """Waits until the parts of all ranks are one checkpoint. A rank with no part does not wait."""
    place, start, has_told = _meeting_place(series, step), time.monotonic(), False
    if part:
        part.replace(place / str(rank()))
    else:
        (place / str(rank())).mkdir()
    while place.name in _names.listed(series.directory):
        there = _names.listed(place)
        missing = [other for other in range(world_size()) if str(other) not in there]
        if not missing and _is_first_to_take(place):
            return _publish_parts(series, place, publish_whole)
        if not part:
            return None
        if _FAILED in there:
            raise OSError(f"another rank could not write its part of {series.path(step)}")
        waiting = (
            f"ranks {missing} have not written their parts of {series.path(step)}."
            " If one rank writes the whole directory, use write(step, alone=True)"
        )
        if time.monotonic() > start + _TIMEOUT_S:
            raise TimeoutError(waiting)
        if time.monotonic() > start + _NOTICE_AFTER_S and not has_told:
            print(f"ddpl: {waiting}", file=sys.stderr, flush=True)
            has_told = True
        time.sleep(0.05)
    return None


def _is_first_to_take(place: Path) -> bool:
    with suppress(FileExistsError, FileNotFoundError):
        (place / "taken").mkdir()
        return True
    return False


def _publish_parts(series: Series, place: Path, publish_whole: Callable[[Path], None]) -> None:
    try:
        for other in range(1, world_size()):
            _merge(place / str(other), place / "0")
        if not any((place / "0").iterdir()):
            raise FileNotFoundError(f"no rank has written anything for a checkpoint in {series.directory}")
        publish_whole((place / "0").replace(series.hidden_path()))
    finally:
        # The other ranks go on when this name is gone.
        remove(place.replace(series.hidden_path()))
