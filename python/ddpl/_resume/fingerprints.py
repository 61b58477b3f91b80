"""For `ddpl verify`: a digest of all that a step leaves behind, saved or not."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import json
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from . import generators, objects
from .encoding import Encoder
from .generators import Generators
from .loader import has_state
from .tensor_file import raw_bytes

_LIBRARIES = (str(Path(__file__).parents[1]), *(sysconfig.get_path(name) for name in ("stdlib", "purelib")))


def _fingerprint(kind: str, name: str, state: Any) -> Iterator[dict[str, Any]]:
    """Nothing, for what could not be saved either."""
    with contextlib.suppress(TypeError):
        encoder = Encoder()
        digest, square = hashlib.sha256(json.dumps(encoder.encode(state, "")).encode()), 0.0
        for tensor in encoder.tensors.values():
            digest.update(raw_bytes(tensor))
            if tensor.is_floating_point():
                square += float(tensor.detach().float().square().sum())
        yield {"kind": kind, "name": name, "value": digest.hexdigest(), "size": square**0.5}


def _is_the_scripts(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is not None and not file.startswith(_LIBRARIES)


def _variables() -> dict[str, Any]:
    """Those of the script's own frames, and the attributes of its own objects and of its data sets."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame:
        if not frame.f_code.co_filename.startswith((*_LIBRARIES, "<")):
            found = {**frame.f_globals, **frame.f_locals, **found}
        frame = frame.f_back
    for name, value in [*found.items()]:
        if isinstance(value, DataLoader):
            for part in ("sampler", "batch_sampler"):
                found |= {
                    f"{name}.{part}.{key}": it
                    for key, it in getattr(getattr(value, part), "__dict__", {}).items()
                }
        elif _is_the_scripts(type(value)) and not has_state(type(value)):
            found |= {f"{name}.{key}": it for key, it in getattr(value, "__dict__", {}).items()}
    return found


def _left_out(given: Mapping[str, Any], randomness: Generators) -> Iterator[dict[str, Any]]:
    modules = [it for it in given.values() if isinstance(it, nn.Module)]
    names = {name for module in modules for name in objects.state_of(module)}
    known = {
        id(it)
        for it in [*given.values(), *map(objects.optimizer_of, given.values()), *randomness.all().values()]
    }
    known |= {id(it) for module in modules for it in [*module.parameters(), *module.buffers()]}
    shapes = [[it.shape for it in module.parameters()] for module in modules]
    for name, value in sorted(_variables().items(), key=lambda item: item[0]):
        if id(value) in known or isinstance(value, (type, DataLoader)) or inspect.ismodule(value):
            continue
        known.add(id(value))
        if generators.is_generator(value):
            yield from _fingerprint("private generator", name, generators.state_of(value))
        elif isinstance(value, nn.Module):
            if not {*map(id, [*value.parameters(), *value.buffers()])} <= known:
                yield from _fingerprint("left-out model", name, value.state_dict())
        elif has_state(type(value)):
            kind = "scheduler" if hasattr(value, "last_epoch") or hasattr(value, "scheduler") else "object"
            yield from _fingerprint(f"left-out {kind}", name, value.state_dict())
        elif (isinstance(value, dict) and value and value.keys() <= names) or (
            isinstance(value, list) and value and [getattr(it, "shape", None) for it in value] in shapes
        ):
            yield from _fingerprint("left-out weights", name, value)


def fingerprints(
    given: Mapping[str, Any], randomness: Generators, state: Any, batch: Any
) -> list[dict[str, Any]]:
    """The likeliest causes of a difference come before its effects."""
    found = [*_left_out(given, randomness), *_fingerprint("batch", "the batch", batch)]
    for name, generator in randomness.all().items():
        found += _fingerprint("generator", name, generators.state_of(generator))
    for name, value in given.items():
        found += _fingerprint("object", name, objects.state_of(value))
    for key, value in state.items():
        found += _fingerprint("state", f"run.state[{key!r}]", value)
    return found
