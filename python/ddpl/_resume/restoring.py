"""Putting a checkpoint's variables back into the script."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from . import holders, hooks
from .changes import ALWAYS, COMPARED, DATA, EPOCH, IF_SAME, differs, is_same, variable_of
from .holders import ATOMS, Kind, contents_of, kind_of
from .loop_data import LoopData
from .marks import Holder, Scope, label_of
from .objects import some_of
from .optimizers import copy_in_place
from .scopes import Place
from .torch_internals import is_sharded, local_part, reparametrise
from .value_reader import ValueReader
from .values import ABSENT, is_clock
from .variables import SUSPENDED, Variables


class Restoration:
    def __init__(self, variables: Variables, entries: list[list[Any]], reader: ValueReader) -> None:
        self._variables, self._marks, self._given = variables, variables.marks, variables.given
        self._say, self._is_same_script = variables.ranks.say, variables.is_same_script
        self._reader = reader
        conditions = (ALWAYS, IF_SAME) if self._is_same_script else (ALWAYS,)
        wanted = [it for it in entries if it[2] in conditions and not self._given.ignores(it[1])]
        self._entries = [it for it in wanted if it[0] != "position" and not it[1].startswith(SUSPENDED)]
        self._suspended = [it for it in wanted if it[1].startswith(SUSPENDED)]
        sources = self._marks.sources
        self._positions = {it[1]: it[3] for it in wanted if it[0] == "position" and it[1] in sources}
        self._compared = [it for it in entries if it[2] == COMPARED]
        self._all = entries

    def for_the_epoch(self, counts: dict[str, int]) -> None:
        """Before the code above the inner loop runs again. `counts` are those of the epoch's start."""
        for path in self._positions.keys() & counts.keys():
            self._marks.sources[path].read_forward(self._positions[path][0], counts[path], self._say)
        self._reader.is_final = False
        has_moment = any(it[2] == EPOCH for it in self._all)
        plain = {it.path for it in self._variables.plain} if has_moment else set()
        # That code may add an optimiser's group again.
        others = (it for it in self._entries if it[1] not in plain and "param_groups" not in it[1])
        self.data(None)
        self._restore_quietly([it for it in others if it[0] != "gradient"], self._marks.values)
        self.go_to_moment(EPOCH, ((), ()))

    def go_to_moment(self, moment: str | int, place: Place) -> None:
        self._reader = self._reader.another()
        self._reader.is_final, self._reader.frames = False, self._variables.inner_scopes(*place)
        entries = [it for it in self._all if it[2] == moment and not self._given.ignores(it[1])]
        self._restore_quietly(entries, self._marks.values | self._reader.frames)
        self._reader.finish()

    def data(self, data: LoopData | None) -> None:
        """What the inner loop goes over. Without `data`, it is only read, for the entries that share it."""
        for node in (it[3] for it in self._all if it[2] == DATA and not self._reader.has_read(it[3])):
            self._reader.name = "batches"
            origin = self._reader.read(node, data.origin if data else ABSENT)
            if data and type(origin) is type(data.origin):
                data.replace_origin(origin)

    def _restore_quietly(self, entries: list[list[Any]], known: dict[str, Any]) -> None:
        for kind, path, _, contents in entries:
            for _ in self._restore_one(kind, path, known[path], contents) if path in known else ():
                pass

    def at(self, place: Place) -> list[str]:
        """Where the save was made. Returns the names of what it has restored."""
        self._variables.notices.refuse_unrestorable(
            [it[1] for it in self._compared if it[0] == "unrestorable"]
        )
        if unmade := [label_of(it[1]) for it in self._compared if it[0] == "set up"]:
            self._say(f"{some_of(unmade)} is left for the script to make again, as in its first step")
        # First, since an iterator may change variables as it is read.
        for path, position in self._positions.items():
            self._reader.move(self._marks.sources[path], position)
        if self._is_same_script:
            self._undo_the_replay()
            self._compare()
        for stamp in self._marks.stamps:
            if stamp.is_tensor and stamp.value().is_leaf and not stamp.scope.is_swapped:
                stamp.value().grad = None
        self._reader.frames = self._variables.inner_scopes(*place)
        known, has_lost = self._marks.values | self._reader.frames, dict[str, bool]()
        self.data(None)
        for kind, path, when, contents in self._entries:
            is_known = path in known
            results = (
                self._restore_one(kind, path, known[path], contents)
                if is_known
                else [(variable_of(path), True)]
            )
            for name, is_lost in results:
                if name and when == ALWAYS:
                    has_lost[name] = has_lost.get(name, False) or is_lost
        suspended = {SUSPENDED + path: it for path, it in self._variables.suspended_scopes().items()}
        self._restore_quietly(self._suspended, suspended)
        self._reader.finish()
        self._compare_data()
        if lost := [name for name, is_lost in has_lost.items() if is_lost]:
            self._say(f"{some_of(lost)} could not be restored, for lack of a place in this script")
        return [name for name, is_lost in has_lost.items() if not is_lost]

    def _restore_one(self, kind: str, path: str, own: Any, contents: Any) -> Iterator[tuple[str, bool]]:
        reader = self._reader
        reader.has_lost, reader.name = False, label_of(path)
        if kind == "places" and kind_of(own) in (Kind.MAPPING, Kind.OBJECT, Kind.CODE):
            is_library = isinstance(own, FrameType) and not holders.is_own(own.f_globals)
            for key, node in contents:
                name = path + str(key) if path.endswith(":") else path
                if not self._given.ignores(name):
                    reader.has_lost, reader.name = (
                        False,
                        label_of(Holder(path, own, Scope(), {}).path_of(key)),
                    )
                    reader.fill(own, [[key, node]])
                    is_news = key != "training" and not (
                        type(node) is list and node[0] in ("fresh", "clock", "unsaved")
                    )
                    if is_news and not is_library:
                        yield variable_of(name), reader.has_lost
            return
        if kind == "removed":
            for key in contents:
                holders.remove(own, reader.read(key, ABSENT))
            return
        if kind == "items" and hasattr(own, "clear") and kind_of(own) is Kind.SEQUENCE:
            holders.refill(own, reader.items(contents, own))
        elif kind == "contents" and kind_of(own) is kind_of(contents):
            _write_contents(own, contents, label_of(path))
        elif kind == "array" and kind_of(own) is Kind.ARRAY:
            _write_contents(own, reader.array(contents), label_of(path))
        elif kind == "hooks":
            keys = {id(hook): key for key, hook in own.items()}
            restored = [(key, reader.read(node, own.get(key, ABSENT))) for key, node in contents]
            pairs = ((keys.get(id(hook)) if key is None else key, hook) for key, hook in restored)
            hooks.replace_state(
                own, {key: hook for key, hook in pairs if key is not None and hook is not ABSENT}
            )
        elif kind == "table":
            if isinstance(table := reader.read(contents[1], getattr(own, contents[0]) or ABSENT), dict):
                setattr(own, contents[0], table)
                hooks.reserve(*table)
        elif kind == "class":
            own.__class__ = reader.read(contents, type(own))
        elif kind == "parametrised":
            reader.last.append(lambda: reparametrise(own))
        elif kind == "learns":
            own.requires_grad_(contents)
        elif kind == "gradient":
            own.grad = reader.read(contents, None)
            return
        else:
            reader.has_lost = True
        yield variable_of(path), reader.has_lost

    def _undo_the_replay(self) -> None:
        """In the places that were as at first when the save was made."""
        saved: dict[str, set[Any]] = {}
        for kind, path, _, contents in self._entries:
            keys = (it[0] for it in contents if type(it[0]) in ATOMS) if kind == "places" else ()
            saved.setdefault(path, set()).update(keys)
        for table in self._marks.hook_tables:
            if table.path not in saved and (table.first or table.value):
                hooks.replace_state(table.value, hooks.state_in(table.first))
        for holder in self._marks.holders:
            if holder.scope.library or holder.scope.is_swapped or holder.scope.is_data:
                continue
            if is_same(holder.first, now := contents_of(holder.value)) or self._given.ignores(holder.path):
                continue
            if type(now) is list:
                if holder.path not in saved:
                    holders.refill(holder.value, holder.first)
                continue
            # Such as a layer that the code above the inner loop has added a second time.
            for key in now.keys() - holder.first.keys() if holder.is_a_collection() else ():
                is_extra = type(key) in ATOMS and key not in saved.get(holder.path, ())
                if is_extra and not self._given.ignores(holder.path_of(key)):
                    holders.remove(holder.value, key)
            for key, first in holder.first.items():
                is_undone = type(first) in ATOMS and differs(first, now.get(key, ABSENT))
                is_undone = is_undone and holder.has_place(key) and key not in saved.get(holder.path, ())
                if is_undone and not self._given.ignores(holder.path_of(key)):
                    holders.put(holder.value, key, first)

    def _compare_data(self) -> None:
        data = self._variables.data
        for saved in (it[3] for it in self._compared if it[0] == "digests" and self._is_same_script):
            if data and (digests := data.digests()) != saved:
                difference = "this loop has other data than before the stop"
                # Data that the script held before its loops is a setting, which the user may change.
                if digests[1] == saved[1] and (data.is_in_an_epoch or id(data.batches) in self._marks.paths):
                    self._say(f"{difference}. Unless you have changed it, seed what chooses it")
                else:
                    self._variables.notices.note_difference(difference)

    def _compare(self) -> None:
        """A number that was made after `ddpl.resume` may follow from the weights that it has loaded."""
        later = {it.path: it for it, _ in self._variables.later_keys}
        for _, path, _, pairs in self._compared:
            for key, saved in pairs if path in later else ():
                fresh = later[path].first.get(key)
                if type(saved) is type(fresh) is float and repr(saved) != repr(fresh) and not is_clock(fresh):
                    self._say(
                        f"`{label_of(later[path].path_of(key))}` was {saved:g} when the loop first began, and"
                        f" is {fresh:g} now. If it follows from the weights, compute it above ddpl.resume"
                    )


def _write_contents(own: Any, saved: Any, label: str) -> None:
    if nn.parameter.is_lazy(own):
        own.materialize(saved.shape)
    if kind_of(own) is Kind.ARRAY and own.shape == saved.shape:
        own[...] = saved
        return
    if copy_in_place(local_part(own), saved):
        return
    if not isinstance(own, torch.Tensor) or is_sharded(own):
        raise ValueError(
            f"`{label}` has the shape {[*saved.shape]} in the checkpoint, and {[*own.shape]} now"
        )
    own.data = saved.to(own.device, copy=True)
