"""Turns whatever a script logs into names and values that the channel can carry."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Union

from ._channel import MAX_LINE_BYTES

Plain = Union[float, str, None]
NAME_CHARACTERS = 1000
# Room is left for the rest of the message.
_VALUES_BYTES = MAX_LINE_BYTES - 100
_warned: set[str] = set()


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False).encode())


def _warn(name: str, what: str) -> None:
    if name not in _warned:
        _warned.add(name)
        print(f"ddpl: warning: `{name}` {what}", file=sys.stderr, flush=True)


def _value(name: str, value: Any) -> Plain:
    if isinstance(value, str):
        text = _text(value)
        while _size({name: text}) > _VALUES_BYTES:
            _warn(name, f"is cut short, since a logged value has at most {MAX_LINE_BYTES >> 10} KiB")
            text = text[: min(len(text) // 2, MAX_LINE_BYTES // 2)]
        return text
    if value is None or (isinstance(value, int) and value.bit_length() <= 64):
        return value
    try:
        # PyTorch warns about float() on a tensor that has a gradient.
        number = float(getattr(value, "detach", lambda: value)())
    except OverflowError:
        return None
    return number if math.isfinite(number) else None


def plain(values: Mapping[Any, Any]) -> dict[str, Plain]:
    found = {}
    for key, value in values.items():
        name = _text(key)[:NAME_CHARACTERS]
        try:
            found[name] = _value(name, value)
        except Exception as error:
            # A fault of the GPU shows here first, and is the script's to see.
            if isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error")):
                raise
            _warn(name, f"is left out, since ddpl logs only single numbers and text: {error}")
    return found


def lines(values: Mapping[str, Plain]) -> Iterator[dict[str, Plain]]:
    """As many values in each as fit in one message."""
    line: dict[str, Plain] = {}
    used = 0
    for name, value in values.items():
        size = _size({name: value})
        if used + size > _VALUES_BYTES:
            yield line
            line, used = {}, 0
        line[name], used = value, used + size
    if line:
        yield line
