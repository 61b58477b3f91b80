"""One pass over a loader, which can go on from a saved position."""

from __future__ import annotations

import copy
import itertools
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from . import caches, generators
from .generators import Generators, IsolatedGenerators, Seeds
from .order import Order

_END = object()
MOST_REWOUND = 64
# `ddpl verify` makes every DataLoader this short.
most_batches = math.inf
Batches = Generator[Any, None, None]
# For each loader with persistent workers: the feed that they read, and their iterator.
_persistent: weakref.WeakKeyDictionary[Any, tuple[_IndexSampler, Any]] = weakref.WeakKeyDictionary()


def has_state(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def length_of(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:
        return None


def loader_in(loader: Any) -> Any:
    """A progress bar or a prefetcher may hold it."""
    for name in ("iterable", "loader", "dataloader", "data_loader"):
        if not isinstance(loader, DataLoader) and isinstance(getattr(loader, name, None), DataLoader):
            loader = getattr(loader, name)
    return loader


def _parts(loader: Any) -> dict[str, Any]:
    """The loader, its data set and its samplers, by their paths."""
    loader = loader_in(loader)
    found = {"loader": loader}
    for path in [
        "dataset",
        "sampler",
        "batch_sampler",
        "sampler.sampler",
        "batch_sampler.sampler",
        "batch_sampler.batch_sampler.sampler",
    ]:
        part = loader
        for name in path.split("."):
            part = getattr(part, name, None)
        if part is not None and not any(part is known for known in found.values()):
            found[path] = part
    return found


def set_epoch(loader: Any, epoch: int) -> None:
    for part in _parts(loader).values():
        if callable(getattr(part, "set_epoch", None)):
            part.set_epoch(epoch)


def generators_of(loader: Any) -> dict[str, Any]:
    owned = {f"{path}.generator": getattr(part, "generator", None) for path, part in _parts(loader).items()}
    return {name: value for name, value in owned.items() if generators.is_generator(value)}


def make_generators(loader: Any, names: Container[str]) -> None:
    """Those of `generators_of` that a sampler would make only when it is first used."""
    for path, part in _parts(loader).items():
        if f"{path}.generator" in names and getattr(part, "generator", False) is None:
            part.generator = _generator_from(0)


def isolate_loaders(loaders: Iterable[Any]) -> None:
    """A loader draws a seed for its workers from the global generator when it starts.

    A persistent one does so once in each process, and so does one that the script cycles through. Where
    there are no workers, or only one such draw, it can as well come from elsewhere.
    """
    for it in loaders:
        fields = vars(it)
        if (fields.get("persistent_workers") or fields.get("num_workers") == 0) and it.generator is None:
            it.generator = _generator_from(torch.initial_seed())


def _generator_from(seed: int) -> torch.Generator:
    """A loader draws from it on the default device."""
    return torch.Generator(torch.empty(0).device).manual_seed(seed)


def _seed_and_give(seeds: Seeds, position: int, indices: Any) -> Any:
    generators.seed(seeds, position)
    return indices


class _Seeded:
    """A loader's process unpickles this just before it makes the batch, and gets the plain indices."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _seed_and_give, self._arguments


class _IndexSampler:
    """Takes a sampler's place while the loader makes its iterator."""

    batches: Iterator[Any]

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


def open_pass(
    loader: Any, rank: int, ranks: int, say: Callable[[str], None], saved: dict[str, Any] | None
) -> Pass:
    """To go on from a saved position, first restore the generators to what they were when its pass began."""
    if is_indexed(loader):
        return IndexedPass(loader, rank, ranks, saved or {})
    return StreamPass(loader, ranks, say, saved or {})


def is_indexed(loader: Any) -> bool:
    inner = unwrapped(loader)
    # That one has rank 0 read for all.
    is_dispatched = type(loader).__name__ == "DataLoaderDispatcher"
    return _is_ordinary(inner) and not isinstance(inner.dataset, IterableDataset) and not is_dispatched


def rewound(position: dict[str, Any], batches: int) -> dict[str, Any]:
    """That many batches earlier."""
    sizes = position.get("last_sizes", [])
    samples = position.get("samples_of_all_ranks", 0) - sum(sizes[len(sizes) - batches :]) * position["ranks"]
    earlier = {"batches": position["batches"] - batches, "last_sizes": sizes[: len(sizes) - batches]}
    return position | earlier | {"samples_of_all_ranks": samples}


def unwrapped(loader: Any) -> Any:
    """Accelerate's loaders wrap PyTorch's."""
    return getattr(loader, "base_dataloader", loader)


def _is_ordinary(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not has_state(loader)


class Pass:
    """Its `position` counts what the loop has consumed, and not what the loader has prefetched."""

    _iterator: Batches

    def __init__(self, loader: Any, ranks: int, saved: dict[str, Any]) -> None:
        self._loader, self._inner, self._ranks = loader, unwrapped(loader), ranks
        self._isolated, self._seeds = IsolatedGenerators(), generators.draw_seeds()
        self._most = most_batches if isinstance(self._inner, DataLoader) else math.inf
        self.batches: int = saved.get("batches", 0)

    def position(self) -> dict[str, Any]:
        return {"batches": self.batches, "ranks": self._ranks}

    def has_lasting_state(self) -> bool:
        """Whether the next pass depends on more of this one than its generators."""
        raise NotImplementedError

    def stream(self) -> object:
        """The script's own iterator, if a resume reads that forward."""
        return None

    def close(self) -> None:
        """A loader's workers take seconds each to end if that is left to the garbage collector."""
        self._iterator.close()

    def __iter__(self) -> Pass:
        return self

    def __next__(self) -> Any:
        if self.batches >= self._most:
            raise StopIteration
        with self._isolated:
            batch = next(self._iterator)
        self.batches += 1
        return batch


class StreamPass(Pass):
    """It asks the loader for its position, or else reads forward to it."""

    def __init__(self, loader: Any, ranks: int, say: Callable[[str], None], saved: dict[str, Any]) -> None:
        super().__init__(loader, ranks, saved)
        # A data set in other processes has its state there, and Accelerate's is a batch ahead.
        is_here = _is_ordinary(loader) and loader.num_workers == 0 and loader is self._inner
        asked, holder = (loader.dataset, loader.dataset) if is_here else (self._inner, loader)
        self._stateful = holder if has_state(asked) else None
        first = 0
        if self.batches and saved["ranks"] != ranks:
            say(
                "a stream cannot be dealt anew to another number of ranks, so this epoch may repeat or miss"
                " samples"
            )
        if saved.get("stream") is not None and self._stateful is not None:
            self._stateful.load_state_dict(saved["stream"])
            first = self.batches
        elif self.batches and not isinstance(loader, (list, tuple, range)):
            say(
                f"this loader cannot say where it is, so its first {self.batches} batches are read again and"
                " dropped. One with state_dict, such as torchdata's StatefulDataLoader, would go on at once"
            )
        with self._isolated:
            generators.seed(self._seeds, -1)
            self._stream = iter(loader)
            self._iterator = _seeded_batches(self._stream, self._seeds, first)
            # Now, since reading them may change variables that are about to be restored.
            for _ in itertools.islice(self._iterator, max(0, self.batches - first)):
                pass

    def position(self) -> dict[str, Any]:
        own = {} if self._stateful is None else {"stream": self._stateful.state_dict()}
        return super().position() | own

    def has_lasting_state(self) -> bool:
        return self._stateful is not None

    def close(self) -> None:
        super().close()
        self._stream = iter(())

    def stream(self) -> object:
        return self._stream if self._stateful is None else None


def _seeded_batches(iterator: Iterator[Any], seeds: Seeds, first: int) -> Batches:
    for index in itertools.count(first):
        generators.seed(seeds, index)
        if (batch := next(iterator, _END)) is _END:
            return
        yield batch


class IndexedPass(Pass):
    """It skips indices, and reads no sample twice."""

    def __init__(self, loader: Any, rank: int, ranks: int, saved: dict[str, Any]) -> None:
        super().__init__(loader, ranks, saved)
        own = (self._seeds[2] + rank * 0x85EBCA6B) % 2**32
        self._seeds = own, own ^ 0x5BD1E995, own ^ 0xC2B2AE35
        # Of this rank. On another number of ranks, the same share of all.
        self._samples: int = saved.get("samples_of_all_ranks", 0) // ranks
        # Of the batches that the loader has been asked for, and of those last consumed.
        self._sizes: list[int] = []
        self._is_first = True
        self._last_sizes = deque[int](saved.get("last_sizes", ()), MOST_REWOUND)
        parts = _parts(self._inner).items()
        stateful = {path: part for path, part in parts if "sampler" in path and has_state(part)}
        for path, state in saved.get("samplers", {}).items():
            if path in stateful:
                stateful[path].load_state_dict(state)
        self._sampler_states = copy.deepcopy({path: part.state_dict() for path, part in stateful.items()})
        self._iterator = self._open(saved.get("order"))

    def position(self) -> dict[str, Any]:
        own = {"samples_of_all_ranks": self._samples * self._ranks, "samplers": self._sampler_states}
        return super().position() | own | {"last_sizes": [*self._last_sizes], "order": self._order.saved()}

    def has_lasting_state(self) -> bool:
        return bool(self._sampler_states)

    def __next__(self) -> Any:
        if self._is_first:
            self._is_first = False
            with caches.watching(self._inner.dataset):
                batch = super().__next__()
        else:
            batch = super().__next__()
        self._last_sizes.append(self._sizes.pop(0))
        self._samples += self._last_sizes[-1]
        return batch

    def _open(self, saved_order: Any) -> Batches:
        inner = self._inner
        name = "sampler" if inner.batch_sampler is None else "batch_sampler"
        sampler, start, position = getattr(inner, name), self._samples, 0
        if kinds := getattr(self._loader, "rng_types", None):
            # Accelerate would make its ranks shuffle alike only after the order has been drawn.
            sys.modules["accelerate.utils"].synchronize_rng_states(kinds, self._loader.synchronized_generator)
        drawn: Iterable[Any] = sampler
        # With another batch size or number of ranks, the position can be inside a batch.
        if type(sampler) is BatchSampler and (position := start % sampler.batch_size):
            drawn = BatchSampler(
                itertools.islice(sampler.sampler, position, None), sampler.batch_size, sampler.drop_last
            )
        self._order = Order(
            inner, drawn, Generators(generators_of(inner)), [self._ranks, position], saved_order
        )
        # Cut here too, so that a loader which wraps this one sees its end.
        chunks = itertools.islice(self._order.batches(), self._most if isinstance(self._most, int) else None)

        # Persistent workers keep this alive, so it must not hold the loader.
        seeds, sizes, seeded = self._seeds, self._sizes, _Seeded if inner.num_workers else _seed_and_give

        def indices(position: int) -> Iterator[Any]:
            for batch in chunks:
                size = len(batch) if name == "batch_sampler" and isinstance(batch, Sized) else 1
                if position + size > start:
                    sizes.append(size)
                    yield seeded(seeds, position, batch)
                position += size

        feed, workers = _persistent.get(inner) or (_IndexSampler(sampler), None)
        feed.batches = indices(position)
        return _through(self._loader, name, feed, workers, seeds[2])


def _through(loader: Any, name: str, feed: _IndexSampler, workers: Any, seed: int) -> Batches:
    """The loader's own iterator. The loader is itself again before the loop's body sees it."""
    fields = vars(unwrapped(loader))
    ours = {name: feed, "generator": _generator_from(seed), "_iterator": workers}
    if "in_order" in fields:
        ours["in_order"] = True
    theirs = {key: fields[key] for key in ours}
    fields.update(ours)
    try:
        iterator = iter(loader)
        first = [*itertools.islice(iterator, 1)]
        if fields["_iterator"] is not None:
            _persistent[unwrapped(loader)] = feed, fields["_iterator"]
    finally:
        fields.update(theirs)
    while first:
        yield first.pop()
    # Not `yield from`, whose call of iter() a loader's iterator may take for a new epoch.
    while (batch := next(iterator, _END)) is not _END:
        yield batch
