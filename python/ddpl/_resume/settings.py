"""What the user has changed in the passed objects since the checkpoint, and so should take effect.

Each value has three versions: the first, as it was passed in the run that saved, the saved and the fresh.
"""

from __future__ import annotations

import copy
import enum
import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from .encoding import Encoder
from .objects import state_of
from .optimizers import optimizer_of

Path = tuple[Any, ...]
_MOST_ITEMS = 1000


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Mapping) and not isinstance(value, Counter):
        for key, item in value.items() if len(value) <= _MOST_ITEMS else ():
            if isinstance(key, str) and key != "params":
                yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and value and all(isinstance(it, Mapping) for it in value):
        for index, item in enumerate(value[:_MOST_ITEMS]):
            yield from _leaves(item, (*path, index))
    elif not isinstance(value, torch.Tensor):
        yield path, value
    elif path[:1] == ("param_groups",) and value.numel() == 1:
        yield path, float(value)


def _mark(value: Any) -> Any:
    """Numbers are kept, to be shown. Text may be a secret."""
    value = value.value if isinstance(value, enum.Enum) else value
    if value is None or isinstance(value, (bool, int, float)):
        return value if value == value else "nan"
    try:
        tree = Encoder().encode(value, "")
    except TypeError:
        # A function, as it is read back.
        tree = {"function": None}
    return hashlib.sha256(json.dumps(tree).encode()).hexdigest()[:16]


def firsts_of(value: Any) -> dict[Path, Any]:
    leaves = () if isinstance(value, nn.Module) else _leaves(state_of(value), ())
    return {path: _mark(it) for path, it in leaves}


def _schedule_of(value: Any) -> Any:
    """One that can be stepped again from its start. Accelerate's wraps PyTorch's."""
    value = getattr(value, "scheduler", value)
    return value if isinstance(value, LRScheduler) and not isinstance(value, ReduceLROnPlateau) else None


def _steps_of(state: Mapping[str, Any]) -> int:
    count: int = state["last_epoch"] if "last_epoch" in state else _steps_of(state["_schedulers"][0])
    return count


def _name(name: str, path: Path) -> str:
    return f"`{'.'.join(map(str, [name, *path]))}`"


class _Disputed(float):
    """A rate that both training and the user have changed. That matters unless the script sets it anew."""

    def _with(operation: str) -> Any:  # type: ignore[misc]
        def result(self: float, other: Any) -> Any:
            value = getattr(float, operation)(self, other)
            return value if value is NotImplemented else _Disputed(value)

        return result

    __mul__, __rmul__, __truediv__ = _with("__mul__"), _with("__rmul__"), _with("__truediv__")
    __add__, __radd__, __sub__ = _with("__add__"), _with("__radd__"), _with("__sub__")


