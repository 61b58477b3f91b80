"""What training has changed in the script's variables, and in all that they hold.

A place that is as it was when the outermost loop began is a setting, and keeps its fresh value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from . import holders, interpreter
from .changes import ALWAYS, COMPARED, IF_SAME, Changes, differs, is_same, variable_of
from .holders import ATOMS, Kind, contents_of, kind_of
from .marks import Given, Holder, Marks, Outline, Scope, counted, label_of
from .ranks import Ranks
from .sources import Counted
from .values import ABSENT, is_clock

_NUMBERS = (bool, int, float, type(None))
_LARGE_BYTES = 64 << 20
# The stack, and the generators on it through which the loop is asked.
Place = tuple[Sequence[FrameType], Sequence[FrameType]]


def _scopes(frames: Sequence[FrameType], askers: Sequence[FrameType], prefix: str = "") -> dict[str, Any]:
    """The script's frames and their globals, and generators through which it asks, from the outermost."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        is_own = holders.is_own(frame.f_globals)
        if is_own and not any(it is frame.f_globals for it in found.values()):
            found[_unused(f"{frame.f_globals.get('__name__')}:", found)] = frame.f_globals
        is_ddpls = str(frame.f_globals.get("__name__")).startswith("ddpl.")
        if interpreter.is_function(frame) and (is_own or (frame in askers and not is_ddpls)):
            found[_unused(f"{prefix}{frame.f_code.co_name}():", found)] = frame
    return found


def _unused(name: str, taken: dict[str, Any]) -> str:
    return _unused(f"'{name}", taken) if name in taken else name


