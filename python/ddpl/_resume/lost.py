"""Values that cannot be saved, and what stands for one after a resume."""

from __future__ import annotations

import enum
from typing import NoReturn


class Loss(enum.IntEnum):
    # Nothing is missed, as for what leads to one of ddpl's loops, which finds its own place.
    NONE = 0
    # A connection or a file, which each run opens for itself.
    LIVE = 1
    # The code above the inner loop may make it again.
    UNLESS_REMADE = 2
    CERTAIN = 3


class Unsavable(Exception):
    def __init__(self, loss: Loss = Loss.UNLESS_REMADE) -> None:
        self.loss = loss


def remedy_for(name: str) -> str:
    return f'If it may start afresh, say run.ignore("{name}") above the loop'


class Lost:
    """Most such values are assigned again before they are read. A script that does read one must stop."""

    def __init__(self, name: str, uses: list[RuntimeError]) -> None:
        """The error is added to `uses` too, since the script may catch it."""
        self._name, self._uses = name, uses

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        error = RuntimeError(
            f"the script uses what it had in `{self._name}` before the stop, which ddpl could not save."
            f" The checkpoint is unharmed. {remedy_for(self._name)}"
        )
        self._uses.append(error)
        raise error

    def __getattr__(self, name: str) -> NoReturn:
        # Such names are asked for only to see what it is.
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __contains__ = __enter__ = __exit__ = __getitem__ = __setitem__ = _refuse
    __iter__ = __next__ = __len__ = __reduce_ex__ = __str__ = _refuse
