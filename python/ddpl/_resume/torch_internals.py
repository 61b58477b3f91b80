"""The private parts of PyTorch that a resume needs. They are known for versions 2.1 to 2.16."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

# The tables of the hooks that change what a module or an optimiser computes, and of their flags.
HOOK_TABLES = frozenset({
    "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks",
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks",
})  # fmt: skip
TENSOR_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
# A scheduler wraps this method of its optimiser, only to warn of calls in the wrong order.
SCHEDULERS_WRAPPER = "step"
# What is no state in a module.
MODULE_PLUMBING = (
    frozenset(vars(nn.Module()))
    - {"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
    - {"_is_full_backward_hook", *HOOK_TABLES}
)
# All that is state in a wrapper such as DDP's.
WRAPPER_STATE = frozenset({"training", "_modules", "require_forward_param_sync"})


def loaded(module: str, name: str) -> Any:
    """A class for `isinstance`. Nothing can be of one that has not been imported."""
    return getattr(sys.modules.get(module), name, ())


def _dtensor() -> Any:
    return loaded("torch.distributed.tensor", "DTensor") or loaded("torch.distributed._tensor", "DTensor")


def is_sharded(value: object) -> bool:
    return type(value) is not torch.Tensor and isinstance(value, _dtensor())


def shard_of(tensor: Any) -> tuple[list[int], list[int]]:
    """The offsets and the sizes of this rank's part."""
    if hasattr(tensor, "__create_chunk_list__"):
        chunk = tensor.__create_chunk_list__()[0]
    else:
        from torch.distributed.checkpoint.planner_helpers import _create_chunk_from_dtensor

        chunk = _create_chunk_from_dtensor(tensor)
    return [*chunk.offsets], [*chunk.sizes]


def sharded_like(like: Any, local: torch.Tensor) -> Any:
    made = torch.empty_like(like.detach(), dtype=local.dtype)
    local_part(made).copy_(local)
    return made


def local_part(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return local


def is_unknown_subclass(tensor: torch.Tensor) -> bool:
    """Whether its values are elsewhere than in its own memory."""
    own = type(tensor).__torch_dispatch__
    return (
        own is not torch.Tensor.__torch_dispatch__
        and not is_sharded(tensor)
        and type(tensor) is not nn.Parameter
    )


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def tables_of(handle: RemovableHandle) -> list[Any]:
    """The one that has its hook comes first. None for one that is gone."""
    return [handle.hooks_dict_ref(), *(it() for it in handle.extra_dict_ref)]


def is_parametrised(kind: type) -> bool:
    return kind.__module__ == parametrize.__name__ and kind.__name__.startswith("Parametrized")


def reparametrise(module: nn.Module) -> None:
    """Gives a module the class that its parametrisations call for."""
    if is_parametrised(type(module)):
        module.__class__ = type(module).__bases__[0]
    if names := module._modules.get("parametrizations"):
        parametrize._inject_new_class(module)
        for name in names._modules:
            parametrize._inject_property(module, name)


def compiled_class() -> Any:
    return loaded("torch._dynamo.eval_frame", "OptimizedModule")


def is_fsdp1(module: object) -> bool:
    return isinstance(module, loaded("torch.distributed.fsdp", "FullyShardedDataParallel"))


def is_fsdp2(module: object) -> bool:
    names = "torch.distributed.fsdp", "torch.distributed._composable.fsdp"
    return any(isinstance(module, loaded(name, "FSDPModule")) for name in names)


def is_wrapper(module: object) -> bool:
    return isinstance(module, (DistributedDataParallel, compiled_class())) or is_fsdp1(module)


def flat_shards(module: nn.Module) -> dict[str, torch.Tensor] | None:
    """This rank's part of a model under FSDP1, which can be written in place."""
    units: dict[str, Any] = {name: it for name, it in module.named_modules() if is_fsdp1(it)}
    if not units:
        return None
    from torch.distributed.fsdp._runtime_utils import _reshard

    shards = {}
    for name, unit in units.items():
        if handle := unit._handle:
            is_used = hasattr(handle.flat_param, "_local_shard")
            if is_used and not handle.needs_unshard() and handle.uses_sharded_strategy:
                # The outermost stays whole after an evaluation, and would not see what is loaded.
                _reshard(unit, handle, True)
            shards[f"{name}.flat"] = handle.flat_param._local_shard if is_used else handle.flat_param.data
    others = {name: it.data for name, it in module.named_parameters() if not hasattr(it, "_fsdp_flattened")}
    return shards | others | dict(module.named_buffers())


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """ZeroRedundancyOptimizer has this rank's state in another."""
    is_zero = isinstance(optimizer, loaded("torch.distributed.optim", "ZeroRedundancyOptimizer"))
    local: Optimizer = optimizer.optim if is_zero else optimizer  # type: ignore[attr-defined]
    return local


def loads_in_its_own_way(optimizer: Optimizer) -> bool:
    hooks = (getattr(optimizer, f"_optimizer_load_state_dict_{it}_hooks", None) for it in ("pre", "post"))
    return type(optimizer).load_state_dict is not Optimizer.load_state_dict or any(hooks)


def set_has_stepped(optimizer: Optimizer) -> None:
    """Else a scheduler warns that it has stepped first."""
    vars(optimizer)["_opt_called"] = True
    if vars(optimizer).get("_step_count") == 0:
        vars(optimizer)["_step_count"] = 1


def scaler_state(value: object) -> object:
    """A scaler may skip an optimiser's step, but its update() replaces this all the same."""
    return getattr(value, "_per_optimizer_states", None)


def is_joining(ddp: DistributedDataParallel) -> bool:
    """Whether it has been inside `join()`."""
    return bool(ddp._join_config.enable)


def fix_ddp_buckets(wrappers: Iterable[DistributedDataParallel], say: Callable[[str], None]) -> None:
    """DDP regroups its gradients after a process's first backward pass, and from three ranks on that
    changes the order of sums. So each gets a pass of zeros first, from the last layer as in a real one.
    """
    for ddp in sorted(wrappers, key=lambda ddp: [it.numel() for it in ddp.parameters()]):
        if not hasattr(ddp, "reducer") or (ddp.find_unused_parameters and not ddp.static_graph):
            continue
        named = ddp.module.named_parameters()
        parameters = [it for name, it in named if it.requires_grad and name not in ddp.parameters_to_ignore]
        if ddp.static_graph or any(getattr(it, "sparse", False) is True for it in ddp.modules()):
            say(
                "with static_graph or sparse gradients, DDP's first step after a resume may differ by"
                " rounding"
            )
            continue
        gradients = [it.grad for it in parameters]
        for parameter in parameters:
            parameter.grad = None
        with torch.enable_grad():
            ddp.reducer.prepare_for_forward()
            ddp.reducer.prepare_for_backward([])
            # Autograd goes back through what was made last first.
            zero = [it.sum() * 0 for it in parameters]
            torch.autograd.backward(zero)
        ddp.reducer._rebuild_buckets()
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
