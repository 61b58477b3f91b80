"""Random generators: saving them, and keeping a data set's draws apart from the script's own."""

from __future__ import annotations

import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

Snapshot = dict[str, Any]
# For Python, NumPy and PyTorch.
Seeds = tuple[int, int, int]


def _numpy() -> Any:
    """Its module `random`, unless nothing has imported NumPy."""
    return getattr(sys.modules.get("numpy"), "random", None)


def is_generator(value: object) -> bool:
    kinds = (_numpy().Generator, _numpy().RandomState) if _numpy() else ()
    return isinstance(value, (torch.Generator, random.Random, *kinds)) and not isinstance(
        value, random.SystemRandom
    )


def state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, torch.tensor(words, device="cpu"), gauss]
    if not hasattr(generator, "get_state"):
        return generator.bit_generator.state
    return (
        generator.get_state() if isinstance(generator, torch.Generator) else generator.get_state(legacy=False)
    )


def _restore(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif not hasattr(generator, "get_state"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class Generators:
    """The global ones, and others by name."""

    def __init__(self, named: Mapping[str, Any] | None = None, gpu: int | None = None) -> None:
        """`gpu` is the current one unless given."""
        self._named, self._gpu = dict(named or {}), gpu
        # Of those that were restored before they were known, such as a later loader's.
        self._waiting: Snapshot = {}

    def add(self, name: str, generator: Any) -> None:
        self._named[name] = generator
        if name in self._waiting:
            _restore(generator, self._waiting.pop(name))

    def all(self) -> dict[str, Any]:
        found = {"Python's": random, "PyTorch's": torch.default_generator}
        if _numpy():
            found["NumPy's"] = _numpy()
        if torch.cuda.is_initialized():
            gpu = torch.cuda.current_device() if self._gpu is None else self._gpu
            found["CUDA's"] = torch.cuda.default_generators[gpu]
        return {**found, **self._named}

    def snapshot(self) -> Snapshot:
        return self._waiting | {name: state_of(generator) for name, generator in self.all().items()}

    def restore(self, snapshot: Snapshot) -> None:
        if "CUDA's" in snapshot and torch.cuda.is_available():
            torch.cuda.init()
        known = self.all()
        self._waiting = {name: state for name, state in snapshot.items() if name not in known}
        for name in known.keys() & snapshot.keys():
            _restore(known[name], snapshot[name])


def draw_seeds() -> Seeds:
    """One from each global generator, so that ranks which were seeded alike stay alike."""
    of_numpy = int(_numpy().randint(2**31)) if _numpy() else 0
    return random.getrandbits(32), of_numpy, int(torch.randint(2**32, (), device="cpu"))


def seed(seeds: Seeds, index: int) -> None:
    python, numpy, pytorch = ((each + index * 0x9E3779B1) % 2**32 for each in seeds)
    random.seed(python)
    torch.default_generator.manual_seed(pytorch)
    if _numpy():
        _numpy().seed(numpy)


class IsolatedGenerators:
    """Inside this block, draws from the global generators on the CPU leave no trace."""

    def __init__(self) -> None:
        # Swapping NumPy's generator is many times faster than copying its state.
        self._spare = _numpy().MT19937(0) if hasattr(_numpy(), "set_bit_generator") else None

    def __enter__(self) -> None:
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        if self._spare:
            self._numpy = _numpy().get_bit_generator()
            _numpy().set_bit_generator(self._spare)
        else:
            self._numpy = _numpy() and _numpy().get_state()

    def __exit__(self, *_: object) -> None:
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        if self._numpy:
            (_numpy().set_bit_generator if self._spare else _numpy().set_state)(self._numpy)
