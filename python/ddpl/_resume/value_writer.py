"""Describing a value of the script's, in the form that values.py explains."""

from __future__ import annotations

import datetime
import enum
import functools
import math
from types import FunctionType, SimpleNamespace
from typing import Any, Generic

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from . import generators, holders, torch_internals
from .encoding import Encoder, memory_of, why_unsavable
from .holders import ATOMS, Kind, contents_of, kind_of
from .marks import TRUSTED, Marks, is_dense, is_hook_table, leads_to_a_loop
from .sources import LoaderIterator
from .torch_internals import is_sharded, local_part
from .values import BY_FIELDS, FRESH, Loss, Unsavable, is_clock, named

_MOST_DEPTH = 100
_MOST_DATA_ITEMS = 20_000
_HEAP_TYPE = 1 << 9


class ValueWriter:
    def __init__(self, marks: Marks, state: dict[Any, Any]) -> None:
        self._marks = marks
        self._in_state = {id(it): key for key, it in state.items() if kind_of(it) is not Kind.VALUE}
        # By identity. Each is kept alive, so that no other gets its identity.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._count = self._depth = 0
        self._is_in_a_library = self._is_in_data = False
        # The first tensor that has been written of each place in memory.
        self._by_memory: dict[object, torch.Tensor] = {}
        self.spent: set[int] = set()
        self.loss = Loss.NONE
        self.bytes = 0

    def write(self, value: Any) -> Any:
        """What cannot be saved is `FRESH`, and may raise `loss`."""
        if type(value) in ATOMS:
            return ["clock", value] if is_clock(value) else value
        if id(value) in self._in_state:
            return ["state", self._in_state[id(value)]]
        if id(value) in self._marks.paths:
            return ["known", self._marks.paths[id(value)]]
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)][0]]
        before, was_in_a_library, was_in_data = len(self._numbers), self._is_in_a_library, self._is_in_data
        self._count, self._depth = self._count + 1, self._depth + 1
        self._numbers[id(value)] = (number := self._count), value
        try:
            if self._depth > _MOST_DEPTH:
                raise Unsavable
            return ["new", number, *self._describe(value)]
        except Unsavable as failure:
            self.forget_since(before)
            if was_in_a_library or was_in_data:
                raise Unsavable(
                    min(failure.loss, Loss.UNLESS_REMADE) if was_in_data else failure.loss
                ) from None
            self.loss = max(self.loss, failure.loss)
            return FRESH
        finally:
            self._depth, self._is_in_a_library, self._is_in_data = (
                self._depth - 1,
                was_in_a_library,
                was_in_data,
            )

    def count_written(self) -> int:
        return len(self._numbers)

    def forget_since(self, count: int) -> None:
        while len(self._numbers) > count:
            self._numbers.popitem()

    def _describe(self, value: Any) -> list[Any]:
        kind = kind_of(value)
        if self._is_in_data and _is_large(value):
            raise Unsavable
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
            return ["plain", self.plain(value)]
        if kind is Kind.GENERATOR:
            state = generators.state_of(value)
            return ["generator", self._class_of(value), state, str(getattr(value, "device", ""))]
        if kind is Kind.SOURCE:
            return ["source", type(value).__name__, value.position(), self._loader_of(value)]
        if kind is Kind.CODE:
            name = [getattr(value, "__module__", None), getattr(value, "__qualname__", "")]
            if named(*name) is value:  # type: ignore[arg-type]
                return ["named", *name]
            namespace = self._marks.paths.get(id(getattr(value, "__globals__", None)))
            if type(value) is not FunctionType or not namespace or value.__closure__ or value.__kwdefaults__:
                raise Unsavable(Loss.UNLESS_REMADE)
            code = value.__code__
            return ["function", namespace, code.co_name, code.co_firstlineno, self.write(value.__defaults__)]
        if kind is Kind.SEQUENCE:
            items = value if isinstance(value, bytearray) else [*value]
            return [
                "sequence",
                self._class_of(value),
                [*map(self.write, items)],
                getattr(value, "maxlen", None),
                self._attributes(value),
            ]
        if kind is Kind.MAPPING:
            pairs = [[self.write(key), self.write(it)] for key, it in contents_of(value).items()]
            return [
                "mapping",
                self._class_of(value),
                pairs,
                self.write(getattr(value, "default_factory", None)),
                self._attributes(value),
            ]
        if kind is Kind.OBJECT:
            return self._object(value)
        is_own_to_each_run = kind is Kind.LIVE or (kind is Kind.ITERATOR and leads_to_a_loop(value))
        raise Unsavable(Loss.NONE if is_own_to_each_run else Loss.CERTAIN)

    def _attributes(self, collection: Any) -> Any:
        """Some dicts are their own attributes."""
        attributes = getattr(collection, "__dict__", None)
        return self.write(attributes) if attributes or attributes is collection else None

    def _loader_of(self, source: Any) -> Any:
        path = self._marks.paths.get(id(source.loader)) if isinstance(source, LoaderIterator) else None
        return ["known", path] if path else FRESH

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
            raise Unsavable
        is_data = isinstance(value, (DataLoader, Dataset, Sampler))
        self._is_in_data |= is_data
        if not is_own and not is_data and not isinstance(value, TRUSTED):
            if holders.is_live(value) or hasattr(type(value), "__exit__"):
                raise Unsavable(Loss.NONE)
            self._is_in_a_library = True
        else:
            self._is_in_a_library = False
        # Only a class that is all Python keeps everything in its attributes.
        if any(_is_native(it) for it in type(value).__mro__[:-1]):
            raise Unsavable
        if hasattr(type(value), "__del__") and not is_own:
            raise Unsavable(Loss.NONE)
        contents = contents_of(value) | ({"_iterator": None} if isinstance(value, DataLoader) else {})
        # A layer's forward hooks may be a part of it, as a spectral norm is.
        hooks = {
            key for key, it in contents.items() if is_hook_table(value, key) and not ("forward" in key and it)
        }
        pairs = [[key, ["hooks"] if key in hooks else self.write(it)] for key, it in contents.items()]
        return ["object", self._class_of(value), pairs]


def _is_large(value: Any) -> bool:
    """For a part of a data set."""
    if kind_of(value) in (Kind.SEQUENCE, Kind.MAPPING):
        return len(value) > _MOST_DATA_ITEMS
    return kind_of(value) in (Kind.TENSOR, Kind.ARRAY) and math.prod(value.shape) > 100 * _MOST_DATA_ITEMS


def _is_native(kind: type) -> bool:
    is_made_in_c = type(vars(kind).get("__new__")) is type(len) or not kind.__flags__ & _HEAP_TYPE
    return is_made_in_c and kind not in (SimpleNamespace, Generic)
