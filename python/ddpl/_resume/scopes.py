"""The script's frames and globals, under names that are the same in each run."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

from . import holders, interpreter

# The stack, and the generators on it through which the loop is asked.
Place = tuple[Sequence[FrameType], Sequence[FrameType]]


def scopes_of(frames: Sequence[FrameType], askers: Sequence[FrameType], prefix: str = "") -> dict[str, Any]:
    """The script's frames and their globals, and generators through which it asks, from the outermost."""
    found: dict[str, Any] = {}
    for frame in reversed(frames):
        is_own = holders.is_own(frame.f_globals)
        if is_own and not any(it is frame.f_globals for it in found.values()):
            found[unused_name(f"{frame.f_globals.get('__name__')}:", found)] = frame.f_globals
        is_ddpls = str(frame.f_globals.get("__name__")).startswith("ddpl.")
        if interpreter.is_function(frame) and (is_own or (frame in askers and not is_ddpls)):
            found[unused_name(f"{prefix}{frame.f_code.co_name}():", found)] = frame
    return found


def unused_name(name: str, taken: dict[str, Any]) -> str:
    return unused_name(f"'{name}", taken) if name in taken else name
