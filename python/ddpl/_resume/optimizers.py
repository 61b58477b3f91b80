"""An optimiser's state, loaded in place: the script may hold its groups, and a CUDA graph its tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from .torch_internals import is_sharded, loads_in_its_own_way, local_optimizer, set_has_stepped


def optimizer_of(value: object) -> Optimizer | None:
    """Accelerate's and Lightning's optimisers wrap PyTorch's."""
    while isinstance(value, Optimizer) and isinstance(getattr(value, "optimizer", None), Optimizer):
        value = value.optimizer  # type: ignore[attr-defined]
    return value if isinstance(value, Optimizer) else None


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [it for group in optimizer.param_groups for it in group["params"]]


def notes_on(optimizer: Optimizer) -> dict[str, Any]:
    is_flat = any(hasattr(it, "_fsdp_flattened") for it in parameters_of(optimizer)[:1])
    return {
        "optimizer": type(optimizer).__name__,
        "is_local": is_flat or local_optimizer(optimizer) is not optimizer,
    }


def _copy_options(source: Optimizer, target: Optimizer) -> None:
    for ours, theirs in zip(source.param_groups, target.param_groups):
        theirs.update({key: it for key, it in ours.items() if key != "params"})


def state_of(value: Any) -> Any:
    optimizer = optimizer_of(value) or value
    if (local := local_optimizer(optimizer)) is optimizer:
        return value.state_dict()
    _copy_options(optimizer, local)
    return local.state_dict()


def copy_in_place(own: Any, value: Any) -> bool:
    """False unless both are dense tensors, or arrays, of one shape and type."""
    if not (
        getattr(own, "ndim", None) is not None and hasattr(value, "dtype") and hasattr(own, "__setitem__")
    ):
        return False
    if (own.shape, own.dtype) != (value.shape, value.dtype):
        return False
    if not isinstance(own, torch.Tensor):
        if is_writable := bool(own.flags.writeable):
            own[...] = value
        return is_writable
    if is_dense := bool(own.layout == value.layout == torch.strided):
        with torch.inference_mode(own.is_inference()), torch.no_grad():
            own.copy_(value)
    return is_dense


def load(value: Any, saved: dict[str, Any]) -> None:
    optimizer = optimizer_of(value) or value
    local = local_optimizer(optimizer)
    has_own_form = type(local).state_dict is not Optimizer.state_dict or set(saved) != {
        "state",
        "param_groups",
    }
    if has_own_form or loads_in_its_own_way(local):
        (value if local is optimizer else local).load_state_dict(saved)
    if not has_own_form:
        _write(local, saved)
    if local is not optimizer:
        _copy_options(local, optimizer)
    set_has_stepped(optimizer)


def _write(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Unlike `load_state_dict`, this casts nothing to the parameters' type."""
    groups = optimizer.param_groups
    sizes = [[len(group["params"]) for group in it] for it in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"its groups have {sizes[0]} parameters in the checkpoint, and {sizes[1]} in the script"
        )
    for group, stored in zip(groups, saved["param_groups"]):
        for key, value in stored.items():
            own = group.get(key)
            if isinstance(own, torch.Tensor) and isinstance(value, float):
                own.fill_(value)
            elif key != "params" and not copy_in_place(own, value):
                group[key] = value
        for parameter, index in zip(group["params"], stored["params"]):
            if index not in saved["state"]:
                optimizer.state.pop(parameter, None)
                continue
            state, is_step_on_device = (
                optimizer.state[parameter],
                group.get("capturable") or group.get("fused"),
            )
            for key in state.keys() - saved["state"][index].keys():
                del state[key]
            for key, value in saved["state"][index].items():
                if not copy_in_place(state.get(key), value):
                    state[key] = (
                        value if key == "step" and not is_step_on_device else _beside(value, parameter)
                    )
    # Some keep state that belongs to no parameter.
    optimizer.state.update({key: it for key, it in saved["state"].items() if not isinstance(key, int)})


def _beside(value: Any, parameter: torch.Tensor) -> Any:
    if isinstance(value, Mapping):
        return {key: _beside(it, parameter) for key, it in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_beside(it, parameter) for it in value)
    if not isinstance(value, torch.Tensor) or is_sharded(value):
        return value
    if value.shape == parameter.shape and value.layout == torch.strided and not parameter.is_contiguous():
        # Fused kernels take the two to be laid out alike, as in channels_last.
        return torch.empty_like(parameter, dtype=value.dtype, requires_grad=False).copy_(value)
    return value.to(parameter.device)
