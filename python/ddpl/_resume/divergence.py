"""Finding trained tensors that are not finite, which must never be saved."""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from .._channel import channel
from .optimizers import optimizer_of, parameters_of
from .ranks import Ranks
from .torch_internals import is_sharded, is_unknown_subclass


def _own_part(tensor: Any) -> torch.Tensor:
    own: torch.Tensor = (tensor.to_local() if is_sharded(tensor) else tensor).detach()
    return own


def _largest(tensor: torch.Tensor) -> float:
    """The largest magnitude, or NaN. It takes one pass, and no copy but of an 8-bit type."""
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if tensor.numel() == 0 or not tensor.is_floating_point() or tensor.is_meta:
        return 0.0
    low, high = torch.aminmax(tensor.half() if tensor.element_size() == 1 else tensor)
    return float(torch.maximum(-low, high))


def trained_by(modules: Iterable[torch.nn.Module], optimizers: Iterable[Optimizer]) -> list[Any]:
    """An optimiser may have masters of a wider type, or tensors that are in no module."""
    of_modules = {id(it): it for module in modules for it in module.parameters()}
    others = {id(it): it for each in optimizers for it in parameters_of(each) if id(it) not in of_modules}
    found = [*(it for it in of_modules.values() if it.requires_grad), *others.values()]
    found = [it for it in found if not torch.nn.parameter.is_lazy(it)]
    return [it for it in found if it.layout == torch.strided and not is_unknown_subclass(it)]


def sums_of(parameters: Iterable[Any]) -> list[float]:
    return [float(_own_part(it).abs().sum(dtype=torch.float32)) for it in parameters]


class FiniteCheck:
    """Only NaN is a divergence in a mask, which has an infinity from the start, or in a later parameter."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        self._finite = {id(it): weakref.ref(it) for it in parameters if _largest(_own_part(it)) != math.inf}

    def among(self, tensors: Mapping[str, torch.Tensor], parameters: Iterable[Any]) -> dict[str, bool]:
        """The names of the tensors that hold those parameters, each with whether it may be a mask."""
        is_mask: dict[object, bool] = {}
        with torch.no_grad():
            # FSDP1's parameters are views of the flat tensor that is saved.
            for it in parameters:
                was_finite, key = (
                    id(it) in self._finite and self._finite[id(it)]() is it,
                    _storage_of(_own_part(it)),
                )
                is_mask[key] = is_mask.get(key, False) or not was_finite
        return {name: is_mask[key] for name, it in tensors.items() if (key := _storage_of(it)) in is_mask}


class ModelCheck(FiniteCheck):
    """For a callback, whose trainer writes the checkpoint."""

    def __init__(self, model: torch.nn.Module, optimizers: Iterable[Any]) -> None:
        self._model, self._optimizers = model, [*filter(None, map(optimizer_of, optimizers))]
        super().__init__(trained_by([model], self._optimizers))

    def require_finite(self, step: int, ranks: Ranks) -> None:
        """All ranks call it, since each may hold a part."""
        names = {id(it): name for name, it in self._model.named_parameters()}
        trained = trained_by([self._model], self._optimizers)
        own = {names.get(id(it), f"parameter {at}"): _own_part(it) for at, it in enumerate(trained)}
        for name in filter(None, ranks.gather(first_diverged(own, self.among(own, trained)))):
            end_the_job(step + channel.offset, name)


def _storage_of(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.untyped_storage().data_ptr()


def first_diverged(tensors: Mapping[str, torch.Tensor], trained: Mapping[str, bool]) -> str | None:
    for name, is_mask in trained.items():
        largest = _largest(tensors[name].detach()) if name in tensors else 0.0
        if math.isnan(largest) or (math.isinf(largest) and not is_mask):
            return name
    return None


def end_the_job(step: int, name: str) -> NoReturn:
    """No handler may go on with such weights, and an exception is lost while a loop is being dropped."""
    if channel.join_saves():
        channel.tell({"type": "diverged", "step": step, "what": f"`{name[:1000]}`"})
    else:
        text = f"training has diverged: `{name}` is not finite at step {step}, so that state was not saved"
        print(f"ddpl: {text}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
