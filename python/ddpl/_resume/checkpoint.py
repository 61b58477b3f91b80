"""A checkpoint of `ddpl.resume`, which has a file for each rank. See docs/reference/formats.md."""

from __future__ import annotations

import functools
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch

from .. import _kept, _names
from .._files import Series, remove, sync
from .._store import Store
from . import divergence, tensor_file
from .encoding import Encoder, leaves
from .ranks import Ranks
from .tensor_file import TensorFile

FORMAT = 2
KEEP = 3
MANIFEST = "manifest.json"
VARIABLES = "run.variables"
T = TypeVar("T")


class DamagedCheckpoint(Exception):
    pass


def series_in(directory: Path) -> Series:
    return Series(directory, suffix="", keep=_kept.NEWEST or KEEP, numbers_repeats=True)


def _rank_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"rank-{rank}.safetensors"


def digest_of(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype}{tensor.shape}".encode())
    digest.update(tensor_file.raw_bytes(tensor))
    return digest.digest()


def _on_all(ranks: Ranks, work: Callable[[], T]) -> list[T]:
    """If it fails on any rank, all of them raise."""
    try:
        outcome: tuple[Any, str | None] = work(), None
    except OSError as error:
        outcome = None, f"rank {ranks.rank}: {error}"
    results, errors = zip(*ranks.gather(outcome))
    for failure in filter(None, errors):
        raise OSError(failure)
    return [*results]


class Encoded:
    """The contents of a rank's file. `find_trained` picks the tensors that must be finite."""

    def __init__(self, state: dict[str, Any], find_trained: Callable[[Any], dict[str, bool]]) -> None:
        encoder, tree = Encoder(), {}
        for name, value in state.items():
            if name == VARIABLES:
                encoder.refer_to_earlier_tensors()
            tree[name] = encoder.encode(value, name)
        self.tensors, self.trained = encoder.tensors, find_trained(encoder.tensors)
        self.metadata = {"format": "pt", "state": json.dumps(tree), "trained": json.dumps(self.trained)}


def save(directory: Path, step: int, encoded: Encoded, ranks: Ranks) -> None:
    """Every rank calls it with its own state. A tensor that is the same as rank 0's is written once."""
    tensors = encoded.tensors
    digests = {name: digest_of(tensor) for name, tensor in tensors.items()} if ranks.count > 1 else {}
    first, name = ranks.of_first((digests, series_in(directory).hidden_path().name))
    if ranks.rank > 0:
        tensors = {name: tensor for name, tensor in tensors.items() if digests[name] != first.get(name)}
    partial = directory / name

    def write() -> tuple[int, str | None]:
        _names.make_directories(partial)
        check = functools.partial(divergence.first_diverged, tensors, encoded.trained)
        return tensor_file.Layout(tensors, encoded.metadata).write(_rank_file(partial, ranks.rank), check)

    def complete(checksums: list[int]) -> None:
        if not all(_names.exists(_rank_file(partial, rank)) for rank in range(ranks.count)):
            raise OSError(f"the ranks do not all see the same {directory}")
        (partial / MANIFEST).write_text(json.dumps({"ddpl_resume_format": FORMAT, "crc32": checksums}) + "\n")
        sync(partial / MANIFEST)
        sync(partial)

    try:
        checksums, diverged = map(list, zip(*_on_all(ranks, write)))
        for tensor in filter(None, diverged):
            _on_all(ranks, lambda: remove(partial) if ranks.rank == 0 else None)
            divergence.end_the_job(step, tensor)
        _on_all(ranks, lambda: complete(checksums) if ranks.rank == 0 else None)
    except OSError:
        if ranks.rank == 0:
            remove(partial)
        raise
    _on_all(ranks, lambda: Store(series_in(directory)).publish(partial, step) if ranks.rank == 0 else None)


