"""Making a value again from its description."""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from . import generators, holders, interpreter, torch_internals
from .holders import Kind, contents_of, kind_of
from .marks import Marks
from .sources import Counted, LoaderIterator
from .torch_internals import is_sharded, local_part
from .values import ABSENT, BY_FIELDS, is_clock, named

_BASES: tuple[Any, ...] = (OrderedDict, defaultdict, dict, deque, list, set, bytearray, SimpleNamespace)


class ValueReader:
    """A value is read into the one that the script has in its place, if that is new and of its kind."""

    def __init__(self, marks: Marks, state: dict[Any, Any], gpu: int | None, ranks: Any) -> None:
        self._marks, self._state, self._ranks = marks, state, ranks
        self._gpu = "cuda" if gpu is None else f"cuda:{gpu}"
        self._made: dict[int, Any] = {}
        self._taken: set[int] = set()
        # Iterators find their places when all else is back.
        self.last: list[Callable[[], None]] = []
        self.moves_sources = True
        self.has_lost = False

    def read(self, node: Any, own: Any) -> Any:
        """`own` is what the script has there, or `ABSENT`. So is the result."""
        if type(node) is not list:
            return node
        if node[0] == "clock":
            return own if is_clock(own) else node[1]
        if node[0] == "hooks":
            return OrderedDict() if own is ABSENT else own
        if node[0] == "fresh":
            return own
        if node[0] == "new":
            is_spare = id(own) not in self._marks.paths and id(own) not in self._taken
            _, number, kind, *fields = node
            made = getattr(self, f"_{kind}")(number, own if is_spare else ABSENT, *fields)
            self._keep(number, made)
        else:
            table: Any = {"known": self._marks.values, "same": self._made, "state": self._state}[node[0]]
            made = table.get(node[1], ABSENT)
        self.has_lost |= made is ABSENT and own is ABSENT
        return own if made is ABSENT else made

    def _keep(self, number: int, made: Any) -> None:
        self._made[number] = made
        self._taken.add(id(made))

    def fill(self, holder: Any, pairs: list[list[Any]]) -> None:
        contents = contents_of(holder)
        for key_node, node in pairs:
            key = self.read(key_node, ABSENT)
            own = contents.get(key, ABSENT)
            if key is not ABSENT and (value := self.read(node, own)) is not own:
                holders.put(holder, key, value)

    def items(self, nodes: list[Any], own: Any) -> list[Any]:
        olds = [*own] if kind_of(own) is Kind.SEQUENCE else []
        items = (self.read(node, olds[at] if at < len(olds) else ABSENT) for at, node in enumerate(nodes))
        return [None if it is ABSENT else it for it in items]

    def on_device(self, tensor: torch.Tensor, device: str) -> torch.Tensor:
        return tensor.to(self._gpu if device == "cuda" and torch.cuda.is_available() else "cpu", copy=True)

    def _class(self, name: list[Any], own: Any) -> Any:
        kind = named(*name) if name[0] else self._marks.values.get(name[1], ABSENT)
        kind = kind if kind is ABSENT or isinstance(kind, type) else type(kind)
        # A class that a function defines is another one in each call.
        return type(own) if kind is ABSENT and type(own).__qualname__ == name[1] else kind

    def _plain(self, _: int, own: Any, value: Any) -> Any:
        return value

    def _fields(self, _: int, own: Any, name: str, fields: list[Any]) -> Any:
        return next(it for it in BY_FIELDS if it.__name__ == name)(*fields)

    def _date(self, _: int, own: Any, has_time: bool, text: str) -> Any:
        """One in a variable is a reading of the clock."""
        kind = datetime.datetime if has_time else datetime.date
        return own if isinstance(own, datetime.date) else kind.fromisoformat(text)

    def _function(self, _: int, own: Any, namespace: str, name: str, line: int, defaults: Any) -> Any:
        """Its code is the running script's."""
        known, held = self._marks.values.get(namespace, {}), self._marks.values.values()
        roots = [it.f_code for it in interpreter.stack(sys._getframe()) if it.f_globals is known]
        roots += [it.__code__ for it in held if type(it) is FunctionType and it.__globals__ is known]
        codes = {it for root in roots for it in interpreter.code_in(root, name, line) if not it.co_freevars}
        return (
            FunctionType(codes.pop(), known, name, self.read(defaults, None)) if len(codes) == 1 else ABSENT
        )

    def _member(self, _: int, own: Any, kind: list[Any], name: str) -> Any:
        return getattr(self._class(kind, own), name, ABSENT)

    def _named(self, _: int, own: Any, module: str, name: str) -> Any:
        return named(module, name)

    def _generator(self, _: int, own: Any, kind: list[Any], state: Any, device: str) -> Any:
        state = _copied(state)
        if type(own) is self._class(kind, own):
            generators.set_state(own, state)
            return own
        found = self._class(kind, own)
        return generators.made_from(found, state, device) if found in generators.classes() else ABSENT

    def _source(self, _: int, own: Any, kind: str, position: Any, loader_node: Any) -> Any:
        loader = self.read(
            loader_node, getattr(own, "loader", None) if isinstance(own, LoaderIterator) else None
        )
        if not self.moves_sources:
            return own
        if loader is not None and getattr(own, "loader", None) is not loader:
            own = LoaderIterator(loader, self._ranks)
        if type(own).__name__ != kind:
            self.has_lost = True
            return ABSENT
        self.move(own, position)
        return own

    def move(self, source: Any, position: Any) -> None:
        if isinstance(source, Counted):
            source.go_to(position, self._ranks.say)
        else:
            self.last.append(functools.partial(source.go_to, _copied(position)))

    def _view(self, _: int, own: Any, path: str, shape: list[int], stride: list[int], offset: int) -> Any:
        base = self._marks.values.get(path)
        return (
            ABSENT
            if base is None
            else base.detach().as_strided(shape, stride, base.storage_offset() + offset)
        )

    def _sharded(self, _: int, own: Any, path: str, local: torch.Tensor) -> Any:
        like = self._marks.values.get(path)
        if not is_sharded(like) or local_part(like).shape != local.shape:
            raise ValueError(
                "it has sharded state that was not passed to ddpl.resume, and needs the same ranks"
            )
        return torch_internals.sharded_like(like, local.clone())

    def _tensor(
        self,
        _: int,
        own: Any,
        saved: torch.Tensor,
        device: str,
        is_parameter: bool,
        learns: bool,
        gradient: Any,
        twin: int | None,
    ) -> Any:
        made = self._made[twin].detach() if twin in self._made else self.on_device(saved, device)
        if is_parameter and isinstance(own, nn.Parameter):
            own.data, made = made, own
        elif is_parameter:
            made = nn.Parameter(made, learns)
        made.requires_grad_(learns).grad = self.read(gradient, None)
        return made

    def _empty(self, kind: Any, own: Any) -> Any:
        if type(own) is kind or not isinstance(kind, type):
            return own if type(own) is kind else ABSENT
        with contextlib.suppress(TypeError):
            return next((it for it in _BASES if issubclass(kind, it)), object).__new__(kind)
        return ABSENT

    def _sequence(
        self, number: int, own: Any, name: list[Any], nodes: list[Any], most: int | None, attributes: Any
    ) -> Any:
        kind = self._class(name, own)
        if kind is ABSENT or issubclass(kind, (tuple, frozenset)):
            items = self.items(nodes, own)
            try:
                return (frozenset if name[1] == "frozenset" else tuple).__new__(kind, items)
            except TypeError:
                # Such as what `torch.max` returns.
                return kind(items) if hasattr(kind, "n_fields") else tuple(items)
        made = self._empty(kind, own)
        self._keep(number, made)
        if made is not ABSENT:
            items = self.items(nodes, own)
            deque.__init__(made, items, most) if isinstance(made, deque) else holders.refill(made, items)
            self._set_attributes(made, attributes)
        return made

    def _mapping(
        self, number: int, own: Any, name: list[Any], pairs: list[Any], factory: Any, attributes: Any
    ) -> Any:
        made = self._empty(self._class(name, own), own)
        self._keep(number, made)
        if made is not ABSENT:
            olds = contents_of(made)
            dict.clear(made) if not isinstance(made, OrderedDict) else OrderedDict.clear(made)
            for key_node, node in pairs:
                key = self.read(key_node, ABSENT)
                if key is not ABSENT and (value := self.read(node, olds.get(key, ABSENT))) is not ABSENT:
                    holders.put(made, key, value)
            if isinstance(made, defaultdict):
                made.default_factory = self.read(factory, made.default_factory)
            self._set_attributes(made, attributes)
        return made

    def _set_attributes(self, collection: Any, node: Any) -> None:
        if node is not None and (attributes := self.read(node, ABSENT)) is not ABSENT:
            object.__setattr__(collection, "__dict__", attributes)

    def _object(self, number: int, own: Any, name: list[Any], pairs: list[Any]) -> Any:
        made = self._empty(self._class(name, own), own)
        self._keep(number, made)
        if made is not ABSENT:
            self.fill(made, pairs)
        return made


def _copied(state: Any) -> Any:
    """Its tensors may share a checkpoint's pages."""
    if isinstance(state, dict):
        return {key: _copied(it) for key, it in state.items()}
    if type(state) is list:
        return [*map(_copied, state)]
    return state.clone() if isinstance(state, torch.Tensor) else state