class Variables:
    def __init__(
        self, given: Given, state: dict[Any, Any], frames: Sequence[FrameType], ranks: Ranks
    ) -> None:
        self.given, self.state, self.ranks = given, state, ranks
        self._origin = Outline(Marks(_scopes(frames, ()), given))
        self.marks = Marks({}, given)
        # What was set between `ddpl.resume` and the loop, and so may follow from what a resume has loaded.
        self.later_keys: list[tuple[Holder, list[Any]]] = []
        self._later_stamps: set[str] = set()
        # The frames that the loop inside an epoch has added, as they were when it began.
        self._inner: dict[str, dict[str, Any]] = {}
        # Those with variables or attributes, outside models.
        self._named: list[Holder] = []
        self._has_spoken_of_size = False

    def mark(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> None:
        """When an outermost loop begins."""
        self.marks, self._inner = Marks(_scopes(frames, askers), self.given), {}
        named = (it for it in self.marks.holders if it.path.endswith(":") or kind_of(it.value) is Kind.OBJECT)
        self._named = [it for it in named if not it.scope.is_in_a_module and not it.scope.library]
        later = ((it, self._origin.later_floats(it)) for it in self._named)
        self.later_keys = [(it, keys) for it, keys in later if keys]
        stamps = (it for it in self.marks.stamps if (it.is_weight or it.is_small) and not it.scope.is_data)
        self._later_stamps = {it.path for it in stamps if self._origin.is_later(it, it.value())}

    def release(self) -> None:
        """The marks would keep alive what the script drops."""
        self.marks, self.later_keys, self._named = Marks({}, Given({}, set(), {}, set())), [], []

    def inner_scopes(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> dict[str, Any]:
        new = [it for it in frames if id(it) not in self.marks.paths]
        return {path: it for path, it in _scopes(new, askers, "inner ").items() if isinstance(it, FrameType)}

    def mark_inner(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> None:
        """When a loop inside an epoch begins."""
        made: dict[int, Counted] = {}
        for path, scope in _scopes(frames, ()).items():
            for name, value in contents_of(scope).items():
                if kind_of(value) is Kind.ITERATOR and not self.given.ignores(path + name):
                    holders.put(scope, name, counted(value, path + name, made))
        self._inner = {
            path: {name: it for name, it in contents_of(frame).items() if type(it) in ATOMS}
            for path, frame in self.inner_scopes(frames, askers).items()
        }

    def changes(self, frames: Sequence[FrameType], askers: Sequence[FrameType], spent: set[int]) -> Changes:
        changes = Changes(self.marks, self.given, self.state, spent)
        groups: dict[str, list[tuple[Holder, Any]]] = {}
        for holder in self.marks.holders:
            if not is_same(holder.first, now := contents_of(holder.value)):
                groups.setdefault(holder.scope.library or holder.path, []).append((holder, now))
        for group in groups.values():
            changes.add_holders(group)
        for path, frame in self.inner_scopes(frames, askers).items():
            holder = Holder(path, frame, Scope(None if holders.is_own(frame.f_globals) else path), {})
            now, first = contents_of(frame), self._inner.get(path, {})
            same = {key: it for key, it in now.items() if not differs(first.get(key, ABSENT), it)}
            changes.add_places(holder, {key: it for key, it in now.items() if key not in same}, ALWAYS)
            changes.add_places(holder, {key: it for key, it in same.items() if type(it) in _NUMBERS}, IF_SAME)
        for stamp in self.marks.stamps:
            value = stamp.value()
            if not stamp.is_saved and stamp.has_changed(value):
                changes.add_contents(stamp, value, ALWAYS)
            elif stamp.path in self._later_stamps:
                changes.add_contents(stamp, value, ALWAYS if stamp.is_weight else IF_SAME)
            if stamp.is_tensor:
                changes.add_gradient(stamp, value)
        for holder, keys in self.later_keys:
            now = contents_of(holder.value)
            same = {key: now[key] for key in keys if now.get(key) is holder.first[key]}
            changes.add_places(holder, same, COMPARED)
        sources = self.marks.sources.items()
        changes.entries += [["position", path, ALWAYS, it.position()] for path, it in sources]
        return changes

    def plain_values(
        self, frames: Sequence[FrameType], askers: Sequence[FrameType]
    ) -> Iterator[tuple[str, Any]]:
        """The script's numbers and small tensors, by their names, as `ddpl verify` compares them."""
        inner = [Holder(path, it, Scope(), {}) for path, it in self.inner_scopes(frames, ()).items()]
        for holder in [*self._named, *inner]:
            for key, value in contents_of(holder.value).items():
                is_short = type(value) is list and len(value) < 1000 and {*map(type, value)} <= {*_NUMBERS}
                is_small = type(value) is torch.Tensor and value.numel() < 1000 and not value.is_sparse
                is_plain = (type(value) in _NUMBERS and not is_clock(value)) or is_short or is_small
                if is_plain and holder.has_place(key) and not self.given.ignores(holder.path_of(key)):
                    yield label_of(holder.path_of(key)), value

    def tell_of(self, changes: Changes) -> None:
        for path in changes.lost:
            self.ranks.say(
                f"training has changed `{label_of(path)}`, which cannot be saved, so a resume will not"
                f' restore it. If that does no harm, say run.ignore("{variable_of(path)}")'
            )
        total = sum(changes.sizes.values())
        if total > _LARGE_BYTES and not self._has_spoken_of_size:
            self._has_spoken_of_size, largest = True, max(changes.sizes, key=changes.sizes.__getitem__)
            self.ranks.say(
                f"a save holds {total / 1e6:,.0f} MB of variables, with {changes.sizes[largest] / 1e6:,.0f}"
                f' MB in `{largest}`. If no later step reads that, say run.ignore("{largest}")'
            )

    def epoch_start(self, *, is_wanted: bool) -> dict[str, Any]:
        """The numbers from which the code above the inner loop may make its loader."""
        numbers = {"given:run.state": _numbers_in(self.state)}
        for holder in self._named if is_wanted else ():
            now = _numbers_in(contents_of(holder.value)).items()
            numbers[holder.path] = {key: it for key, it in now if differs(holder.first.get(key, ABSENT), it)}
        counts = {path: it.count for path, it in self.marks.sources.items() if isinstance(it, Counted)}
        return {"numbers": {path: it for path, it in numbers.items() if it}, "counts": counts}

    def inner_end(self, frames: Sequence[FrameType]) -> dict[str, Any]:
        """The numbers that a loop inside an epoch leaves to the code below it."""
        return {
            path: _numbers_in(contents_of(it), True) for path, it in self.inner_scopes(frames, ()).items()
        }

    def set_numbers(self, numbers: dict[str, Any], frames: Sequence[FrameType] = ()) -> None:
        known = self.marks.values | self.inner_scopes(frames, ())
        for path in numbers.keys() & known.keys():
            for key, value in numbers[path].items():
                if not self.given.ignores(f"{path}{'' if path.endswith(':') else '.'}{key}"):
                    holders.put(known[path], key, value)

    def rewind_numbers(self, numbers: dict[str, Any]) -> None:
        """To the start of the epoch. Those that were still as at first then have their fresh values."""
        firsts = {it.path: _numbers_in(it.first) for it in self._named}
        self.set_numbers(firsts)
        self.set_numbers(numbers)


def _numbers_in(contents: dict[Any, Any], with_tensors: bool = False) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, it in contents.items():
        if type(it) in _NUMBERS and type(key) is str and not is_clock(it):
            found[key] = it
        elif with_tensors and type(it) is torch.Tensor and it.ndim == 0 and type(key) is str:
            found[key] = it.detach().clone()
    return found
