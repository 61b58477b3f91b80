"""Hooks that training adds to a model, an optimiser or a tensor, or takes away."""

from __future__ import annotations

import functools
from types import FunctionType, MethodType
from typing import Any

from torch.utils.hooks import RemovableHandle

# These add their hooks again in each run.
_OF_EACH_RUN = ("ddpl", "_ddpl", "torch.distributed", "torch._dynamo", "torch.profiler")


def is_state(hook: Any) -> bool:
    """Beside a table of hooks there are tables of flags, with the same keys. Those are state too."""
    while isinstance(hook, (functools.partial, MethodType)):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    module = hook.__module__ if type(hook) is FunctionType else type(hook).__module__
    return not str(module).startswith(_OF_EACH_RUN)


def state_in(table: dict[int, Any]) -> dict[int, Any]:
    return {key: hook for key, hook in table.items() if is_state(hook)}


def replace_state(table: dict[int, Any], state: dict[int, Any]) -> None:
    """Hooks run in the table's order, in which those that are no state keep their places."""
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
