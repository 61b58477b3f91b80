"""All that a script can reach from its variables, as it is at one moment."""

from __future__ import annotations

import io
import re
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from . import holders, hooks, objects, torch_internals
from .checksums import SMALL_BYTES, checksum_of, digest_inside, is_flat
from .encoding import why_unsavable
from .holders import ATOMS, Kind, contents_of, kind_of
from .sources import Counted, FilePosition
from .torch_internals import HOOK_TABLES, TENSOR_HOOK_TABLES, local_part, version_of

# What a longer collection holds is known only by a digest, and so is all beyond so many holders.
MOST_ITEMS = 5000
_MOST_HOLDERS = 200_000
_LOADER_PARTS = frozenset({"dataset", "sampler", "batch_sampler", "generator", "collate_fn"})


@dataclass(frozen=True)
class Scope:
    # The path of the library's object that this is a part of. That is restored whole, or not at all.
    library: str | None = None
    is_data: bool = False
    is_in_a_module: bool = False
    # FSDP swaps these modules' tensors as it goes.
    is_swapped: bool = False
    # A state dict holds it.
    is_saved: bool = False


@dataclass
class Given:
    """What `ddpl.resume` saves by other means, or was told to leave out."""

    roots: dict[str, Any]
    # By identity.
    saved: set[int]
    # For an object, by its identity, the attributes that its state dict holds.
    attributes: dict[int, Collection[str]]
    weight_shapes: set[tuple[int, ...]]
    ignored: set[str] = field(default_factory=set)
    # By identity, a trainer's own objects, in which nothing is the script's.
    closed: set[int] = field(default_factory=set)
    # So that nothing else gets an identity that is in `saved`.
    kept: list[Any] = field(default_factory=list)
    # What the script has handed to a trainer. These names count only for what no variable leads to.
    handed_over: dict[str, Any] = field(default_factory=dict)
    # By identity, what other marks answer for.
    elsewhere: Collection[int] = ()

    def ignores(self, path: str) -> bool:
        if not any(it.rpartition(".")[2] in path for it in self.ignored):
            return False
        label = label_of(path)
        return any(label == it or label.startswith((f"{it}.", f"{it}[")) for it in self.ignored)


def label_of(path: str) -> str:
    """As the script would spell it."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path.partition(":")[2])


@dataclass
class Holder:
    path: str
    value: Any
    scope: Scope
    first: Any
    # Keys that are no state, or the only ones that are.
    skipped: Collection[str] = ()
    only: Collection[str] | None = None
    # Of all that it holds, if that has no marks of its own.
    digest: int | None = None

    def __post_init__(self) -> None:
        self.first_class = type(self.value)

    def is_a_collection(self) -> bool:
        return not self.path.endswith(":") and kind_of(self.value) in (Kind.SEQUENCE, Kind.MAPPING)

    def has_place(self, key: Any) -> bool:
        if type(key) is not str:
            return True
        is_pythons = key.startswith("__") and (self.path.endswith(":") or isinstance(self.value, type))
        return not is_pythons and key not in self.skipped and (self.only is None or key in self.only)

    def path_of(self, key: Any, index: int = 0) -> str:
        if self.path.endswith(":"):
            return f"{self.path}{key}"
        if kind_of(self.value) in (Kind.OBJECT, Kind.CODE):
            return f"{self.path}.{key}"
        return f"{self.path}[{key!r}]" if type(key) in ATOMS else f"{self.path}[#{index}]"


class Stamp:
    """Tells whether a tensor or an array has been written to."""

    def __init__(self, path: str, value: Any, scope: Scope, given: Given) -> None:
        self.path, self.scope = path, scope
        self.value: Callable[[], Any] = weakref.ref(value)
        self.is_tensor = isinstance(value, torch.Tensor)
        self.is_saved = scope.is_saved or id(value) in given.saved
        self.requires_grad = self.is_tensor and value.requires_grad
        self.version = self._version_of(value)
        is_sized = not self.is_saved and self.version is not None
        self.is_weight = is_sized and (scope.is_in_a_module or tuple(value.shape) in given.weight_shapes)
        self.is_small = is_sized and _bytes_of(value) <= SMALL_BYTES
        # A write through `.data`, as in many a moving average, leaves the version as it is.
        is_read = self.is_weight or self.is_small or (is_sized and not self.is_tensor)
        is_read &= not self.is_tensor or is_dense(local_part(value))
        self.checksum = checksum_of(local_part(value)) if is_read else None

    def _version_of(self, value: Any) -> object:
        if not self.is_tensor:
            return value.shape
        if nn.parameter.is_lazy(value):
            return None
        local = local_part(value)
        return version_of(value), local.data_ptr() if is_dense(local) else None

    def has_changed(self, value: Any) -> bool:
        if self._version_of(value) != self.version:
            return True
        return self.checksum is not None and bool(checksum_of(local_part(value)) != self.checksum)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it can be read. FSDP frees the memory under some."""
    return (
        tensor.layout == torch.strided and not why_unsavable(tensor) and tensor.untyped_storage().nbytes() > 0
    )