class Settings:
    """It must be made before anything is loaded into the objects."""

    def __init__(
        self,
        given: Mapping[str, Any],
        notes: Mapping[str, Any],
        read: Callable[[str], Any],
        say: Callable[[str], None],
    ) -> None:
        self._given, self._notes = given, notes
        self._values: dict[str, dict[Path, Any]] = {}
        self._states: dict[str, Any] = {}
        self._disputes: dict[tuple[str, Path], str] = {}
        changed = {name: self._changed(name) for name in given}
        for name, fresh in changed.items():
            for path, value in fresh.items():
                # These follow from others.
                if not str(path[-1]).startswith("_") and path[-1] not in ("initial_lr", "base_lrs"):
                    first = notes[name]["firsts"][path]
                    if isinstance(first, str):
                        say(f"{_name(name, path)} has been changed")
                    else:
                        say(f"{_name(name, path)} has been changed from {first} to {value}")
        scheduled = self._follow_schedules(changed, read, say)
        for name, fresh in changed.items():
            saved = dict(_leaves(read(name), ())) if fresh and name not in self._states else {}
            for path in (fresh.keys() & saved.keys()) - scheduled.get(name, set()):
                if _mark(saved[path]) == notes[name]["firsts"][path]:
                    self._values.setdefault(name, {})[path] = fresh[path]
                elif optimizer_of(given[name]):
                    self._dispute(name, path, saved[path], fresh[path])
                else:
                    say(f"training has changed {_name(name, path)} too, so it keeps its saved value")

    def _changed(self, name: str) -> dict[Path, Any]:
        firsts = self._notes[name].get("firsts", {})
        fresh = _leaves(state_of(self._given[name]), ()) if firsts else ()
        return {path: it for path, it in fresh if path in firsts and _mark(it) != firsts[path]}

    def _follow_schedules(
        self, changed: Mapping[str, Any], read: Callable[[str], Any], say: Callable[[str], None]
    ) -> dict[str, set[Path]]:
        """Steps the new schedules to where the old ones were. Returns the values that they decide."""
        by_optimizer: dict[int, dict[str, Any]] = {}
        for name, value in self._given.items():
            if schedule := _schedule_of(value):
                by_optimizer.setdefault(id(optimizer_of(schedule.optimizer)), {})[name] = schedule
        decided = {}
        for name, value in self._given.items():
            schedules = by_optimizer.get(id(optimizer_of(value)), {}) if optimizer_of(value) else {}
            has_new_rate = any("lr" in path[-1] for path in changed[name])
            if not schedules or not (has_new_rate or any(changed[it] for it in schedules)):
                continue
            counts = {_steps_of(read(it)) - _steps_of(one.state_dict()) for it, one in schedules.items()}
            if len(counts) > 1:
                raise ValueError(f"the schedules of `{name}` have been changed, and do not step together")
            before = dict(_leaves(state_of(value), ()))
            with warnings.catch_warnings():
                # They step before their optimiser.
                warnings.simplefilter("ignore")
                for _ in range(counts.pop()):
                    for schedule in schedules.values():
                        schedule.step()
            after = dict(_leaves(state_of(value), ()))
            paths = {it for it in after if "lr" in it[-1] or _mark(after[it]) != _mark(before.get(it))}
            self._values[name], decided[name] = {it: after[it] for it in paths}, paths
            self._states |= {it: _copied(self._given[it].state_dict()) for it in schedules}
            say(f"`{name}` follows the new schedule, whose rate here is {after['param_groups', 0, 'lr']:g}")
        return decided

    def _dispute(self, name: str, path: Path, saved: Any, fresh: Any) -> None:
        text = f"training had taken {_name(name, path)} to {saved}, and the script now sets it to {fresh}"
        optimizer: Any = optimizer_of(self._given[name])
        if (
            type(saved) is not float
            or path[0] != "param_groups"
            or torch.is_tensor(_at(vars(optimizer), path))
        ):
            raise ValueError(text)
        self._values.setdefault(name, {})[path] = _Disputed(saved)
        self._disputes[name, path] = text

        def refuse(*_: object) -> None:
            if isinstance(_at(vars(optimizer), path), _Disputed):
                raise ValueError(
                    f"{text}. Undo that change, pass its scheduler to ddpl.resume, or set it inside the loop"
                )

        optimizer.register_step_pre_hook(refuse)

    def keep_what_the_script_has_set(self) -> None:
        for name, path in self._disputes:
            self._values[name][path] = _at(vars(optimizer_of(self._given[name])), path)

    def amend(self, name: str, state: Any) -> Any:
        if name in self._states:
            return _copied(self._states[name])
        for path, value in self._values.get(name, {}).items():
            _at(state, path[:-1])[path[-1]] = value
        return state


def _copied(state: Any) -> Any:
    """Without copying a scheduler through its own methods."""
    if type(state) is dict:
        return {key: _copied(it) for key, it in state.items()}
    return [*map(_copied, state)] if type(state) is list else copy.copy(state)


def _at(state: Any, path: Path) -> Any:
    for key in path:
        state = state[key]
    return state
