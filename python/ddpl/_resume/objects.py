"""Taking the state of a script's objects, and putting it back."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from . import optimizers
from .checkpoint import Checkpoint
from .encoding import FUNCTION, Encoder, decode
from .optimizers import optimizer_of
from .passes import has_state
from .torch_internals import compiled_class, flat_shards, is_fsdp1, is_sharded, loaded, shard_of, sharded_like

_MOST_NAMED = 5


def refuse_engine(name: str, value: object) -> None:
    if issubclass(type(value), loaded("deepspeed.runtime.engine", "DeepSpeedEngine")):
        raise TypeError(
            f"ddpl cannot save `{name}`, since DeepSpeed keeps the weights outside its state dict."
            " In place of ddpl.resume, call its save_checkpoint when ddpl.checkpoint_due says so"
        )


def check(name: str, value: Any) -> None:
    refuse_engine(name, value)
    if not has_state(value) or isinstance(value, type):
        raise TypeError(
            f"ddpl cannot save `{name}`, since {type(value).__qualname__} has no state_dict and"
            " load_state_dict. Leave it out: what training changes in your variables is restored anyway"
        )
    Encoder().encode(state_of(value), name)


def gpu_of(values: Iterable[Any]) -> int | None:
    """A script need not have made its models' GPU the current one."""
    parameters = (it for value in values if isinstance(value, nn.Module) for it in value.parameters())
    return next((it.device.index for it in parameters if it.is_cuda), None)


def _bare_name(module: nn.Module, key: str) -> str:
    """Without what DDP and torch.compile add, at any depth."""
    compiled = compiled_class()
    kept: list[str] = []
    parent: nn.Module | None = module
    for part in key.split("."):
        # A compiled module may have left its own part out already.
        if isinstance(parent, compiled) and part != "_orig_mod":
            parent = parent._orig_mod
        if not isinstance(parent, (nn.parallel.DistributedDataParallel, nn.DataParallel, compiled)):
            kept.append(part)
        parent = None if parent is None else parent._modules.get(part)
    return ".".join(kept)


def state_of(value: Any) -> Any:
    if isinstance(value, nn.Module):
        shards = flat_shards(value)
        return shards or {_bare_name(value, key): item for key, item in value.state_dict().items()}
    return optimizers.state_of(value) if optimizer_of(value) else value.state_dict()


def outline(value: Any, state: Any) -> object:
    """What must be the same for a state to load as it is."""
    if isinstance(value, nn.Module):
        shapes = ((key, it) for key, it in state.items() if not nn.parameter.is_lazy(it))
        return {key: getattr(it, "shape", None) for key, it in shapes}
    optimizer = optimizer_of(value)
    return optimizer and [[*map(id, group["params"])] for group in optimizer.param_groups]


def notes_on(value: Any) -> dict[str, Any]:
    """What matters besides its state dict. One that `is_local` is only this rank's part."""
    if isinstance(value, nn.Module):
        modules = [*value.named_modules()]
        evaluating = {_bare_name(value, name) for name, it in modules if not it.training}
        return {"evaluating": sorted(evaluating), "is_local": any(is_fsdp1(it) for _, it in modules)}
    optimizer = optimizer_of(value)
    return optimizers.notes_on(optimizer) if optimizer else {}


def restore_modes(value: Any, notes: Mapping[str, Any]) -> None:
    if isinstance(value, nn.Module):
        evaluating = set(notes.get("evaluating", ()))
        for name, module in value.named_modules():
            module.training = _bare_name(value, name) not in evaluating


def some_of(names: Iterable[str]) -> str:
    shown = sorted(names) if isinstance(names, set) else [*names]
    more = f" and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(f"`{name}`" for name in shown[:_MOST_NAMED]) + more


def compare_names(saved: Iterable[str], given: Iterable[str]) -> None:
    only_saved, only_given = set(saved) - set(given), set(given) - set(saved)
    faults = [f"the checkpoint has {some_of(only_saved)}, and the script does not"] * bool(only_saved)
    faults += [f"the script has {some_of(only_given)}, and the checkpoint does not"] * bool(only_given)
    if faults:
        raise ValueError("; ".join(faults))


class _Shard:
    """Stands for a sharded tensor until it is known which part this rank wants."""

    def __init__(self, node: dict[str, Any]) -> None:
        self.name, self.shape = node["shard"], torch.Size(node["shape"])


