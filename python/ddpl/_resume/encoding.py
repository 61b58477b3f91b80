"""State as JSON and tensors, so that loading it runs no code.

Numbers, text, None and lists stand for themselves. Anything else is an object whose first key is its kind.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, MutableSequence
from pathlib import Path, PurePath
from typing import Any

import torch

from .tensor_file import DTYPE_NAMES
from .torch_internals import is_sharded, is_unknown_subclass, shard_of

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_KINDS = {made: kind for kind, made in _COLLECTIONS.items()}
_FACTORIES = {it.__name__: it for it in (list, dict, set, int, float)}
_DTYPES = {name: value for name, value in vars(torch).items() if type(value) is torch.dtype}
# Stands for a function, which the script makes again.
FUNCTION = object()


def memory_of(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._earlier: dict[int, str] | None = None

    def refer_to_earlier_tensors(self) -> None:
        """From now on, one that is the same memory as an earlier one is not kept again."""
        self._earlier = {it.data_ptr(): name for name, it in self.tensors.items()}

    def encode(self, value: Any, path: str) -> Any:
        """`path` names the value in errors, and its tensors in the file."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(key, path), self.encode(item, f"{path}.{key}")] for key, item in value.items()
            ]
            factory: Any = getattr(value, "default_factory", None)
            if factory in _FACTORIES.values():
                return {"defaultdict": pairs, "of": factory.__name__}
            if factory:
                raise TypeError(f"ddpl cannot save `{path}`, a defaultdict of other than {[*_FACTORIES]}")
            return {"counter" if kind is Counter else "dict": pairs}
        # A config's list is one too.
        if kind in _KINDS or (isinstance(value, MutableSequence) and kind is not bytearray):
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            if kind is deque:
                return {"deque": items, "most": value.maxlen}
            return {_KINDS[kind]: items} if kind in _KINDS else items
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufcSU":
            data = torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
            shape = [*value.shape] if isinstance(value, numpy.ndarray) else None
            return {"numpy": self._keep(data, path), "dtype": value.dtype.str, "shape": shape}
        if kind is bytes:
            return {"bytes": value.hex()}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, float):
            return self.encode(float(value), path)
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            return {"function": None}
        raise TypeError(
            f"ddpl cannot save `{path}`, which is of type {kind.__qualname__}. It saves tensors, NumPy"
            " arrays, numbers, text, and lists, tuples, sets and dicts of those"
        )

    def _keep(self, tensor: torch.Tensor, name: str) -> str:
        earlier = self._earlier and self._earlier.get(tensor.data_ptr())
        if earlier and memory_of(self.tensors[earlier]) == memory_of(tensor):
            return earlier
        # A key may be a file's name with bytes that are not UTF-8.
        name = name.encode(errors="backslashreplace").decode()
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        if self._earlier is not None:
            self._earlier.setdefault(tensor.data_ptr(), name)
        return name

    def _tensor(self, tensor: Any, path: str) -> Any:
        if why := why_unsavable(tensor):
            raise TypeError(f"ddpl cannot save `{path}`, {why}")
        if tensor.layout != torch.strided:
            tensor = tensor.detach()
            if tensor.is_sparse:
                parts = [tensor._indices(), tensor._values(), tensor.is_coalesced()]
            elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
                parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
            else:
                parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
            layout = str(tensor.layout).removeprefix("torch.")
            return {"sparse": self.encode(parts, path), "layout": layout, "shape": [*tensor.shape]}
        if not is_sharded(tensor):
            return {"tensor": self._keep(tensor, path), "device": tensor.device.type}
        if any(placement.is_partial() for placement in tensor.placements):
            raise TypeError(f"ddpl cannot save `{path}`, a DTensor that is still to be summed across ranks")
        offsets = shard_of(tensor)[0]
        return {"shard": self._keep(tensor.to_local(), path), "offsets": offsets, "shape": [*tensor.shape]}


def why_unsavable(tensor: torch.Tensor) -> str | None:
    if is_unknown_subclass(tensor):
        return f"a {type(tensor).__qualname__}, whose values only its library knows. Use plain tensors there"
    if tensor.dtype not in DTYPE_NAMES or tensor.is_meta or tensor.is_nested or tensor.is_mkldnn:
        return f"a tensor of {tensor.dtype} in {tensor.layout} on {tensor.device}"
    return None


def _sparse(node: dict[str, Any], parts: list[Any]) -> torch.Tensor:
    # Copies, since a sparse tensor keeps what it is given.
    first, second, third = (it.clone() if isinstance(it, torch.Tensor) else it for it in parts)
    options: Any = {"size": node["shape"], "device": first.device, "check_invariants": True}
    if node["layout"] == "sparse_coo":
        return torch.sparse_coo_tensor(first, second, is_coalesced=bool(third), **options)
    layout = getattr(torch, node["layout"])
    return torch.sparse_compressed_tensor(first, second, third, layout=layout, **options)


def decode(node: Any, tensor: Callable[[dict[str, Any]], Any]) -> Any:
    """`tensor` gives the value of a node whose kind is tensor or shard."""
    if isinstance(node, list):
        return [decode(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    kind, content = next(iter(node.items()))
    if kind in ("tensor", "shard"):
        return tensor(node)
    if kind == "numpy":
        import numpy

        array = numpy.frombuffer(
            tensor({"tensor": content, "device": "cpu"}).numpy().tobytes(), node["dtype"]
        )
        return array[0] if node["shape"] is None else array.reshape(node["shape"]).copy()
    makers: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "dict": dict,
        "counter": lambda pairs: Counter(dict(pairs)),
        "defaultdict": lambda pairs: defaultdict(_FACTORIES[node["of"]], pairs),
        "deque": lambda items: deque(items, node["most"]),
        "sparse": lambda parts: _sparse(node, parts),
        "function": lambda _: FUNCTION,
        "float": float,
        "bytes": bytes.fromhex,
        "path": Path,
        "device": torch.device,
        "dtype": _DTYPES.__getitem__,
    }
    return makers[kind](decode(content, tensor))


def leaves(node: Any) -> list[dict[str, Any]]:
    """The nodes of tensors and shards."""
    if isinstance(node, list):
        return [leaf for item in node for leaf in leaves(item)]
    if not isinstance(node, dict):
        return []
    kind, content = next(iter(node.items()))
    return [node] if kind in ("tensor", "shard") else leaves(content)
