"""Describing a value of the script's, in the form that values.py explains."""

from __future__ import annotations

import datetime
import enum
import functools
import gc
import logging
import sys
import weakref
from types import (
    BuiltinMethodType,
    CellType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.hooks import RemovableHandle

from . import closures, generators, holders, hooks, iterators, torch_internals
from .checksums import is_flat
from .encoding import Encoder, memory_of, why_unsavable
from .holders import ATOMS, Kind, contents_of, kind_of
from .lost import Loss, Lost, Unsavable
from .marks import MOST_ITEMS, Marks, is_dense, is_plumbing, leads_to_a_loop
from .packing import pack
from .sources import Counted
from .torch_internals import is_sharded, loaded, local_part
from .values import ABSENT, BY_FIELDS, FRESH, is_clock, named, with_own_pid

_MOST_DEPTH = 100
_VIEWS: dict[type, str] = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_HEAP_TYPE = 1 << 9


class ValueWriter:
    def __init__(self, marks: Marks, state: dict[Any, Any], frames: dict[str, FrameType]) -> None:
        """`frames` are those of the script's functions, whose variables a closure may share."""
        self._marks, self._frames = marks, frames
        self._in_state = {id(it): key for key, it in state.items() if kind_of(it) is not Kind.VALUE}
        # By identity. Each is kept alive, so that no other gets its identity.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._count = self._depth = 0
        self._is_in_a_library = self.is_in_data = False
        # In a frame whose code a resume runs again, what cannot be saved is left as that has made it.
        self.is_lenient = self.skips_iterators = False
        # By identity: what ignored variables hold.
        self.left_out: set[int] = set()
        # The first tensor that has been written of each place in memory.
        self._by_memory: dict[object, torch.Tensor] = {}
        self.spent: set[int] = set()
        self.loss = Loss.NONE
        self.bytes = 0

    def write(self, value: Any) -> Any:
        """What cannot be saved is `FRESH` or `unsaved`, and raises `loss`."""
        if type(value) in ATOMS:
            return ["clock", value] if is_clock(value) else value
        if id(value) in self._in_state:
            return ["state", self._in_state[id(value)]]
        if id(value) in self._marks.paths:
            return ["known", self._marks.paths[id(value)]]
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)][0]]
        if id(value) in self.left_out:
            return FRESH
        before, was_in_a_library, was_in_data = len(self._numbers), self._is_in_a_library, self.is_in_data
        self._count, self._depth = self._count + 1, self._depth + 1
        self._numbers[id(value)] = (number := self._count), value
        try:
            if self._depth > _MOST_DEPTH:
                raise Unsavable
            return ["new", number, *self._describe(value)]
        except Unsavable as failure:
            self.forget_since(before)
            if failure.loss is Loss.UNLESS_REMADE and _is_a_resource(value):
                failure.loss = Loss.LIVE
            if was_in_a_library:
                raise
            self.loss = max(self.loss, failure.loss)
            return FRESH if self.is_lenient or not failure.loss else ["unsaved", int(failure.loss)]
        finally:
            self._depth -= 1
            self._is_in_a_library, self.is_in_data = was_in_a_library, was_in_data

    def items(self, items: list[Any]) -> Any:
        """A list of nodes, or one tensor. Outside a data set, a variable may share what an item holds."""
        is_packed = len(items) > MOST_ITEMS and (self.is_in_data or is_flat(items))
        if is_packed and (packed := pack(items)) is not None:
            return self.plain(packed)
        return [*map(self.write, items)]

    def count_written(self) -> int:
        return len(self._numbers)

    def written(self) -> list[Any]:
        return [it for _, it in self._numbers.values()]

    def forget_since(self, count: int) -> None:
        while len(self._numbers) > count:
            self._numbers.popitem()

    def _describe(self, value: Any) -> list[Any]:
        kind = kind_of(value)
        if kind is Kind.VALUE:
            if isinstance(value, datetime.date):
                return ["date", isinstance(value, datetime.datetime), value.isoformat()]
            if isinstance(value, enum.Enum):
                return ["member", self._class_of(value), value.name]
            if fields := BY_FIELDS.get(type(value)):
                return ["fields", type(value).__name__, [getattr(value, it) for it in fields]]
            return ["plain", self.plain(value)]
        if kind is Kind.TENSOR:
            return self._tensor(value)
        if kind is Kind.ARRAY:
            return _mapped_file(value) or self.array(value)
        if kind is Kind.GENERATOR:
            state = generators.state_of(value)
            return ["generator", self._class_of(value), state, str(getattr(value, "device", ""))]
        if kind is Kind.SOURCE:
            loader = FRESH if isinstance(value, Counted) else self.write(value.loader)
            return ["source", type(value).__name__, value.position(), loader]
        if kind is Kind.CODE:
            return self._code(value)
        if kind is Kind.SEQUENCE:
            most = getattr(value, "maxlen", None)
            return ["sequence", self._class_of(value), self.items([*value]), most, self._attributes(value)]
        if kind is Kind.MAPPING:
            return self._mapping(value)
        if kind is Kind.ITERATOR:
            return self._iterator(value)
        if type(value) is functools.partial:
            return ["partial", *map(self.write, (value.func, value.args, value.keywords))]
        if type(value) is RemovableHandle:
            return self._handle(value)
        if issubclass(type(value), loaded("PIL.Image", "Image")):
            pixels = torch.frombuffer(bytearray(value.tobytes() + b"\0"), dtype=torch.uint8)
            return ["image", value.mode, [*value.size], self.plain(pixels), value.getpalette()]
        if kind is Kind.OBJECT:
            return self._object(value)
        if type(value) is MappingProxyType:
            return ["proxy", self.write(gc.get_referents(value)[0])]
        if type(value) in _VIEWS:
            return ["keys", _VIEWS[type(value)], self.write(gc.get_referents(value)[0])]
        if type(value) is CellType:
            contents = closures.contents_of_cell(value)
            return ["cell", FRESH if contents is ABSENT else self.write(contents)]
        if isinstance(value, logging.Logger):
            return ["logger", value.name]
        if isinstance(value, weakref.ref):
            # Its owner must cope with one that has died.
            raise Unsavable(Loss.NONE)
        if type(value) is Lost:
            raise Unsavable(Loss.CERTAIN)
        raise Unsavable(Loss.LIVE if kind is Kind.LIVE or holders.is_live(value) else Loss.UNLESS_REMADE)

    def array(self, array: Any) -> list[Any]:
        numpy = sys.modules["numpy"]
        if issubclass(type(array), loaded("numpy.ma", "MaskedArray")):
            return ["masked", self.array(array.data), self.plain(numpy.ma.getmaskarray(array))]
        if type(array) not in (numpy.ndarray, numpy.memmap):
            raise Unsavable
        if array.dtype.kind == "O":
            return ["objects", [*array.shape], self.items(array.ravel().tolist())]
        return ["plain", self.plain(array)]

    def _mapping(self, mapping: Any) -> list[Any]:
        contents = contents_of(mapping)
        pairs: Any = None
        if len(contents) > MOST_ITEMS and (self.is_in_data or is_flat(contents.values())):
            pairs = pack(contents)
        if pairs is None:
            pairs = [[self.write(key), self.write(it)] for key, it in contents.items()]
        factory = self.write(getattr(mapping, "default_factory", None))
        return ["mapping", self._class_of(mapping), pairs, factory, self._attributes(mapping)]

    def _iterator(self, iterator: Any) -> list[Any]:
        if self.skips_iterators or leads_to_a_loop(iterator):
            raise Unsavable(Loss.NONE)
        if not (parts := iterators.parts_of(iterator)):
            raise Unsavable(Loss.CERTAIN)
        name, arguments, state = parts
        # Half of one is of no use.
        self._is_in_a_library = True
        return ["iterator", name, [*map(self.write, arguments)], state]

    def _code(self, code: Any) -> list[Any]:
        module: Any = getattr(code, "__module__", None)
        for name in (getattr(code, "__qualname__", ""), getattr(code, "__name__", "")):
            if named(module, name) is code:
                return ["named", module, name]
        if isinstance(code, (MethodType, BuiltinMethodType)):
            self._is_in_a_library, owner = True, code.__self__
            # A library may have put another in the place of the class's.
            if type(code) is MethodType and getattr(type(owner), code.__name__, None) is not code.__func__:
                return ["method", self.write(owner), self.write(code.__func__)]
            return ["method", self.write(owner), code.__name__]
        if type(code) is ModuleType:
            return ["module", code.__name__]
        if type(code) is not FunctionType:
            raise Unsavable
        # A path in the script, or the name of a library's module.
        namespace = self._marks.paths.get(id(code.__globals__)) or code.__globals__.get("__name__")
        self._is_in_a_library = not holders.is_own(code.__globals__)
        cells = [*map(self._cell, code.__code__.co_freevars, code.__closure__ or ())]
        rest = [code.__defaults__, code.__kwdefaults__, vars(code), code.__name__]
        return ["function", namespace, closures.describe(code.__code__), cells, [*map(self.write, rest)]]

    @functools.cached_property
    def _known_cells(self) -> dict[int, str]:
        functions = ((path, it) for path, it in self._marks.values.items() if type(it) is FunctionType)
        return {id(cell): path for path, function in functions for cell in function.__closure__ or ()}

    def _cell(self, name: str, cell: CellType) -> Any:
        """One that is shared is restored with its other owner."""
        owners = (path for path, frame in self._frames.items() if closures.is_variable_of(frame, name, cell))
        owner = self._known_cells.get(id(cell)) or next(owners, None)
        return ["shared", owner, name] if owner else self.write(cell)

    def _handle(self, handle: RemovableHandle) -> list[Any]:
        tables = torch_internals.tables_of(handle)
        if any(it is None for it in tables) or not hooks.is_state(tables[0].get(handle.id, True)):
            raise Unsavable(Loss.LIVE)
        return ["handle", handle.id, [*map(self.write, tables)]]

    def _attributes(self, collection: Any) -> Any:
        """Some dicts are their own attributes."""
        attributes = getattr(collection, "__dict__", None)
        return self.write(attributes) if attributes or attributes is collection else None

    def _class_of(self, value: object) -> Any:
        kind = type(value)
        if named(kind.__module__, kind.__qualname__) is not kind:
            # A parametrised layer has a class of its own, which its copies share.
            for path, it in self._marks.values.items() if id(kind) not in self._marks.paths else ():
                if type(it) is kind:
                    return [None, path]
            if id(kind) in self._marks.paths:
                return [None, self._marks.paths[id(kind)]]
        return [kind.__module__, kind.__qualname__]

    def plain(self, value: Any) -> Any:
        """For the checkpoint's own encoding."""
        if isinstance(value, torch.Tensor):
            if why_unsavable(value) or (
                value.layout == torch.strided and value.numel() and not is_dense(value)
            ):
                raise Unsavable
            self.bytes += value.numel() * value.element_size() if value.layout == torch.strided else 0
            return value
        try:
            is_array = kind_of(value) is Kind.ARRAY
            Encoder().encode(value.reshape(-1)[:1] if is_array else value, "")
        except TypeError:
            raise Unsavable from None
        self.bytes += value.nbytes if is_array else 0
        return value

    @functools.cached_property
    def _by_storage(self) -> dict[int, tuple[str, torch.Tensor]]:
        tensors = ((it.path, it.value()) for it in self._marks.stamps if it.is_tensor and it.version)
        dense = ((path, it) for path, it in tensors if type(it) in (torch.Tensor, nn.Parameter))
        return {
            it.untyped_storage().data_ptr(): (path, it) for path, it in dense if it.layout == torch.strided
        }

    def _tensor(self, tensor: Any) -> list[Any]:
        if is_sharded(tensor):
            for stamp in self._marks.stamps:
                like = stamp.value()
                if is_sharded(like) and like.shape == tensor.shape and like.placements == tensor.placements:
                    return ["sharded", stamp.path, self.plain(local_part(tensor))]
            raise Unsavable
        is_parameter = isinstance(tensor, nn.Parameter)
        if not is_parameter and tensor.grad_fn is None and is_dense(tensor):
            # A state dict that was not copied follows the weights.
            path, base = self._by_storage.get(tensor.untyped_storage().data_ptr(), (None, tensor))
            if path and base.dtype == tensor.dtype:
                offset = tensor.storage_offset() - base.storage_offset()
                return ["view", path, [*tensor.shape], [*tensor.stride()], offset]
        learns = tensor.requires_grad and tensor.is_leaf
        gradient = tensor.grad if learns and id(tensor) not in self.spent else None
        twin = None
        if tensor.grad_fn is None and is_dense(tensor):
            memory = memory_of(tensor)
            first = self._by_memory.get(memory)
            if first is not None and first is not tensor and id(first) in self._numbers:
                twin = self._numbers[id(first)][0]
            else:
                self._by_memory[memory] = tensor
        return [
            "tensor",
            self.plain(tensor),
            tensor.device.type,
            is_parameter,
            learns,
            self.write(gradient),
            twin,
        ]

    def _object(self, value: Any) -> list[Any]:
        is_own = holders.is_own_class(type(value))
        if torch_internals.is_wrapper(value):
            return self._wrapper(value)
        is_data = isinstance(value, (DataLoader, Dataset, Sampler))
        self.is_in_data |= is_data
        self._is_in_a_library = not is_data and not holders.is_state(value)
        is_finalised = hasattr(type(value), "__del__") and not is_own
        if (self._is_in_a_library and holders.is_live(value)) or (is_finalised and not _has_items(value)):
            raise Unsavable(Loss.LIVE)
        # Only a class that is all Python keeps everything in its attributes.
        if is_finalised or any(_is_native(it) for it in type(value).__mro__[:-1]):
            raise Unsavable
        contents = contents_of(value) | ({"_iterator": None} if isinstance(value, DataLoader) else {})
        if isinstance(value, Optimizer):
            contents.pop(torch_internals.SCHEDULERS_WRAPPER, None)
        pairs = [
            [key, ["hooks"] if is_plumbing(value, key) else self.write(it)] for key, it in contents.items()
        ]
        return ["object", self._class_of(value), with_own_pid(pairs)]

    def _wrapper(self, wrapper: Any) -> list[Any]:
        """A copy of a model in DDP or torch.compile is made again as a copy of the script's own."""
        kinds = [*map(type, wrapper._modules.values())]
        alike: Any = (it for it in self._marks.values.items() if type(it[1]) is type(wrapper))
        for path, like in alike if not torch_internals.is_fsdp1(wrapper) else ():
            if [*map(type, like._modules.values())] == kinds:
                state = contents_of(wrapper).items()
                pairs = [[key, self.write(it)] for key, it in state if key in torch_internals.WRAPPER_STATE]
                return ["wrapper", path, pairs]
        raise Unsavable


def _has_items(value: object) -> bool:
    return hasattr(type(value), "__getitem__")


def _is_a_resource(value: object) -> bool:
    """One with items is data, though it has to be closed."""
    return hasattr(type(value), "__exit__") and not _has_items(value)


def _mapped_file(array: Any) -> list[Any] | None:
    """For the whole of a file that NumPy maps for reading."""
    is_whole = isinstance(array, sys.modules["numpy"].memmap) and array.base is array._mmap
    if not is_whole or array.mode != "r" or not array.filename or array.dtype.kind == "V":
        return None
    order = "C" if array.flags.c_contiguous else "F"
    return ["mapped", str(array.filename), array.dtype.str, array.offset, [*array.shape], order]


def _is_native(kind: type) -> bool:
    is_made_in_c = type(vars(kind).get("__new__")) is type(len) or not kind.__flags__ & _HEAP_TYPE
    return is_made_in_c and kind not in (SimpleNamespace, Generic)
