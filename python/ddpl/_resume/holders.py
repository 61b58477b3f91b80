"""The kinds of value that a script has, and reading and writing those that hold others."""

from __future__ import annotations

import contextlib
import datetime
import enum
import functools
import gc
import io
import logging
import os
import socket
import sys
import sysconfig
import threading
import weakref
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from . import generators, interpreter
from .sources import Source

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_LIVE = (
    socket.socket, io.IOBase, threading.Thread, BaseProcess, logging.Logger, type(os.environ),
    type(threading.Lock()), type(threading.RLock()), weakref.finalize,
)  # fmt: skip
_OF_THE_GPU = (torch.cuda.CUDAGraph, torch.cuda.Event, torch.cuda.Stream)
_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    "<frozen",
)
_TRUSTED = (
    Namespace,
    SimpleNamespace,
    torch.nn.Module,
    torch.optim.Optimizer,
    LRScheduler,
    ReduceLROnPlateau,
)
# Packages that call ddpl are the script's own, wherever they are installed.
_callers: set[str] = set()


class Kind(enum.Enum):
    VALUE = enum.auto()
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()
    SOURCE = enum.auto()
    ITERATOR = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    # It has attributes, or variables.
    OBJECT = enum.auto()
    # Functions, classes and modules.
    CODE = enum.auto()
    # A connection or a part of ddpl, which each run has for itself.
    LIVE = enum.auto()
    OPAQUE = enum.auto()


_kinds: dict[type, Kind] = {}


def kind_of(value: object) -> Kind:
    return _kinds.get(type(value)) or _kinds.setdefault(type(value), _classify(value))


def _classify(value: object) -> Kind:
    kind, numpy = type(value), sys.modules.get("numpy")
    values = (
        *ATOMS,
        complex,
        range,
        PurePath,
        enum.Enum,
        datetime.timedelta,
        datetime.date,
        torch.Size,
        torch.device,
        torch.dtype,
    )
    table: list[tuple[Any, Kind]] = [
        (Source, Kind.SOURCE),
        ((*_LIVE, weakref.ref, *_OF_THE_GPU), Kind.LIVE),
        ((*values, numpy.generic) if numpy else values, Kind.VALUE),
        (torch.Tensor, Kind.TENSOR),
        (numpy.ndarray if numpy else (), Kind.ARRAY),
        ((list, tuple, set, frozenset, deque, bytearray), Kind.SEQUENCE),
        (dict, Kind.MAPPING),
        ((FunctionType, MethodType, type, ModuleType, type(len)), Kind.CODE),
        (FrameType, Kind.OBJECT),
    ]
    for bases, found in table:
        if issubclass(kind, bases):
            return found
    # The hook's modules have names of their own. Its timer hangs on a model that has been trained.
    if kind.__module__.partition(".")[0] == "ddpl" or kind.__module__.startswith("_ddpl_"):
        return Kind.LIVE
    if generators.is_generator(value):
        return Kind.GENERATOR
    if issubclass(kind, Iterator) and not is_own_class(kind):
        return Kind.ITERATOR
    return Kind.OBJECT if kind.__dictoffset__ or _slots_of(kind) else Kind.OPAQUE


def note_caller(frame: FrameType) -> None:
    _callers.add(_package_of(frame.f_globals))


def take_as_own(kind: type) -> None:
    """With all of its package."""
    _callers.add(_package_of({"__name__": kind.__module__}))


def _package_of(namespace: dict[str, Any]) -> str:
    name = str(namespace.get("__name__"))
    # A profiler that runs the script has that name too.
    return f"{name} {namespace.get('__file__')}" if name == "__main__" else name.partition(".")[0]


def is_ddpls(namespace: dict[str, Any]) -> bool:
    return _package_of(namespace) == "ddpl"


def is_own(namespace: dict[str, Any]) -> bool:
    """Whether those are the globals of the script's code, and not of a library's."""
    if _package_of(namespace) in _callers:
        return True
    file = namespace.get("__file__")
    if not isinstance(file, str) or os.path.basename(file).startswith("_ddpl"):
        return False
    return not (file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file)


def is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_own(vars(module) if module else {"__name__": kind.__module__})


def is_state(value: object) -> bool:
    """Whether each of that object's attributes is state by itself. Another library's is all or nothing."""
    return isinstance(value, _TRUSTED) or is_own_class(type(value))