class Restorer:
    """Reads what one rank has saved."""

    def __init__(self, checkpoint: Checkpoint, rank: int, gpu: int | None = None) -> None:
        self._checkpoint, self._rank = checkpoint, rank
        self._gpu = "cuda" if gpu is None else f"cuda:{gpu}"

    def read(self, name: str, like: Any = None, *, on_host: bool = False, copies: bool = True) -> Any:
        """Tensors are sharded as those in the same places in `like`, and whole where it has none."""

        def tensor(node: dict[str, Any]) -> Any:
            if "shard" in node:
                return _Shard(node)
            is_gpu = node["device"] == "cuda" and not on_host and torch.cuda.is_available()
            return self._checkpoint.view(self._rank, node["tensor"]).to(
                self._gpu if is_gpu else "cpu", copy=copies
            )

        return self._fit(decode(self._checkpoint.tree(self._rank)[name], tensor), like, name)

    def _fit(self, value: Any, like: Any, path: str) -> Any:
        if type(value) is dict:
            known = like if isinstance(like, Mapping) else {}
            return {key: self._fit(item, known.get(key), f"{path}.{key}") for key, item in value.items()}
        if type(value) is list:
            items = dict(enumerate(like)) if isinstance(like, (list, tuple)) else {}
            return [self._fit(item, items.get(at), f"{path}.{at}") for at, item in enumerate(value)]
        if not isinstance(value, (_Shard, torch.Tensor)):
            return value
        if isinstance(like, torch.Tensor) and not nn.parameter.is_lazy(like) and value.shape != like.shape:
            raise ValueError(
                f"`{path}` has the shape {[*value.shape]} in the checkpoint, and {[*like.shape]} in the"
                " script"
            )
        offsets, sizes = [0] * len(value.shape), [*value.shape]
        if is_sharded(like):
            offsets, sizes = shard_of(like)
        if isinstance(value, _Shard):
            value = self._checkpoint.region(self._rank, value.name, offsets, sizes)
        elif is_sharded(like):
            value = value[tuple(slice(start, start + size) for start, size in zip(offsets, sizes))].clone()
        return sharded_like(like, value) if is_sharded(like) else value

    def load(self, name: str, value: Any, notes: Mapping[str, Any], amend: Callable[[Any], Any]) -> None:
        """`amend` gives the state to load in place of the saved one."""
        if isinstance(value, nn.Module) and notes.get("is_local"):
            shards = flat_shards(value) or {}
            saved = self.read(name, shards, on_host=True, copies=False)
            compare_names((f"{name}.{key}" for key in saved), (f"{name}.{key}" for key in shards))
            for key, shard in shards.items():
                shard.detach().copy_(saved[key])
        elif isinstance(value, nn.Module):
            views = self._checkpoint.count_views()
            self._load_module(name, value, bool(notes.get("is_reshaped")), copies=False)
            # It has kept a tensor that it was given, and the file or slot behind that will go.
            if self._checkpoint.count_views() > views:
                self._load_module(name, value, bool(notes.get("is_reshaped")), copies=True)
        elif optimizer := optimizer_of(value):
            if notes.get("optimizer") != type(optimizer).__name__:
                raise ValueError(
                    f"`{name}` is {notes.get('optimizer')} in the checkpoint, and {type(optimizer).__name__}"
                    " in the script"
                )
            saved = self.read(name, self._like_its_parameters(name, optimizer), on_host=True)
            optimizers.load(value, amend(_with_functions(saved, state_of(value))))
        else:
            own = value.state_dict()
            value.load_state_dict(amend(_with_functions(self.read(name, only_sharded(own)), own)))

    def _load_module(self, name: str, module: nn.Module, is_reshaped: bool, *, copies: bool) -> None:
        own = module.state_dict(keep_vars=True)
        keys = {_bare_name(module, key): key for key in own}
        like = {bare: own[key] for bare, key in keys.items()}
        saved = self.read(name, only_sharded(like) if is_reshaped else like, on_host=True, copies=copies)
        compare_names((f"{name}.{key}" for key in saved), (f"{name}.{key}" for key in keys))
        for bare, tensor in like.items() if is_reshaped else ():
            is_sized = torch.is_tensor(tensor) and torch.is_tensor(saved[bare])
            if is_sized and not nn.parameter.is_lazy(tensor) and tensor.shape != saved[bare].shape:
                tensor.data = tensor.new_empty(saved[bare].shape)
        state = OrderedDict((keys[bare], item) for bare, item in saved.items())
        # The versions of the layers.
        vars(state).update(getattr(own, "__dict__", {}))
        module.load_state_dict(state)

    def close(self) -> None:
        self._checkpoint.close()

    def _like_its_parameters(self, name: str, optimizer: torch.optim.Optimizer) -> Any:
        """A fresh optimiser has no state whose sharding could be copied."""
        parameters = dict(enumerate(it for group in optimizer.param_groups for it in group["params"]))
        saved = decode(
            self._checkpoint.tree(self._rank)[name],
            lambda node: (
                _Shard(node) if "shard" in node else self._checkpoint.view(self._rank, node["tensor"])
            ),
        )

        def fits(value: Any, parameter: Any) -> bool:
            return is_sharded(parameter) and getattr(value, "shape", None) == parameter.shape

        return {
            "state": {
                index: {
                    key: parameters[index] for key, it in state.items() if fits(it, parameters.get(index))
                }
                for index, state in saved.get("state", {}).items()
            }
        }


def _with_functions(saved: Any, own: Any) -> Any:
    if type(saved) is dict and isinstance(own, Mapping):
        return {key: _with_functions(it, own.get(key)) for key, it in saved.items()}
    if type(saved) is list and isinstance(own, list) and len(own) == len(saved):
        return [*map(_with_functions, saved, own)]
    return own if saved is FUNCTION else saved


def only_sharded(state: Any) -> Any:
    """Other tensors of an arbitrary object may have grown since it was made."""
    if isinstance(state, Mapping):
        return {key: only_sharded(item) for key, item in state.items()}
    if isinstance(state, (list, tuple)):
        return [only_sharded(item) for item in state]
    return state if is_sharded(state) else None


def update_in_place(target: dict[Any, Any], saved: dict[Any, Any], *, deletes: bool) -> None:
    """The script may hold the collections and tensors that are there."""
    for key in target.keys() - saved.keys() if deletes else ():
        del target[key]
    for key, value in saved.items():
        own: Any = target.get(key)
        if isinstance(own, dict) and isinstance(value, dict):
            update_in_place(own, value, deletes=deletes)
        elif type(own) is type(value) and isinstance(own, (list, set, deque)):
            own.clear()
            own.update(value) if isinstance(own, set) else own.extend(value)
        elif value is not FUNCTION and not optimizers.copy_in_place(own, value):
            target[key] = value
