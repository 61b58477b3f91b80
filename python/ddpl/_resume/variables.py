"""What training has changed in the script's variables, and in all that they hold.

A place that is as it was when the outermost loop began is a setting, and keeps its fresh value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from . import holders, interpreter
from .changes import ALWAYS, COMPARED, EPOCH, IF_SAME, Changes, differs, is_same, variable_of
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
        # Those and the script's own collections, which are cheap to copy.
        self.plain: list[Holder] = []
        # What they held when this epoch began, and when each loop in it ended. A resume passes there again.
        self.moments: dict[str | int, list[tuple[Holder, Any]]] = {}
        # The places that the code above the inner loop assigns, and so a resume assigns again.
        self._remade: set[str] = set()
        self._has_spoken_of_size = False

    def mark(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> None:
        """When an outermost loop begins."""
        self.marks, self._inner = Marks(_scopes(frames, askers), self.given), {}
        named = (it for it in self.marks.holders if it.path.endswith(":") or kind_of(it.value) is Kind.OBJECT)
        self._named = [it for it in named if not it.scope.is_in_a_module and not it.scope.library]
        self.plain = [it for it in self.marks.holders if not it.scope.is_in_a_module and not it.scope.library]
        self.plain = [it for it in self.plain if "param_groups" not in it.path]
        later = ((it, self._origin.later_floats(it)) for it in self._named)
        self.later_keys = [(it, keys) for it, keys in later if keys]
        stamps = (it for it in self.marks.stamps if (it.is_weight or it.is_small) and not it.scope.is_data)
        self._later_stamps = {it.path for it in stamps if self._origin.is_later(it, it.value())}

    def release(self) -> None:
        """The marks would keep alive what the script drops."""
        self.marks, self.later_keys, self._named = Marks({}, Given({}, set(), {}, set())), [], []
        self.plain, self.moments = [], {}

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
        started = {holder.path: then for holder, then in self.moments.get(EPOCH, ())}
        self._remade = {
            holder.path_of(key)
            for holder in self._named
            for key, it in contents_of(holder.value).items()
            if type(it) not in ATOMS and it is not started.get(holder.path, holder.first).get(key)
        }
        self._inner = {
            path: {name: it for name, it in contents_of(frame).items() if type(it) in ATOMS}
            for path, frame in self.inner_scopes(frames, askers).items()
        }

    def changes(self, frames: Sequence[FrameType], askers: Sequence[FrameType], spent: set[int]) -> Changes:
        changes = Changes(self.marks, self.given, self.state, spent, self._remade)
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
        changes.entries += [["lost", path, COMPARED, []] for path in changes.lost]
        for moment, held in self.moments.items():
            changes.add_moment(moment, held)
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

    def begin_epoch(self, *, keeps_moment: bool) -> dict[str, int]:
        """Returns how far the iterators have got."""
        self.moments = {}
        if keeps_moment:
            self.keep_moment(EPOCH, ())
        return {path: it.count for path, it in self.marks.sources.items() if isinstance(it, Counted)}

    def keep_moment(self, moment: str | int, frames: Sequence[FrameType]) -> None:
        inner = [Holder(path, it, Scope(), {}) for path, it in self.inner_scopes(frames, ()).items()]
        held = ((it, contents_of(it.value)) for it in [*self.plain, *inner])
        self.moments[moment] = [(it, self._light(it, now)) for it, now in held if not is_same(it.first, now)]
        numbers = {key: it for key, it in self.state.items() if type(it) in _NUMBERS}
        self.moments[moment].append((Holder("given:run.state", self.state, Scope(), {}), numbers))

    def _light(self, holder: Holder, contents: Any) -> Any:
        """Without a step's activations, which it would keep alive for an epoch."""
        for key, it in [*contents.items()] if type(contents) is dict else ():
            if isinstance(it, torch.Tensor) and it.grad_fn is not None:
                contents[key] = it.detach() if it.ndim == 0 else holder.first.get(key)
            elif type(it) not in ATOMS and self.given.ignores(holder.path_of(key)):
                contents[key] = None
        return contents