class Checkpoint:
    def __init__(self, place: Path | str, ranks: int, open_file: Callable[[int], TensorFile]) -> None:
        """`place` is its directory, or words for where else it is."""
        self.place, self.ranks, self._open_file = place, ranks, open_file
        self._files: dict[int, TensorFile] = {}
        self.tree = functools.cache(lambda rank: json.loads(self._file(rank).metadata["state"]))
        self._shards = functools.cache(self._shards_of)

    def _file(self, rank: int) -> TensorFile:
        if rank not in self._files:
            self._files[rank] = self._open_file(rank)
        return self._files[rank]

    def count_views(self) -> int:
        """Those that are still in use."""
        return sum(file.count_views() for file in self._files.values())

    def close(self) -> None:
        """Unmaps the files until they are next read. NFS cannot remove one that is mapped."""
        self._files.clear()

    def view(self, rank: int, name: str) -> torch.Tensor:
        return self._file(rank if name in self._file(rank) else 0).view(name)

    def _shards_of(self, rank: int) -> dict[str, list[int]]:
        nodes = leaves([*self.tree(rank).values()])
        return {node["shard"]: node["offsets"] for node in nodes if "shard" in node}

    def region(self, rank: int, name: str, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        """A part of a sharded tensor, from whichever ranks saved it. `rank` is asked first."""
        region = torch.empty([*sizes], dtype=self.view(rank, name).dtype, device="cpu")
        missing, seen = region.numel(), set()
        for other in [rank, *range(self.ranks)]:
            if missing == 0:
                break
            starts = self._shards(other).get(name)
            if starts is None or (piece := self.view(other, name)).numel() == 0 or tuple(starts) in seen:
                continue
            seen.add(tuple(starts))
            target = region
            for axis, (start, offset, size) in enumerate(zip(starts, offsets, sizes)):
                low = max(start, offset)
                count = max(0, min(start + piece.shape[axis], offset + size) - low)
                piece = piece.narrow(axis, low - start if count else 0, count)
                target = target.narrow(axis, low - offset if count else 0, count)
            missing -= target.copy_(piece).numel()
        if missing:
            raise ValueError(f"{self.place} lacks some shards of `{name}`")
        return region


def checked(path: Path, first: int = 0, stride: int = 1) -> Checkpoint:
    """Checks those ranks' files. An error in reading is no damage: it may be this node's alone."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["ddpl_resume_format"] > FORMAT:
            raise RuntimeError(f"{path} was written by a newer ddpl; upgrade ddpl")
        checksums = [int(checksum) for checksum in manifest["crc32"]]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"its {MANIFEST} is missing or unreadable ({error})") from None
    for rank in range(first, len(checksums), stride):
        file = _rank_file(path, rank)
        if not _names.exists(file):
            raise DamagedCheckpoint(f"{file.name} is missing")
        if tensor_file.checksum_of(file) != checksums[rank]:
            raise DamagedCheckpoint(f"{file.name} has the wrong checksum")
    return Checkpoint(path, len(checksums), lambda rank: TensorFile(_rank_file(path, rank)))


def saved_by_the_record(run_dir: Path) -> int:
    """The highest step that events.jsonl says was saved, or was the last of finished work."""
    path, highest = run_dir / "events.jsonl", 0
    for line in path.read_bytes().splitlines() if _names.exists(path) else ():
        with suppress(ValueError, KeyError, TypeError):
            event = json.loads(line)
            if event["event"] == "saved":
                highest = max(highest, event["step"])
            elif event["outcome"] == "finished":
                highest = max(highest, event["steps"]["last"])
    return highest


def newest(directory: Path, ranks: Ranks | None = None) -> Checkpoint | None:
    """The newest whole one. The ranks share the checking."""
    paths = [path for *_, path in reversed(series_in(directory).listed())]
    rank, count = (ranks.rank, ranks.count) if ranks else (0, 1)
    if ranks:
        paths = [directory / name for name in ranks.of_first([path.name for path in paths])]
    for path in paths:
        damage = None
        try:
            _names.await_sight(path, functools.partial(_names.exists, path))
            checkpoint = checked(path, rank, count)
        except DamagedCheckpoint as error:
            damage = str(error)
        damage = next(filter(None, ranks.gather(damage)), None) if ranks else damage
        if not damage:
            return checkpoint
        if rank == 0:
            print(f"ddpl: skipping the damaged checkpoint {path}: {damage}", file=sys.stderr, flush=True)
    if paths:
        raise RuntimeError(
            f"every checkpoint in {directory} is damaged, or is not from ddpl.resume."
            " Restore one, or start afresh in another run directory"
        )
    return None
