"""Hooks that training adds to a model, an optimiser or a tensor, or takes away."""

from __future__ import annotations

import functools
from types import FunctionType, MethodType
from typing import Any

from torch.utils.hooks import RemovableHandle

from . import holders

# Pruning and the norms are hooks, and a part of the model.
_PART_OF_THE_MODEL = ("torch.nn.utils", "torch.ao")


def _module_of(hook: Any) -> tuple[str, bool]:
    """Where it was written, and whether that is in the script's own code."""
    while isinstance(hook, (functools.partial, MethodType)):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    if type(hook) is FunctionType:
        return str(hook.__module__), holders.is_own(hook.__globals__)
    return type(hook).__module__, holders.is_own_class(type(hook))


def is_state(hook: Any) -> bool:
    """Any other is a library's, such as a profiler's or FSDP's, which adds it again in each run.

    Beside a table of hooks there are tables of flags, with the same keys.
    """
    module, is_own = _module_of(hook)
    return is_own or type(hook) is bool or module.startswith(_PART_OF_THE_MODEL)


def state_in(table: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in table.items() if is_state(hook)}


def replace_state(table: dict[int, Any], state: dict[int, Any]) -> None:
    """Hooks run in the table's order, in which a library's keep their places."""
    if [*state_in(table)] != [*state]:
        for key in state_in(table).keys() - state.keys():
            del table[key]
        is_ordered = [*state_in(table)] == [*state][: len(state_in(table))]
        for key in () if is_ordered else state_in(table):
            del table[key]
    table.update(state)
    reserve(*state)


def reserve(*keys: int) -> None:
    """So that no later hook takes the key of a restored one."""
    RemovableHandle.next_id = max([RemovableHandle.next_id, *(key + 1 for key in keys)])
