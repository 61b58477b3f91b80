"""Making a value again from its description."""

from __future__ import annotations

import contextlib
import copy
import datetime
import functools
import logging
import os
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import CellType, FrameType, FunctionType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from . import closures, generators, holders, hooks, iterators, torch_internals
from .holders import Kind, contents_of, kind_of
from .lost import Loss, Lost
from .packing import unpack
from .sources import Counted, Cycle, LoaderIterator
from .tensor_file import raw_bytes
from .torch_internals import is_sharded, local_part
from .values import ABSENT, BY_FIELDS, is_clock, named
from .variables import Variables

_BASES: tuple[Any, ...] = (OrderedDict, defaultdict, dict, deque, list, set, bytearray, SimpleNamespace)


class ValueReader:
    """A value is read into the one that the script has in its place, if that is new and of its kind."""

    def __init__(self, variables: Variables, gpu: int | None) -> None:
        self._variables, self._marks, self._ranks = variables, variables.marks, variables.ranks
        # The frames that the loop inside an epoch has added.
        self.frames: dict[str, Any] = {}
        # That of the place which is being read, for messages.
        self.name = ""
        self._gpu = gpu
        self._made: dict[int, Any] = {}
        self._taken: set[int] = set()
        # Iterators find their places when all else is back.
        self.last: list[Callable[[], None]] = []
        # False for a moment that the replay passes on its way.
        self.is_final = True
        self.has_lost = False

    def another(self) -> ValueReader:
        """For entries that refer to none that this has read."""
        return ValueReader(self._variables, self._gpu)

    def has_read(self, node: Any) -> bool:
        return type(node) is list and node[0] == "new" and node[1] in self._made

    def finish(self) -> None:
        while self.last:
            self.last.pop(0)()

    def read(self, node: Any, own: Any) -> Any:
        """`own` is what the script has there, or `ABSENT`. So is the result."""
        if type(node) is not list:
            return node
        if node[0] == "clock":
            return own if is_clock(own) else node[1]
        if node[0] == "pid":
            return os.getpid()
        if node[0] == "hooks":
            return OrderedDict() if own is ABSENT else own
        if node[0] == "fresh":
            return own
        if node[0] == "unsaved":
            is_kept = node[1] == Loss.LIVE or (node[1] == Loss.UNLESS_REMADE and self._is_remade(own))
            return own if is_kept else self._lost()
        if node[0] == "new":
            _, number, kind, *fields = node
            made = getattr(self, f"_{kind}")(number, own if self._is_spare(own) else ABSENT, *fields)
            self._keep(number, made)
        else:
            table: Any = {"known": self._marks.values, "same": self._made, "state": self._variables.state}
            made = table[node[0]].get(node[1], ABSENT)
        if made is not ABSENT:
            return made
        if self._variables.is_same_script and self.is_final:
            return own if self._is_remade(own) else self._lost()
        self.has_lost |= own is ABSENT
        return own

    def _is_spare(self, own: Any) -> bool:
        """Whether the replay has made it, and no other saved value has been read into it."""
        return id(own) not in self._marks.paths and id(own) not in self._taken

    def _is_remade(self, own: Any) -> bool:
        return self._is_spare(own) and own is not ABSENT and kind_of(own) is not Kind.VALUE

    def _lost(self) -> Lost:
        return self._variables.notices.lost(self.name)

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

    def items(self, nodes: Any, own: Any, *, keeps_places: bool = False) -> list[Any]:
        if isinstance(nodes, torch.Tensor):
            return [*unpack(nodes)]
        olds = [*own] if kind_of(own) is Kind.SEQUENCE else []
        items = [self.read(node, olds[at] if at < len(olds) else ABSENT) for at, node in enumerate(nodes)]
        # Such as threads or futures to wait for, which have ended with their run.
        if not keeps_places and all(map(_is_live, nodes)):
            return [it for it in items if it is not ABSENT]
        missing = (self._lost() if _is_live(node) else None for node in nodes)
        return [other if it is ABSENT else it for it, other in zip(items, missing)]

    def on_device(self, tensor: torch.Tensor, device: str) -> torch.Tensor:
        gpu = "cuda" if self._gpu is None else f"cuda:{self._gpu}"
        return tensor.to(gpu if device == "cuda" and torch.cuda.is_available() else "cpu", copy=True)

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

    def _mapped(self, _: int, own: Any, file: str, dtype: str, offset: int, shape: Any, order: str) -> Any:
        with contextlib.suppress(OSError):
            return sys.modules["numpy"].memmap(file, dtype, "r", offset, tuple(shape), order)
        return ABSENT

    def array(self, node: list[Any]) -> Any:
        return getattr(self, f"_{node[0]}")(0, ABSENT, *node[1:])

    def _masked(self, _: int, own: Any, data: list[Any], mask: Any) -> Any:
        return sys.modules["numpy"].ma.masked_array(self.array(data), mask)

    def _objects(self, _: int, own: Any, shape: list[int], nodes: Any) -> Any:
        items = self.items(nodes, ABSENT, keeps_places=True)
        array = sys.modules["numpy"].empty(len(items), object)
        for index, item in enumerate(items):
            array[index] = item
        return array.reshape(shape)

    def _image(self, _: int, own: Any, mode: str, size: list[int], pixels: Any, palette: Any) -> Any:
        if "PIL.Image" not in sys.modules:
            return ABSENT
        image = sys.modules["PIL.Image"].frombytes(mode, tuple(size), bytes(raw_bytes(pixels))[:-1])
        if palette:
            image.putpalette(palette)
        return image

    def _keys(self, _: int, own: Any, name: str, node: Any) -> Any:
        mapping = self.read(node, ABSENT)
        return (
            getattr(mapping, name)()
            if isinstance(mapping, dict) and name in ("keys", "values", "items")
            else ABSENT
        )

    def _proxy(self, _: int, own: Any, node: Any) -> Any:
        mapping = self.read(node, ABSENT)
        return MappingProxyType(mapping) if isinstance(mapping, dict) else ABSENT

    def _module(self, _: int, own: Any, name: str) -> Any:
        return sys.modules.get(name, ABSENT)

    def _logger(self, _: int, own: Any, name: str) -> Any:
        return logging.getLogger(name)

    def _function(self, number: int, own: Any, path: str, description: Any, cells: Any, rest: Any) -> Any:
        """Its code is the running script's."""
        namespace = self._marks.values.get(path) or getattr(sys.modules.get(path), "__dict__", {})
        code = closures.find_code(description, namespace, [own, *self._marks.values.values()])
        if not code:
            return ABSENT
        owns = (own.__closure__ or ()) if getattr(own, "__code__", None) is code else [ABSENT] * len(cells)
        closure = [self._empty_cell(node, own_cell) for node, own_cell in zip(cells, owns)]
        # Before its cells are filled, since it may call itself.
        self._keep(number, function := FunctionType(code, namespace, closure=tuple(closure)))
        for node, cell in zip(cells, closure):
            if node[0] == "new":
                self._cell(node[1], cell, node[3])
        function.__defaults__, function.__kwdefaults__, attributes, function.__name__ = (
            self.read(it, None) for it in rest
        )
        vars(function).update(attributes or {})
        return function

    def _empty_cell(self, node: list[Any], own: Any) -> CellType:
        cell = self._made.get(node[1]) if node[0] == "same" else None
        if node[0] == "new":
            contents = ABSENT if own is ABSENT else closures.contents_of_cell(own)
            self._keep(node[1], cell := CellType() if contents is ABSENT else CellType(contents))
        elif node[0] == "shared":
            owner = self.frames.get(node[1]) or self._marks.values.get(node[1])
            if isinstance(owner, FrameType):
                cell = closures.cell_of(owner, node[2])
            else:
                cell = holders.cells_of(owner).get(node[2]) if type(owner) is FunctionType else None
        return CellType(self._lost()) if cell is None else cell

    def _cell(self, _: int, own: Any, node: Any) -> Any:
        cell = own if type(own) is CellType else CellType()
        if (contents := self.read(node, closures.contents_of_cell(cell))) is not ABSENT:
            cell.cell_contents = contents
        return cell

    def _method(self, _: int, own: Any, node: Any, name_or_function: Any) -> Any:
        owner = self.read(node, getattr(own, "__self__", ABSENT))
        function = self.read(name_or_function, ABSENT)
        if any(it is ABSENT or type(it) is Lost for it in (owner, function)):
            return ABSENT
        return getattr(owner, function, ABSENT) if type(function) is str else MethodType(function, owner)

    def _partial(self, _: int, own: Any, *nodes: Any) -> Any:
        owns = (own.func, own.args, dict(own.keywords)) if type(own) is functools.partial else [ABSENT] * 3
        function, arguments, keywords = map(self.read, nodes, owns)
        return ABSENT if function is ABSENT else functools.partial(function, *arguments, **keywords)

    def _iterator(self, _: int, own: Any, name: str, nodes: list[Any], state: Any) -> Any:
        arguments = tuple(self.read(node, ABSENT) for node in nodes)
        if any(it is ABSENT or type(it) is Lost for it in arguments):
            return self._lost()
        return iterators.made_from(name, arguments, state)

    def _handle(self, _: int, own: Any, key: int, nodes: list[Any]) -> Any:
        table, *flags = tables = [self.read(node, ABSENT) for node in nodes]
        if not all(isinstance(it, dict) for it in tables):
            return ABSENT
        handle = RemovableHandle(table, extra_dict=flags)
        handle.id = key
        hooks.reserve(key)
        return handle

    def _wrapper(self, number: int, own: Any, path: str, pairs: list[Any]) -> Any:
        like = self._marks.values.get(path)
        if not torch_internals.is_wrapper(like):
            return ABSENT
        self._keep(number, made := own if type(own) is type(like) else copy.deepcopy(like))
        self.fill(made, pairs)
        return made

    def _member(self, _: int, own: Any, kind: list[Any], name: str) -> Any:
        return getattr(self._class(kind, own), name, ABSENT)

    def _named(self, _: int, own: Any, module: str, name: str) -> Any:
        return named(module, name)

    def _generator(self, _: int, own: Any, kind: list[Any], state: Any, device: str) -> Any:
        state = _cloned(state)
        if type(own) is self._class(kind, own):
            generators.set_state(own, state)
            return own
        found = self._class(kind, own)
        return generators.made_from(found, state, device) if found in generators.classes() else ABSENT

    def _source(self, _: int, own: Any, kind: str, position: Any, loader_node: Any) -> Any:
        if not self.is_final:
            return own
        if kind == "Counted":
            # Only the code above the inner loop can have made it again.
            if not isinstance(own, Counted):
                return self._lost()
            self.move(own, position)
            return own
        make = Cycle if kind == "Cycle" else LoaderIterator
        loader = self.read(loader_node, own.loader if isinstance(own, make) else ABSENT)
        if loader is ABSENT or type(loader) is Lost:
            return self._lost()
        if not isinstance(own, make) or own.loader is not loader:
            own = make(loader, self._ranks)
        self.move(own, position)
        return own

    def move(self, source: Any, position: Any) -> None:
        if isinstance(source, Counted):
            source.read_forward(position[0], position[1], self._ranks.say)
            self.last.append(functools.partial(self._compare, source, position))
        else:
            self.last.append(functools.partial(source.go_to, _cloned(position)))

    def _compare(self, source: Counted, position: Any) -> None:
        if source.position()[1:] != position[1:]:
            self._variables.notices.note_difference(
                f"`{source.name}` will give other items than before the stop"
            )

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
            items = self.items(nodes, own, keeps_places=True)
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
        self, number: int, own: Any, name: list[Any], pairs: Any, factory: Any, attributes: Any
    ) -> Any:
        made = self._empty(self._class(name, own), own)
        self._keep(number, made)
        if made is not ABSENT:
            olds = contents_of(made)
            dict.clear(made) if not isinstance(made, OrderedDict) else OrderedDict.clear(made)
            if isinstance(pairs, torch.Tensor):
                for key, value in unpack(pairs).items():
                    holders.put(made, key, value)
                pairs = []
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
            # A file or a connection, which nothing will open again.
            for key in dict(pairs).keys() - contents_of(made).keys():
                holders.put(made, key, self._lost())
        return made


def _is_live(node: Any) -> bool:
    return type(node) is list and node[0] == "unsaved" and node[1] == Loss.LIVE


def _cloned(state: Any) -> Any:
    """Its tensors may share a checkpoint's pages."""
    if isinstance(state, dict):
        return {key: _cloned(it) for key, it in state.items()}
    if type(state) is list:
        return [*map(_cloned, state)]
    return state.clone() if isinstance(state, torch.Tensor) else state