def within_reach(value: object) -> Iterator[Any]:
    """It, and what it holds near by, past any attribute or variable."""
    level = [value]
    for _ in range(6):
        yield from level
        followed = (it for it in level if kind_of(it) not in (Kind.CODE, Kind.LIVE) and not _is_globals(it))
        level = [it for it in gc.get_referents(*followed)[:500] if type(it) not in ATOMS]


def _is_globals(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value


def is_live(value: Any, depth: int = 3) -> bool:
    """Whether it holds a socket, a lock, a thread or a file."""
    kind = kind_of(value)
    if type(value) is BuiltinMethodType:
        return issubclass(type(value.__self__), _LIVE)
    if kind is Kind.OPAQUE and depth:
        return any(is_live(it, depth - 1) for it in gc.get_referents(value)[:100])
    if (
        kind not in (Kind.OBJECT, Kind.MAPPING, Kind.SEQUENCE)
        or depth == 0
        or isinstance(value, torch.nn.Module)
    ):
        return issubclass(type(value), _LIVE)
    if kind is not Kind.OBJECT and len(value) > 100:
        return False
    contents = contents_of(value)
    return any(is_live(it, depth - 1) for it in (contents if kind is Kind.SEQUENCE else contents.values()))


def _find_slots(kind: type) -> dict[str, Any]:
    fields = (it for base in kind.__mro__ if "__slots__" in vars(base) for it in vars(base).items())
    return {name: it for name, it in fields if isinstance(it, MemberDescriptorType)}


_slots_of: Callable[[type], dict[str, Any]] = functools.cache(_find_slots)


def cells_of(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def bound_by(value: Any) -> dict[str, Any]:
    """The parts of a `functools.partial`, which are not among its attributes."""
    names = ("func", "args", "keywords") if issubclass(type(value), functools.partial) else ()
    return {name: getattr(value, name) for name in names}


def contents_of(holder: Any) -> Any:
    """A copy, one level deep: a list for a sequence, and else a dict."""
    kind = kind_of(holder)
    if kind is Kind.SEQUENCE:
        return [*holder]
    if kind is Kind.MAPPING:
        return dict(OrderedDict.items(holder) if isinstance(holder, OrderedDict) else dict.items(holder))
    if isinstance(holder, FrameType):
        return interpreter.read_locals(holder)
    if isinstance(holder, type):
        return dict(vars(holder))
    if type(holder) is MethodType:
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    found = dict(object.__getattribute__(holder, "__dict__")) if type(holder).__dictoffset__ else {}
    if type(holder) is FunctionType:
        found["__defaults__"] = holder.__defaults__
        for name, cell in cells_of(holder).items():
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
    for name, slot in _slots_of(type(holder)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(holder)
    return found


def put(holder: Any, key: Any, value: object) -> None:
    """Past any property or `__setattr__`, as it was read."""
    if kind_of(holder) is Kind.MAPPING:
        (OrderedDict if isinstance(holder, OrderedDict) else dict).__setitem__(holder, key, value)
        # Some show each item as an attribute too.
        if type(holder) is not dict and key in getattr(holder, "__dict__", ()):
            vars(holder)[key] = value
    elif isinstance(holder, FrameType):
        if key in (*holder.f_code.co_varnames, *holder.f_code.co_cellvars, *holder.f_code.co_freevars):
            interpreter.write_local(holder, key, value)
    elif isinstance(holder, type):
        setattr(holder, key, value)
    elif type(holder) is FunctionType and key in cells_of(holder):
        cells_of(holder)[key].cell_contents = value
    elif key in _slots_of(type(holder)):
        _slots_of(type(holder))[key].__set__(holder, value)
    else:
        object.__getattribute__(holder, "__dict__")[key] = value


def remove(holder: Any, key: Any) -> None:
    if kind_of(holder) is Kind.MAPPING:
        holder.pop(key, None)
    elif kind_of(holder) is Kind.OBJECT and type(holder).__dictoffset__:
        object.__getattribute__(holder, "__dict__").pop(key, None)


def refill(sequence: Any, items: list[Any]) -> None:
    sequence.clear()
    sequence.update(items) if isinstance(sequence, set) else sequence.extend(items)
