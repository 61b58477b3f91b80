"""Naming a collate function whose state a resume cannot restore."""

from __future__ import annotations

import contextlib
import enum
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.utils import data

from .._resume import generators, holders, passes
from .._resume.checksums import SMALL_BYTES, checksum_of
from .._resume.holders import Kind, contents_of, kind_of
from .._resume.objects import some_of
from .._resume.ranks import Ranks
from .._resume.sources import Counted
from .._resume.torch_internals import version_of
from .._resume.values import is_clock
from .script_state import ScriptState

_MOST_VALUES, _MOST_ITEMS = 2000, 100
# By their paths, the values that a call has changed, or the holders of such numbers.
Changed = dict[str, Any]


class Use(enum.Enum):
    """Of a loader."""

    OTHER = enum.auto()
    # The trainer keeps it from one validation to the next.
    VALIDATION = enum.auto()
    TRAINING = enum.auto()
    # The trainer asks for each batch a step early.
    TRAINING_AHEAD = enum.auto()


def _reading_of(value: Any) -> object:
    """A dict that grows has none, since it is most likely a cache, as in a tokenizer."""
    kind = kind_of(value)
    if kind is Kind.GENERATOR:
        # The global ones are seeded for each batch.
        is_global = value is vars(random)["_inst"] or value is torch.default_generator
        return None if is_global else generators.digest_of(value)
    if kind is Kind.TENSOR:
        return version_of(value)
    if kind is Kind.ARRAY:
        return checksum_of(value) if value.nbytes <= SMALL_BYTES else None
    if kind is Kind.ITERATOR:
        return repr(value)
    return value.count if type(value) is Counted else len(value) if type(value) in (list, deque) else None


def _parts_of(path: str, value: Any) -> list[tuple[str, Any, Any]]:
    """Each with its path and its holder."""
    kind = kind_of(value)
    if kind in (Kind.SEQUENCE, Kind.MAPPING):
        contents = contents_of(value) if len(value) <= _MOST_ITEMS else []
        pairs = contents.items() if isinstance(contents, dict) else enumerate(contents)
        return [(f"{path}[{key!r}]", it, value) for key, it in pairs]
    is_entered = type(value) in (FunctionType, MethodType) or kind is Kind.OBJECT
    is_entered |= kind is Kind.CODE and isinstance(value, type) and holders.is_own_class(value)
    if not is_entered or issubclass(type(value), torch.nn.Module):
        return []
    named = contents_of(value) | holders.bound_by(value) | {"__class__": type(value)}
    parts = [(f"{path}.{key}", it, value) for key, it in named.items()]
    if type(value) is FunctionType and holders.is_own(namespace := value.__globals__):
        parts += [(it, namespace[it], namespace) for it in value.__code__.co_names if it in namespace]
    return parts


def _readings(collate: Any) -> dict[str, tuple[object, Any]]:
    """Marks would not do, since they read tensors, which a forked process cannot do on a GPU."""
    found: dict[str, tuple[object, Any]] = {}
    queue, seen = [("collate_fn", collate, None)], set[int]()
    for path, value, holder in queue:
        if type(value) in (int, float) and not is_clock(value):
            found[path] = repr(value), holder
        elif kind_of(value) is not Kind.VALUE and id(value) not in seen:
            seen.add(id(value))
            found[path] = _reading_of(value), value
            queue += _parts_of(path, value) if len(queue) < _MOST_VALUES else []
    return found


class _Watched:
    def __init__(self, collate: Any, tell: Callable[[Changed], None]) -> None:
        self._collate, self._tell, self._calls = collate, tell, 0

    def __call__(self, samples: Any) -> Any:
        self._calls += 1
        # The first call may set things up. After it, ever fewer are watched.
        if self._calls == 1 or self._calls & (self._calls - 1):
            return self._collate(samples)
        before = _readings(self._collate)
        batch = self._collate(samples)
        after = _readings(self._collate).items()
        if changed := {path: it for path, (now, it) in after if path in before and before[path][0] != now}:
            self._tell(changed)
        return batch


def _notice(changed: Changed, rest: str) -> str:
    return f"a resume will not be exact, since the collate function changes {some_of(changed)} {rest}"


def _tell_from_a_worker(has_told: torch.Tensor, changed: Changed) -> None:
    worker = data.get_worker_info()
    if worker and worker.id == 0 and not has_told.item():
        has_told.fill_(True)
        rest = "in a loader's worker processes. Use no workers, or let it draw from the global generators"
        print(f"ddpl: {_notice(changed, rest)}", file=sys.stderr, flush=True)


class Collators:
    """Only a call shows whether one has state, so some are watched, in whichever process makes the batch."""

    def __init__(self, use_of: Callable[[Any], Use], script: ScriptState, ranks: Ranks) -> None:
        self._use_of, self._script, self._ranks = use_of, script, ranks
        self._checked: set[tuple[Use, str]] = set()

    @functools.cached_property
    def _has_told(self) -> torch.Tensor:
        """Shared, since each epoch may have new workers."""
        flag = torch.zeros((), dtype=torch.bool, device="cpu")
        flag.share_memory_()
        return flag

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Only a loader's iterators get the watched function, so the script still finds its own."""
        kind: Any = data.dataloader._BaseDataLoaderIter
        plain = kind.__init__

        def begin(iterator: Any, loader: Any) -> None:
            plain(iterator, loader)
            is_default = loader.collate_fn in (data.default_collate, data.default_convert)
            if self._ranks.rank == 0 and not is_default and (tell := self._teller_for(loader)):
                iterator._collate_fn = _Watched(iterator._collate_fn, tell)

        kind.__init__ = begin
        try:
            yield
        finally:
            kind.__init__ = plain

    def _teller_for(self, loader: Any) -> Callable[[Changed], None] | None:
        use = self._use_of(loader)
        if loader.num_workers:
            # New workers begin afresh at each pass, and a resume reads a stream again from its start.
            is_read_again = isinstance(loader.dataset, data.IterableDataset) and not passes.has_state(loader)
            is_whole = is_read_again or use in (Use.OTHER, Use.VALIDATION)
            is_exact = is_whole and not loader.persistent_workers
            return None if is_exact else functools.partial(_tell_from_a_worker, self._has_told)
        if use is Use.TRAINING_AHEAD and passes.has_state(loader):
            return self._tell_of_a_batch_ahead
        return None if use is Use.OTHER else functools.partial(self._tell_of_the_unsaved, use)

    def _tell_of_a_batch_ahead(self, changed: Changed) -> None:
        rest = "for a batch that a loader with a state_dict will make again. Use a plain DataLoader"
        self._ranks.say(_notice(changed, rest))

    def _tell_of_the_unsaved(self, use: Use, changed: Changed) -> None:
        # Once for each, since the answer takes as long as a save's look for changes.
        if new := {path: it for path, it in changed.items() if (use, path) not in self._checked}:
            self._checked.update((use, path) for path in new)
            if unsaved := self._script.unsaved_among(new):
                rest = "where no save finds it. Keep that state in a global variable or in the model"
                self._ranks.say(_notice(unsaved, rest))
