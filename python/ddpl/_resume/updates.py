"""Where one update of the weights ends, and which gradients are then used up."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._channel import channel
from .torch_internals import scaler_state, version_of

# An optimiser that gets gradients for longer than this without a step is idle, and not accumulating.
_MOST_UPDATES_HELD_UP = 64


_watchers: weakref.WeakSet[Updates] = weakref.WeakSet()


def _tell_watchers(optimizer: Optimizer, *_: object) -> None:
    for updates in [*_watchers]:
        updates.note_step(optimizer)


# For all optimisers, since one that was passed may only have another take its steps.
register_optimizer_step_post_hook(_tell_watchers)


class _Gradient:
    """An optimiser's first, as it was at some moment."""

    def __init__(self, parameter: Any) -> None:
        self.tensor: Callable[[], Any] = weakref.ref(parameter.grad)
        self._version = version_of(parameter.grad)

    def is_that_of(self, parameter: Any) -> bool:
        return (gradient := self.tensor()) is parameter.grad and version_of(gradient) == self._version


class Updates:
    def __init__(self, optimizers: Iterable[Optimizer], others: Iterable[Any]) -> None:
        self._optimizers = [*optimizers]
        self._scalers = [it for it in others if scaler_state(it) is not None]
        self._scaler_states = [*map(scaler_state, self._scalers)]
        self.has_seen_one = False
        self._stepped: set[int] = set()
        # For each that seems halfway, how many updates of the others it has held up.
        self._halfway: dict[int, int] = {}
        self._gradients: dict[int, _Gradient] = {}
        # What each used in its last step, and whether the script had dropped the one before.
        self._used: weakref.WeakKeyDictionary[Optimizer, tuple[_Gradient, bool]] = weakref.WeakKeyDictionary()
        self._is_score_outdated = False
        _watchers.add(self)

    def has_outdated_the_score(self) -> bool:
        """To be asked before each report: whether an update has followed a value for `--keep-best`."""
        is_outdated, self._is_score_outdated = self._is_score_outdated, False
        return is_outdated

    def optimizers(self) -> list[Optimizer]:
        """Those that were passed, and any other that has stepped."""
        return [*self._optimizers, *self._used]

    def note_step(self, optimizer: Optimizer) -> None:
        self._is_score_outdated |= channel.unreported_score is not None
        self._stepped.add(id(optimizer))
        if (first := _first_with_a_gradient(optimizer)) is not None:
            before = self._used.get(optimizer)
            self._used[optimizer] = _Gradient(first), bool(before and before[0].tensor() is not first.grad)

    def spent(self) -> set[int]:
        """The parameters whose gradients the script will drop unread."""
        return {
            id(parameter)
            for optimizer, (used, is_dropped) in self._used.items()
            if is_dropped
            and (first := _first_with_a_gradient(optimizer)) is not None
            and used.is_that_of(first)
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    def has_ended_one(self) -> bool:
        """To be asked after each batch. True if an optimiser has stepped, and no other is halfway."""
        stepped, self._stepped = self._stepped, set()
        states, self._scaler_states = self._scaler_states, [*map(scaler_state, self._scalers)]
        has_updated = bool(stepped) or any(map(operator.is_not, states, self._scaler_states))
        self.has_seen_one |= has_updated
        if len(self._optimizers) > 1:
            firsts = {id(it): _first_with_a_gradient(it) for it in self._optimizers}
            # Two may take turns on the same parameters.
            updated = {id(firsts[key]) for key in stepped if key in firsts}
            for key, first in firsts.items():
                if first is None or id(first) in updated:
                    self._halfway.pop(key, None)
                elif key in self._halfway:
                    self._halfway[key] += bool(stepped)
                elif key not in self._gradients or not self._gradients[key].is_that_of(first):
                    self._halfway[key] = 0
                if first is not None:
                    self._gradients[key] = _Gradient(first)
        is_held_up = any(count < _MOST_UPDATES_HELD_UP for count in self._halfway.values())
        return not self._optimizers or (has_updated and not is_held_up)


def _first_with_a_gradient(optimizer: Optimizer) -> Any:
    return next(
        (it for group in optimizer.param_groups for it in group["params"] if it.grad is not None), None
    )
