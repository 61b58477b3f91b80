"""How the script's variables differ from their marks, as the entries of a checkpoint."""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from types import FrameType
from typing import Any

import torch

from . import caches, hooks
from .checksums import is_flat
from .holders import ATOMS
from .lost import Loss, Unsavable
from .marks import MOST_ITEMS, Given, Holder, Scope, Stamp, label_of
from .torch_internals import TENSOR_HOOK_TABLES, is_parametrised, is_sharded, local_part
from .value_writer import ValueWriter
from .values import ABSENT, FRESH, with_own_pid

# When a change is restored: always, if the script and its arguments are the same, or never.
ALWAYS, IF_SAME, COMPARED = "always", "if same", "compared"
# Or at a moment that a resume passes again: this one, or the end of the loop of that number in the epoch.
EPOCH = "epoch"
# Or before the inner loop begins.
DATA = "data"
DATA_PATH = "loop:batches"


def variable_of(path: str) -> str:
    """Enough of its name to know it by."""
    return re.split(r"[.\[]", label_of(path))[0]


def is_same(first: Any, now: Any) -> bool:
    if len(first) != len(now) or not all(map(operator.is_, first, now)):
        return False
    return type(first) is list or all(map(operator.is_, first.values(), now.values()))


def differs(first: Any, now: Any) -> bool:
    return first is not now and (type(first) is not type(now) or type(now) not in ATOMS or first != now)


class SetUp:
    """What cannot be saved, but is made on demand in a script's first update, and so in each run's first."""

    def __init__(self) -> None:
        self.is_first_update = True
        self.made: dict[str, Any] = {}

    def has(self, holder: Holder, key: Any, value: Any) -> bool:
        path = holder.path_of(key)
        # A variable that had no value at all is most likely a step's own.
        if self.is_first_update and (key in holder.first or not holder.path.endswith(":")):
            self.made[path] = value
        return self.made.get(path, ABSENT) is value


