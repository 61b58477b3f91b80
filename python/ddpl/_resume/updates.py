"""Where one update of the weights ends, and keeping DDP's sums in one order."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

# An optimiser that gets gradients for longer than this without a step is idle, and not accumulating.
_MOST_UPDATES_HELD_UP = 64


class Updates:
    def __init__(self, optimizers: Iterable[Optimizer], others: Iterable[Any]) -> None:
        self._optimizers = [*optimizers]
        # A scaler may skip an optimiser's step, but its update() replaces this attribute all the same.
        self._scalers = [it for it in others if hasattr(it, "_per_optimizer_states")]
        self._scaler_states = [it._per_optimizer_states for it in self._scalers]
        self._stepped: set[int] = set()
        # For each that seems halfway, how many updates of the others it has held up.
        self._halfway: dict[int, int] = {}
        self._gradients: dict[int, tuple[Callable[[], object], int]] = {}
        for optimizer in self._optimizers:
            optimizer.register_step_post_hook(self._note_step)

    def _note_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepped.add(id(optimizer))

    def has_ended_one(self) -> bool:
        """To be asked after each batch. True if an optimiser has stepped, and no other is halfway."""
        stepped, self._stepped = self._stepped, set()
        states, self._scaler_states = self._scaler_states, [it._per_optimizer_states for it in self._scalers]
        has_updated = bool(stepped) or any(map(operator.is_not, states, self._scaler_states))
        if len(self._optimizers) > 1:
            firsts = {id(it): _first_with_a_gradient(it) for it in self._optimizers}
            # Two may take turns on the same parameters.
            updated = {id(firsts[key]) for key in stepped}
            for key, first in firsts.items():
                if first is None or id(first) in updated:
                    self._halfway.pop(key, None)
                elif key in self._halfway:
                    self._halfway[key] += bool(stepped)
                else:
                    before, version = self._gradients.get(key, (lambda: None, 0))
                    if version != first.grad._version or before() is not first.grad:
                        self._halfway[key] = 0
                if first is not None:
                    self._gradients[key] = weakref.ref(first.grad), first.grad._version
        is_held_up = any(count < _MOST_UPDATES_HELD_UP for count in self._halfway.values())
        return not self._optimizers or (has_updated and not is_held_up)


def _first_with_a_gradient(optimizer: Optimizer) -> Any:
    return next(
        (it for group in optimizer.param_groups for it in group["params"] if it.grad is not None), None
    )


def fix_ddp_buckets(everything: Iterable[Any], say: Callable[[str], None]) -> None:
    """DDP regroups its gradients after a process's first backward pass, and from three ranks on that
    changes the order of sums. So each gets a pass of zeros first, from the last layer as in a real one.
    """
    wrappers = [it for it in everything if issubclass(type(it), DistributedDataParallel)]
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
