"""The objects to give to `ddpl.resume`, by the script's own names for them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .._resume import holders
from .._resume.torch_internals import scaler_state
from .loops import Loop
from .source import inside


def _set_only_later(loop: Loop, line: int) -> set[str]:
    nodes = [*inside(loop.source.scope_of(loop.node.lineno))]
    stores = [
        (it.id, it.lineno) for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)
    ]
    early = {name for name, at in stores if at < line} | {it.arg for it in nodes if isinstance(it, ast.arg)}
    return {name for name, _ in stores} - early


def _named(loop: Loop, line: int) -> Iterator[tuple[str, Any]]:
    """The variables that exist at that line, and then the attributes of the script's own objects."""
    later = _set_only_later(loop, line)
    variables = {name: it for name, it in loop.variables.items() if name not in later and name.isidentifier()}
    yield from variables.items()
    for name, value in variables.items():
        if holders.is_own_class(type(value)):
            attributes = getattr(value, "__dict__", {})
            attributes = attributes | attributes.get("_modules", {})
            yield from (
                (f"{name}.{key}", it)
                for key, it in attributes.items()
                if key.isidentifier() and key[0] != "_"
            )


def _is_scheduler(value: Any) -> bool:
    is_accelerates = type(value).__module__ == "accelerate.scheduler"
    return is_accelerates or isinstance(value, (LRScheduler, ReduceLROnPlateau))


def arguments(loop: Loop, line: int, stepped: list[Optimizer]) -> list[str]:
    """For a call above that line. Whatever else training changes, `ddpl.resume` finds by itself."""
    named: dict[int, tuple[str, Any]] = {}
    for name, value in _named(loop, line):
        named.setdefault(id(value), (name, value))
    optimizers = {name: it for name, it in named.values() if isinstance(it, Optimizer)}
    groups = (group for it in [*stepped, *optimizers.values()] for group in it.param_groups)
    trained = {id(it) for group in groups for it in group["params"]}
    models = {
        name: it
        for name, it in named.values()
        if isinstance(it, torch.nn.Module)
        and any(id(part) in trained or (not stepped and part.grad is not None) for part in it.parameters())
    }
    parts = {id(part) for it in models.values() for part in it.modules() if part is not it}
    schedulers = {name: it for name, it in named.values() if _is_scheduler(it)}
    # A scheduler or an optimiser that another wraps is a part of that one's state.
    parts |= {id(getattr(it, "optimizer", None)) for it in optimizers.values()}
    for scheduler in schedulers.values():
        parts |= {*map(id, [getattr(scheduler, "scheduler", None), *getattr(scheduler, "_schedulers", ())])}
    names = [name for name, it in (models | optimizers | schedulers).items() if id(it) not in parts]
    for name, value in named.values():
        if type(value).__module__ == "accelerate.accelerator":
            names.append(f"{name}.scaler")
        elif type(value).__module__.startswith("torch") and scaler_state(value) is not None:
            names.append(name)
    keywords = [it.rpartition(".")[2] for it in names]
    return [
        f"{keyword if keywords.count(keyword) == 1 else name.replace('.', '_')}={name}"
        for keyword, name in zip(keywords, names)
    ]