class Changes:
    """One save's worth. Each entry is a kind, a path, when to restore it, and its contents."""

    def __init__(self, writer: ValueWriter, given: Given, remade: dict[str, int], set_up: SetUp) -> None:
        """`remade` has the places that the code above the inner loop assigns, with the values' identities."""
        self.entries: list[list[Any]] = []
        # Places that a resume fills with a `Lost`.
        self.lost: dict[str, None] = {}
        # What has changed inside, and so cannot even be replaced by one.
        self.unrestorable: list[str] = []
        # Places that are left for the resumed script to fill again.
        self.set_up: dict[str, None] = {}
        # For each variable, the bytes that it adds, and the time that comparing it has taken.
        self.sizes: dict[str, int] = {}
        self.seconds = defaultdict[str, float](float)
        self._is_in_a_moment = False
        self._given, self._writer, self._remade, self._set_up = given, writer, remade, set_up

    def made(self) -> list[Any]:
        """The values that the entries hold whole, since they are newer than the marks."""
        return self._writer.written()

    def _begin(self, scope: Scope) -> None:
        writer = self._writer
        writer.loss, writer.bytes = Loss.NONE, 0
        writer.is_lenient = writer.skips_iterators = bool(scope.library)
        writer.is_in_data = scope.is_data

    def _finish(self, path: str, scope: Scope) -> None:
        is_remade = path in self._remade or path.startswith("inner ")
        if self._writer.loss > (Loss.UNLESS_REMADE if is_remade else Loss.LIVE) and not scope.library:
            self.lost[path] = None
        self._count_bytes(path)

    def _write_place(self, holder: Holder, key: Any, value: Any) -> Any:
        writer, path, count = self._writer, holder.path_of(key), self._writer.count_written()
        self._begin(holder.scope)
        node = writer.write(value)
        is_unsaved = node == ["unsaved", Loss.UNLESS_REMADE]
        if writer.loss and holder.first.get(key) is None and not holder.scope.library:
            # A data set opens such things in each of a loader's processes, and a dict of kernels is a cache.
            is_on_demand = holder.scope.is_data and writer.loss < Loss.CERTAIN
            is_on_demand |= is_unsaved and callable(value) and holder.is_a_collection()
            if is_set_up := not is_on_demand and is_unsaved and self._set_up.has(holder, key, value):
                self.set_up[path] = None
            if is_on_demand or is_set_up:
                writer.forget_since(count)
                return FRESH
        if is_unsaved and self._remade.get(path, id(value)) != id(value):
            node, writer.loss = ["unsaved", int(Loss.CERTAIN)], Loss.CERTAIN
        self._finish(path, holder.scope)
        return node

    def _count_bytes(self, path: str) -> None:
        if self._writer.bytes and not self._is_in_a_moment:
            self.sizes[variable_of(path)] = self.sizes.get(variable_of(path), 0) + self._writer.bytes

    def add_data(self, origin: Any) -> None:
        """Before all else, which may refer to its parts. The code above the loop has made it."""
        if not self._given.ignores(DATA_PATH):
            self._begin(Scope(library=DATA_PATH, is_data=True))
            self._writer.skips_iterators = False
            self.entries.append(["data", DATA_PATH, DATA, self._writer.write(origin)])
            self._count_bytes(DATA_PATH)

    def add_holders(self, group: list[tuple[Holder, Any, bool]]) -> None:
        """Each with its contents now, and whether it has changed deep inside.

        A library's object is one group, since half of it may be of no use.
        """
        before, count = len(self.entries), self._writer.count_written()
        is_whole = False not in [self._add_holder(*it) for it in group]
        if not is_whole and group[0][0].scope.library and not isinstance(group[0][0].value, FrameType):
            del self.entries[before:]
            self._writer.forget_since(count)

    def add_moment(self, moment: str | int, held: list[tuple[Holder, Any]]) -> None:
        """Its entries refer to no others, since they are restored by themselves."""
        before, lost = len(self.entries), dict(self.lost)
        self._is_in_a_moment = True
        self._writer.forget_since(0)
        for holder, then in held:
            self._add_holder(holder, then)
        self.entries[before:] = [[kind, path, moment, it] for kind, path, _, it in self.entries[before:]]
        self.entries.append(["moment", "", moment, None])
        self.lost = lost

    def _add_holder(self, holder: Holder, now: Any, is_changed_inside: bool = False) -> bool:
        first, scope = holder.first, holder.scope
        if self._given.ignores(holder.path) or _is_a_large_cache(holder, now):
            return True
        if type(now) is list:
            self._begin(scope)
            self.entries.append(["items", holder.path, ALWAYS, self._writer.items(now)])
            self._finish(holder.path, scope)
            return not self._writer.loss
        kept = [key for key in now if key in first]
        is_reordered = holder.is_a_collection() and kept != [key for key in first if key in now]
        is_reordered = is_reordered and type(kept[0]) in ATOMS
        keys = [
            key
            for key, it in now.items()
            if is_reordered
            or differs(first.get(key, ABSENT), it)
            or (is_changed_inside and type(it) not in ATOMS)
        ]
        removed = [key for key in first if (is_reordered or key not in now) and holder.has_place(key)]
        if removed:
            self.entries.append(["removed", holder.path, ALWAYS, [*map(self._writer.write, removed)]])
        return self.add_places(holder, {key: now[key] for key in keys}, ALWAYS)

    def add_places(self, holder: Holder, places: dict[Any, Any], when: str) -> bool:
        pairs = []
        for key, value in places.items():
            path = holder.path_of(key)
            is_swapped = holder.scope.is_swapped or (holder.scope.is_in_a_module and is_sharded(value))
            is_fsdps = is_swapped and isinstance(value, torch.Tensor)
            if holder.has_place(key) and not is_fsdps and not self._given.ignores(path):
                pairs.append([self._writer.write(key), self._write_place(holder, key, value)])
        if holder.scope.is_data and any(node is FRESH for _, node in pairs):
            # It may have a flag that says that it has opened the file.
            pairs = [
                [key, node] for key, node in pairs if node is not True or holder.first.get(key) is not False
            ]
        if pairs:
            self.entries.append(["places", holder.path, when, with_own_pid(pairs)])
        return not any(node is FRESH for _, node in pairs)

    def add_contents(self, stamp: Stamp, value: Any, when: str) -> None:
        if self._given.ignores(stamp.path):
            return
        self._begin(stamp.scope)
        try:
            if stamp.is_tensor:
                self.entries.append(["contents", stamp.path, when, self._writer.plain(local_part(value))])
            else:
                self.entries.append(["array", stamp.path, when, self._writer.array(value)])
            self._count_bytes(stamp.path)
        except Unsavable:
            if when == ALWAYS:
                self.unrestorable.append(stamp.path)

    def add_class(self, holder: Holder) -> None:
        if is_parametrised(type(holder.value)) or is_parametrised(holder.first_class):
            self.entries.append(["parametrised", holder.path, ALWAYS, None])
        elif (node := self._writer.write(type(holder.value)))[0] in ("new", "known", "same"):
            self.entries.append(["class", holder.path, ALWAYS, node])
        elif not self._given.ignores(holder.path):
            self.unrestorable.append(holder.path)

    def add_hooks(self, table: Holder) -> None:
        now = hooks.state_in(table.value)
        if not is_same(hooks.state_in(table.first), now):
            self._begin(Scope())
            # A hook that was there at first may have another key in another run.
            pairs = [[None if key in table.first else key, self._writer.write(it)] for key, it in now.items()]
            self.entries.append(["hooks", table.path, ALWAYS, pairs])
            self._finish(table.path, Scope())

    def add_tensor_hooks(self, stamp: Stamp, tensor: torch.Tensor, known: dict[int, str]) -> None:
        """A tensor has no table until its first hook."""
        for name in TENSOR_HOOK_TABLES:
            table = getattr(tensor, name, None)
            if table and id(table) not in known and hooks.state_in(table):
                self._begin(Scope(library=None if len(hooks.state_in(table)) == len(table) else stamp.path))
                self.entries.append(["table", stamp.path, ALWAYS, [name, self._writer.write(table)]])
                self._finish(f"{stamp.path}.{name}", Scope())

    def add_gradient(self, stamp: Stamp, tensor: torch.Tensor) -> None:
        if tensor.requires_grad != stamp.requires_grad:
            self.entries.append(["learns", stamp.path, ALWAYS, tensor.requires_grad])
        is_wanted = id(tensor) not in self._writer.spent and not stamp.scope.is_swapped
        if is_wanted and tensor.is_leaf and tensor.grad is not None:
            self._begin(Scope(library=stamp.path))
            self.entries.append(["gradient", stamp.path, ALWAYS, self._writer.write(tensor.grad)])


def _is_a_large_cache(holder: Holder, now: Any) -> bool:
    """Reading fills it again. A table of numbers, such as a vocabulary, is cheap, and may well be state."""
    is_large = holder.scope.is_data and len(now) - len(holder.first) > MOST_ITEMS
    return is_large and caches.is_filled_by_reading(holder.value) and not is_flat(now.values())