def _bytes_of(value: Any) -> int:
    return int(value.numel() * value.element_size() if isinstance(value, torch.Tensor) else value.nbytes)


def leads_to_a_loop(iterator: object) -> bool:
    """Whether it draws from one of ddpl's loops, which find their own places."""
    return any(
        it.gi_code.co_filename.endswith("_resume/loops.py")
        if type(it) is GeneratorType
        else type(it).__name__ == "Loop" and kind_of(it) is Kind.LIVE
        for it in holders.within_reach(iterator)
    )


def counted(iterator: Any, path: str, made: dict[int, Counted]) -> Any:
    """One for each iterator, however many variables hold it."""
    if id(iterator) not in made:
        if getattr(iterator, "gi_running", False) or leads_to_a_loop(iterator):
            return iterator
        made[id(iterator)] = Counted(iterator, label_of(path))
    return made[id(iterator)]


class Marks:
    """Making them puts a `Counted` in the place of each of the script's iterators."""

    def __init__(self, scopes: Mapping[str, Any], given: Given) -> None:
        """`scopes` are frames and globals, by names that end with a colon."""
        self.values: dict[str, Any] = {}
        self.paths: dict[int, str] = {}
        self.holders: list[Holder] = []
        self.hook_tables: list[Holder] = []
        self.stamps: list[Stamp] = []
        self.generators: dict[str, Any] = {}
        self.sources: dict[str, Any] = {}
        self._given, self._data = given, set[int]()
        self._left_out: set[int] = set()
        self._counted: dict[int, Counted] = {}
        self._digested: list[Holder] = []
        self._queue: deque[tuple[str, Any, Scope]] = deque()
        self._bound: deque[tuple[str, Any, Scope]] = deque()
        # Those first, so that their parts have the names that they were passed under.
        for name, value in given.roots.items():
            self._meet(f"given:{name}", value, Scope())
        self._walk()
        for path, value in scopes.items():
            is_own = not isinstance(value, FrameType) or holders.is_own(value.f_globals)
            self._meet(path, value, Scope(None if is_own else path))
        self._walk()
        for name, value in given.handed_over.items():
            self._meet(f"given:{name}", value, Scope())
        self._walk()
        # Last, so that a partial's argument has the name of a variable that holds it too.
        while self._bound:
            self._meet(*self._bound.popleft())
            self._walk()

    def take_digests(self) -> None:
        for holder in self._digested:
            if not is_flat(holder.first if type(holder.first) is list else holder.first.values()):
                holder.digest = digest_inside(holder.first, self.paths)

    def _walk(self) -> None:
        while self._queue:
            self._enter(*self._queue.popleft())

    def _meet(self, path: str, value: Any, scope: Scope) -> None:
        is_known = id(value) in self.paths or id(value) in self._given.elsewhere
        if is_known or (kind := kind_of(value)) is Kind.VALUE:
            return
        # Two modules or two keys may be spelled alike.
        while path in self.values:
            path = f"'{path}"
        self.values[path], self.paths[id(value)] = value, path
        if id(value) in self._left_out or self._given.ignores(path):
            return
        if kind in (Kind.TENSOR, Kind.ARRAY):
            if not scope.is_swapped or id(value) in self._given.saved:
                self.stamps.append(Stamp(path, value, scope, self._given))
                for name in TENSOR_HOOK_TABLES if kind is Kind.TENSOR else ():
                    self._meet_hooks(f"{path}.{name}", getattr(value, name, None), scope)
        elif FilePosition.is_needed(value) and not scope.library:
            self.sources[path] = FilePosition(value)
        elif kind is Kind.GENERATOR:
            if id(value) not in self._given.saved:
                self.generators[path] = value
        elif kind is Kind.SOURCE:
            self.sources[path] = value
            if isinstance(value, Counted) and FilePosition.is_needed(value.iterator):
                self._meet(f"{path}.buffer", value.iterator, scope)
        elif kind is Kind.CODE:
            self._meet_code(path, value, scope)
        elif kind in (Kind.SEQUENCE, Kind.MAPPING, Kind.OBJECT):
            if kind is Kind.OBJECT and issubclass(type(value), DataLoader):
                self._data.add(id(vars(value).get("dataset")))
            if (parts := holders.bound_by(value)) and hooks.is_state(value):
                self._bound += [(f"{path}.{name}", it, scope) for name, it in parts.items()]
            self._queue.append((path, value, scope))

    def _meet_hooks(self, path: str, table: Any, scope: Scope) -> None:
        if table is not None and id(table) not in self.paths:
            self.values[path], self.paths[id(table)] = table, path
            self.hook_tables.append(Holder(path, table, scope, dict(table)))
            # By their order, since keys depend on what else the process has hooked.
            for index, hook in enumerate(table.values()):
                self._meet(f"{path}[#{index}]", hook, scope)

    def _meet_code(self, path: str, value: Any, scope: Scope) -> None:
        namespace = vars(value) if type(value) is ModuleType else getattr(value, "__globals__", None)
        if isinstance(value, type) and holders.is_own_class(value):
            self._queue.append((path, value, Scope()))
        elif type(value) is MethodType:
            self._queue.append((path, value, scope))
        elif type(namespace) is dict and holders.is_own(namespace):
            self._meet(f"{namespace.get('__name__')}:", namespace, Scope())
            if type(value) is FunctionType:
                self._queue.append((path, value, Scope()))

    def _enter(self, path: str, value: Any, scope: Scope) -> None:
        kind, holder = kind_of(value), Holder(path, value, scope, None)
        if id(value) in self._given.saved:
            holder.scope = replace(scope, is_saved=True)
        elif id(value) in self._data:
            holder.scope = replace(scope, is_data=True)
        if kind is Kind.OBJECT and not isinstance(value, FrameType) and not self._look_at_object(holder):
            return
        holder.first = contents_of(value)
        if not holder.scope.is_saved and type(value) is not MethodType:
            self.holders.append(holder)
        if (
            kind in (Kind.MAPPING, Kind.SEQUENCE)
            and (attributes := getattr(value, "__dict__", None)) is not None
        ):
            self._meet(f"{path}.__dict__", attributes, holder.scope)
        is_long = len(holder.first) > MOST_ITEMS or len(self.holders) > _MOST_HOLDERS
        if is_long and not path.endswith(":") and (kind is not Kind.OBJECT or holder.only is None):
            self._digested.append(holder)
            return
        pairs = enumerate(holder.first) if kind is Kind.SEQUENCE else [*holder.first.items()]
        is_fixed = isinstance(value, (tuple, set, frozenset, MethodType))
        is_writable = not (is_fixed or holder.scope.library or holder.scope.is_data)
        for index, (key, item) in enumerate(pairs):
            if type(item) in ATOMS or not holder.has_place(key):
                continue
            inner = holder.path_of(key, index)
            if self._given.ignores(inner) and kind is not Kind.SEQUENCE:
                # So that the marks do not keep it alive.
                holder.first[key] = ...
                self._left_out.add(id(item))
                continue
            if key in HOOK_TABLES and isinstance(value, (nn.Module, Optimizer)):
                self._meet_hooks(inner, item, holder.scope)
                continue
            # A text file cannot tell its position while it is iterated over.
            is_text = type(item) is io.TextIOWrapper and FilePosition.is_needed(item)
            if (kind_of(item) is Kind.ITERATOR or is_text) and is_writable:
                item = holder.first[key] = counted(item, inner, self._counted)
                value.__setitem__(key, item) if kind is Kind.SEQUENCE else holders.put(value, key, item)
            self._meet(inner, item, holder.scope)

    def _look_at_object(self, holder: Holder) -> bool:
        """Sets what is state in it. False if nothing is."""
        value, scope = holder.value, holder.scope
        if id(value) in self._given.closed:
            return False
        objects.refuse_engine(label_of(holder.path), value)
        holder.skipped = self._given.attributes.get(id(value), ())
        if isinstance(value, nn.Module):
            is_swapped = scope.is_swapped or torch_internals.is_fsdp1(value)
            if torch_internals.is_fsdp1(value) and not holder.path.startswith("given:"):
                raise TypeError(
                    f"ddpl cannot find the state of `{label_of(holder.path)}`: pass it to ddpl.resume"
                )
            if scope.library or not scope.is_in_a_module or is_swapped != scope.is_swapped:
                holder.scope = replace(scope, library=None, is_in_a_module=True, is_swapped=is_swapped)
            holder.skipped = torch_internals.MODULE_PLUMBING
            holder.only = torch_internals.WRAPPER_STATE if torch_internals.is_wrapper(value) else None
        elif isinstance(value, (DataLoader, Dataset, Sampler)):
            holder.scope = Scope(is_data=True)
            holder.only = _LOADER_PARTS if isinstance(value, DataLoader) else None
        elif isinstance(value, (Namespace, SimpleNamespace)) and holders.is_live(value):
            return False
        elif holders.is_state(value):
            holder.scope = replace(scope, library=None)
            holder.skipped = {*holder.skipped, *(it for it in contents_of(value) if is_plumbing(value, it))}
            if isinstance(value, Optimizer):
                holder.skipped.add(torch_internals.SCHEDULERS_WRAPPER)
        elif type(value).__module__.startswith("torch.distributed") or holders.is_live(value):
            return False
        elif id(value) in self._given.attributes:
            # A library's state dict, such as a scaler's, says best what of its insides belongs together.
            return False
        elif not scope.library:
            holder.scope = replace(scope, library=holder.path)
        if holders.is_own_class(type(value)):
            self._meet(f"{type(value).__module__}:{type(value).__qualname__}()", type(value), Scope())
        return True


def is_plumbing(value: object, name: str) -> bool:
    """Whether that attribute is a table of hooks for saving and loading."""
    is_table = name.startswith("_") and "_hooks" in name and name not in HOOK_TABLES
    return is_table and isinstance(value, (nn.Module, Optimizer))


class Outline:
    """What is left of marks once they keep nothing alive."""

    def __init__(self, marks: Marks) -> None:
        self._floats = {it.path: self._floats_of(it) for it in marks.holders if type(it.first) is dict}
        self._stamps = {it.path: it for it in marks.stamps}

    @staticmethod
    def _floats_of(holder: Holder) -> dict[str, float]:
        return {key: it for key, it in holder.first.items() if type(it) is float and type(key) is str}

    def later_floats(self, holder: Holder) -> list[str]:
        """The names of those that have been set since."""
        before = self._floats.get(holder.path, {})
        return [key for key, it in self._floats_of(holder).items() if before.get(key) != it]

    def is_later(self, stamp: Stamp, value: Any) -> bool:
        before = self._stamps.get(stamp.path)
        return before is None or before.value() is not value or before.has_changed(value)
