"""What training has changed in the script's variables, and in all that they hold.

A place that is as it was when the outermost loop began is a setting, and keeps its fresh value.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from . import holders, iterators
from .changes import (
    ALWAYS,
    COMPARED,
    DATA_PATH,
    EPOCH,
    IF_SAME,
    Changes,
    SetUp,
    differs,
    is_same,
    variable_of,
)
from .checksums import digest_inside
from .epoch_iterators import EpochIterators
from .holders import ATOMS, Kind, contents_of, kind_of
from .loop_data import LoopData
from .marks import Given, Holder, Marks, Outline, Scope, label_of
from .notices import Notices
from .ranks import Ranks
from .scopes import Place, scopes_of, unused_name
from .sources import Counted
from .value_writer import ValueWriter
from .values import ABSENT, is_clock

_NUMBERS = (bool, int, float, type(None))
SUSPENDED = "suspended "


def _no_marks() -> Marks:
    return Marks({}, Given({}, set(), {}, set()))


class Variables:
    def __init__(
        self, given: Given, state: dict[Any, Any], frames: Sequence[FrameType], ranks: Ranks
    ) -> None:
        self.given, self.state, self.ranks = given, state, ranks
        self._origin = Outline(Marks(scopes_of(frames, ()), given))
        self.marks = _no_marks()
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
        self._remade: dict[str, int] = {}
        self._iterators = EpochIterators()
        self.data: LoopData | None = None
        self._set_up = SetUp()
        # It is the script that made the checkpoint, with the same arguments.
        self.is_same_script = False
        self.notices = Notices(given, ranks.say)

    def mark(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> None:
        """When an outermost loop begins."""
        self.marks, self._inner = Marks(scopes_of(frames, askers), self.given), {}
        self.marks.take_digests()
        self._remade, self._iterators = {}, EpochIterators()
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
        self.marks, self.later_keys, self._named = _no_marks(), [], []
        self.plain, self.moments, self._iterators = [], {}, EpochIterators()

    def first_numbers(self, *, only_changed: bool) -> dict[str, float]:
        """The script's floats, as they were when the loop began."""
        found = {}
        for holder in self._named:
            now = contents_of(holder.value) if only_changed else {}
            for key, first in holder.first.items():
                if type(first) is float and math.isfinite(first) and now.get(key) is not first:
                    found[holder.path_of(key)] = first
        return found

    def inner_scopes(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> dict[str, Any]:
        new = [it for it in frames if id(it) not in self.marks.paths]
        return {
            path: it for path, it in scopes_of(new, askers, "inner ").items() if isinstance(it, FrameType)
        }

    def mark_inner(self, frames: Sequence[FrameType], askers: Sequence[FrameType]) -> None:
        """When a loop inside an epoch begins."""
        self._iterators.count_new(scopes_of(frames, ()), self.marks.paths, self.given)
        started = {holder.path: then for holder, then in self.moments.get(EPOCH, ())}
        self._remade = {
            holder.path_of(key): id(it)
            for holder in self._named
            for key, it in contents_of(holder.value).items()
            if type(it) not in ATOMS and it is not started.get(holder.path, holder.first).get(key)
        }
        self._inner = {
            path: {name: it for name, it in contents_of(frame).items() if type(it) in ATOMS}
            for path, frame in self.inner_scopes(frames, askers).items()
        }

    def suspended_scopes(self) -> dict[str, FrameType]:
        """The frames of the script's generators that a resume reads forward."""
        counters = [*self.marks.sources.values(), *self._iterators.all()]
        streams: dict[str, object] = {it.name: it.iterator for it in counters if isinstance(it, Counted)}
        streams[DATA_PATH] = self.data and self.data.stream()
        found: dict[str, FrameType] = {}
        for name, stream in streams.items():
            for frame in iterators.suspended_frames(stream):
                if holders.is_own(frame.f_globals) and frame not in found.values():
                    found[unused_name(f"{name.replace(':', ' ')} {frame.f_code.co_name}():", found)] = frame
        return found

    def changes(self, frames: Sequence[FrameType], askers: Sequence[FrameType], spent: set[int]) -> Changes:
        inner = self.inner_scopes(frames, askers)
        changes = Changes(self._writer(inner, spent), self.given, self._remade, self._set_up)
        if self.data and self.data.origin is not None:
            changes.add_data(self.data.to_save(self.marks.paths))
        self._add_holders(changes)
        for path, frame in inner.items():
            holder = Holder(path, frame, Scope(None if holders.is_own(frame.f_globals) else path), {})
            now, first = contents_of(frame), self._inner.get(path, {})
            same = {key: it for key, it in now.items() if not differs(first.get(key, ABSENT), it)}
            changes.add_places(holder, {key: it for key, it in now.items() if key not in same}, ALWAYS)
            changes.add_places(holder, {key: it for key, it in same.items() if type(it) in _NUMBERS}, IF_SAME)
        self._add_tensors(changes)
        for holder, keys in self.later_keys:
            now = contents_of(holder.value)
            same = {key: now[key] for key in keys if now.get(key) is holder.first[key]}
            changes.add_places(holder, same, COMPARED)
        for path, frame in self.suspended_scopes().items():
            # A number among its arguments is a setting.
            arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
            now = {key: it for key, it in contents_of(frame).items() if key not in frame.f_code.co_freevars}
            now = {key: it for key, it in now.items() if type(it) not in ATOMS or key not in arguments}
            changes.add_places(Holder(SUSPENDED + path, frame, Scope(path, True), {}), now, IF_SAME)
        sources = self.marks.sources.items()
        changes.entries += [["position", path, ALWAYS, it.position()] for path, it in sources]
        changes.entries += [["unrestorable", path, COMPARED, None] for path in changes.unrestorable]
        changes.entries += [["set up", path, COMPARED, None] for path in changes.set_up]
        if self.data:
            changes.entries.append(["digests", DATA_PATH, COMPARED, self.data.digests()])
        for moment, held in self.moments.items():
            changes.add_moment(moment, held)
        return changes

    def _writer(self, inner: dict[str, Any], spent: set[int]) -> ValueWriter:
        scopes = {it.path: it.value for it in self._named if it.path.endswith(":")} | inner
        frames = {path: scope for path, scope in scopes.items() if type(scope) is FrameType}
        writer = ValueWriter(self.marks, self.state, frames)
        writer.spent = spent
        for path, scope in scopes.items() if self.given.ignored else ():
            ignored = (it for name, it in contents_of(scope).items() if self.given.ignores(path + name))
            writer.left_out.update(map(id, ignored))
        return writer

    def _add_holders(self, changes: Changes) -> None:
        groups: dict[str, list[tuple[Holder, Any, bool]]] = {}
        for holder in self.marks.holders:
            now, is_changed_inside = contents_of(holder.value), False
            if holder.digest is not None:
                start = time.perf_counter()
                is_changed_inside = digest_inside(holder.first, self.marks.paths) != holder.digest
                changes.seconds[variable_of(holder.path)] += time.perf_counter() - start
            if is_changed_inside or not is_same(holder.first, now):
                group = groups.setdefault(holder.scope.library or holder.path, [])
                group.append((holder, now, is_changed_inside))
            if type(holder.value) is not holder.first_class and not holder.scope.library:
                changes.add_class(holder)
        for group in groups.values():
            changes.add_holders(group)
        for table in self.marks.hook_tables:
            if table.first or table.value:
                changes.add_hooks(table)

    def _add_tensors(self, changes: Changes) -> None:
        for stamp in self.marks.stamps:
            value, start = stamp.value(), time.perf_counter()
            if not stamp.is_saved and stamp.has_changed(value):
                changes.add_contents(stamp, value, ALWAYS)
            elif stamp.path in self._later_stamps:
                changes.add_contents(stamp, value, ALWAYS if stamp.is_weight else IF_SAME)
            elif not stamp.is_tensor and not stamp.is_small:
                changes.seconds[variable_of(stamp.path)] += time.perf_counter() - start
            if stamp.is_tensor:
                changes.add_gradient(stamp, value)
                changes.add_tensor_hooks(stamp, value, self.marks.paths)

    def check_first_update(self, place: Place, spent: set[int]) -> None:
        changes = self.changes(*place, spent)
        self._set_up.is_first_update = False
        self.notices.name_the_lost(changes)
        self.notices.refuse_unrestorable(changes.unrestorable)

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

    def begin_epoch(self, *, keeps_moment: bool) -> dict[str, int]:
        """Returns how far the iterators have got."""
        self.moments = {}
        self._iterators.begin_epoch(it.value for it in self._named if keeps_moment)
        if keeps_moment:
            self.keep_moment(EPOCH, ())
        return {path: it.count for path, it in self.marks.sources.items() if isinstance(it, Counted)}

    def end_epoch(self) -> None:
        self.moments.clear()
        self._iterators.end_epoch()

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
