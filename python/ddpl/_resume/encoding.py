"""State as JSON and tensors, so that loading it runs no code.

Numbers, text, None and lists stand for themselves. Anything else is an object whose first key is its kind.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import torch

from .tensor_file import DTYPE_NAMES

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_KINDS = {made: kind for kind, made in _COLLECTIONS.items()}
_FACTORIES = {it.__name__: it for it in (list, dict, set, int, float)}
_DTYPES = {name: value for name, value in vars(torch).items() if type(value) is torch.dtype}


def is_sharded(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, path: str) -> Any:
        """`path` names the value in errors, and its tensors in the file."""
        kind, numpy = type(value), sys.modules.get("numpy")
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, dict):
            pairs = [
                [self.encode(key, path), self.encode(item, f"{path}.{key}")] for key, item in value.items()
            ]
            factory: Any = getattr(value, "default_factory", None)
            if factory in _FACTORIES.values():
                return {"defaultdict": pairs, "of": factory.__name__}
            if factory:
                raise TypeError(f"ddpl cannot save `{path}`, a defaultdict of other than {[*_FACTORIES]}")
            return {"counter" if kind is Counter else "dict": pairs}
        if kind in (list, deque) or kind in _KINDS:
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            if kind is deque:
                return {"deque": items, "most": value.maxlen}
            return items if kind is list else {_KINDS[kind]: items}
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
        raise TypeError(
            f"ddpl cannot save `{path}`, which is of type {kind.__qualname__}. It saves tensors, NumPy"
            " arrays, numbers, text, and lists, tuples, sets and dicts of those"
        )

    def _keep(self, tensor: torch.Tensor, name: str) -> str:
        # A key may be a file's name with bytes that are not UTF-8.
        name = name.encode(errors="backslashreplace").decode()
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name

    def _tensor(self, tensor: Any, path: str) -> Any:
        if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError(
                f"ddpl cannot save `{path}`, a tensor of {tensor.dtype} in {tensor.layout} on {tensor.device}"
            )
        if not is_sharded(tensor):
            return {"tensor": self._keep(tensor, path), "device": tensor.device.type}
        if any(placement.is_partial() for placement in tensor.placements):
            raise TypeError(f"ddpl cannot save `{path}`, a DTensor that is still to be summed across ranks")
        offsets = [*tensor.__create_chunk_list__()[0].offsets]
        return {"shard": self._keep(tensor.to_local(), path), "offsets": offsets, "shape": [*tensor.shape]}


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
