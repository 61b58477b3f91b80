"""How the script's variables differ from their marks, as the entries of a checkpoint."""

from __future__ import annotations

import operator
import re
from types import FrameType
from typing import Any

import torch

from .holders import ATOMS, Kind, kind_of
from .marks import Given, Holder, Marks, Scope, Stamp, label_of
from .torch_internals import is_sharded, local_part
from .value_writer import ValueWriter
from .values import ABSENT, FRESH, Loss, Unsavable

# When a change is restored: always, if the script and its arguments are the same, or never.
ALWAYS, IF_SAME, COMPARED = "always", "if same", "compared"
# Or at a moment that a resume passes again: this one, or the end of the loop of that number in the epoch.
EPOCH = "epoch"


def variable_of(path: str) -> str:
    """Enough of its name to know it by."""
    return re.split(r"[.\[]", label_of(path))[0]


def is_same(first: Any, now: Any) -> bool:
    if len(first) != len(now) or not all(map(operator.is_, first, now)):
        return False
    return type(first) is list or all(map(operator.is_, first.values(), now.values()))


def differs(first: Any, now: Any) -> bool:
    return first is not now and (type(first) is not type(now) or type(now) not in ATOMS or first != now)


class Changes:
    """One save's worth. Each entry is a kind, a path, when to restore it, and its contents."""

    def __init__(
        self, marks: Marks, given: Given, state: dict[Any, Any], spent: set[int], remade: set[str]
    ) -> None:
        self.entries: list[list[Any]] = []
        self.lost: dict[str, None] = {}
        self.sizes: dict[str, int] = {}
        self._is_in_a_moment = False
        self._given, self._writer = given, ValueWriter(marks, state)
        self._writer.spent, self._remade = spent, remade

    def _write(self, path: str, value: Any, scope: Scope) -> Any:
        writer = self._writer
        writer.loss, writer.bytes = Loss.NONE, 0
        node = writer.write(value)
        # A function in a variable is most likely one that the loop defines in each step.
        is_remade = path in self._remade or path.startswith("inner ") or kind_of(value) is Kind.CODE
        if writer.loss > (Loss.UNLESS_REMADE if is_remade else Loss.NONE) and not scope.library:
            self.lost[path] = None
        self._count_bytes(path)
        return node

    def _count_bytes(self, path: str) -> None:
        if self._writer.bytes and not self._is_in_a_moment:
            self.sizes[variable_of(path)] = self.sizes.get(variable_of(path), 0) + self._writer.bytes

    def add_holders(self, group: list[tuple[Holder, Any]]) -> None:
        """With their contents now. A library's object is one group, since half of it may be of no use."""
        before, count = len(self.entries), self._writer.count_written()
        is_whole = False not in [self._add_holder(holder, now) for holder, now in group]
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

    def _add_holder(self, holder: Holder, now: Any) -> bool:
        first, scope = holder.first, holder.scope
        if self._given.ignores(holder.path):
            return True
        if scope.is_data and kind_of(holder.value) is not Kind.OBJECT and len(now) > len(first):
            # Most likely a cache, which may be as large as the data.
            self.lost[holder.path] = None
            return True
        if type(now) is list:
            nodes = [self._write(holder.path, it, scope) for it in now]
            self.entries.append(["items", holder.path, ALWAYS, nodes])
            return not any(it is FRESH for it in nodes)
        kept = [key for key in now if key in first]
        is_reordered = kind_of(holder.value) is Kind.MAPPING and not holder.path.endswith(":")
        is_reordered = (
            is_reordered and kept != [key for key in first if key in now] and type(kept[0]) in ATOMS
        )
        keys = [key for key in now if is_reordered or differs(first.get(key, ABSENT), now[key])]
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
                pairs.append([self._writer.write(key), self._write(path, value, holder.scope)])
                # Such as a function that has taken another's place.
                was_code = kind_of(holder.first.get(key)) is Kind.CODE and not holder.scope.library
                if (
                    pairs[-1][1] is FRESH
                    and was_code
                    and getattr(value, "__code__", 0) != _code_of(holder, key)
                ):
                    self.lost[path] = None
        if pairs:
            self.entries.append(["places", holder.path, when, pairs])
        return not any(node is FRESH for _, node in pairs)

    def add_contents(self, stamp: Stamp, value: Any, when: str) -> None:
        if self._given.ignores(stamp.path):
            return
        try:
            self._writer.bytes = 0
            self.entries.append(["contents", stamp.path, when, self._writer.plain(local_part(value))])
            self._count_bytes(stamp.path)
        except Unsavable:
            self.lost[stamp.path] = None

    def add_gradient(self, stamp: Stamp, tensor: torch.Tensor) -> None:
        if tensor.requires_grad != stamp.requires_grad:
            self.entries.append(["learns", stamp.path, ALWAYS, tensor.requires_grad])
        is_wanted = id(tensor) not in self._writer.spent and not stamp.scope.is_swapped
        if is_wanted and tensor.is_leaf and tensor.grad is not None:
            self.entries.append(["gradient", stamp.path, ALWAYS, self._writer.write(tensor.grad)])


def _code_of(holder: Holder, key: Any) -> object:
    return getattr(holder.first[key], "__code__", None)
