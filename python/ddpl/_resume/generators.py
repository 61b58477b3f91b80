"""Random generators: saving them, and keeping a data set's draws apart from the script's own."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .tensor_file import raw_bytes

Snapshot = dict[str, Any]
# For Python, NumPy and PyTorch.
Seeds = tuple[int, int, int]


def _numpy() -> Any:
    """Its module `random`, unless nothing has imported NumPy."""
    return getattr(sys.modules.get("numpy"), "random", None)


def classes() -> tuple[type, ...]:
    return (torch.Generator, random.Random, *((_numpy().Generator, _numpy().RandomState) if _numpy() else ()))


def is_generator(value: object) -> bool:
    return issubclass(type(value), classes()) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, torch.tensor(words, device="cpu"), gauss]
    if not hasattr(generator, "get_state"):
        return generator.bit_generator.state
    return (
        generator.get_state() if isinstance(generator, torch.Generator) else generator.get_state(legacy=False)
    )


def digest_of(generator: Any) -> int:
    state = state_of(generator)
    tensors = [it for it in (state if type(state) is list else [state]) if isinstance(it, torch.Tensor)]
    return zlib.crc32(raw_bytes(tensors[0]) if tensors else pickle.dumps(state))


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif not hasattr(generator, "get_state"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def made_from(kind: Any, state: Any, device: str) -> Any:
    if issubclass(kind, torch.Generator):
        made = kind(device)
    else:
        made = kind(getattr(_numpy(), state["bit_generator"])()) if isinstance(state, dict) else kind()
    set_state(made, state)
    return made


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
            set_state(generator, self._waiting.pop(name))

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
            set_state(known[name], snapshot[name])

    def branch(self, step: int) -> None:
        """For a rank that joins a run, and may have drawn from these in an earlier part of it."""
        for generator in self.all().values():
            if isinstance(generator, torch.Generator):
                generator.manual_seed((generator.initial_seed() + step * 0x9E3779B1) % 2**63)
                continue
            seed = (int(generator.random() * 2**32) + step) % 2**32
            if hasattr(generator, "seed"):
                generator.seed(seed)
            else:
                set_state(generator, type(generator.bit_generator)(seed).state)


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

    # How many such blocks the process is in.
    depth = 0

    def __init__(self) -> None:
        # Swapping NumPy's generator is many times faster than copying its state.
        self._spare = _numpy().MT19937(0) if hasattr(_numpy(), "set_bit_generator") else None

    def __enter__(self) -> None:
        IsolatedGenerators.depth += 1
        self._python, self._torch = random.getstate(), torch.default_generator.get_state()
        if self._spare:
            self._numpy = _numpy().get_bit_generator()
            _numpy().set_bit_generator(self._spare)
        else:
            self._numpy = _numpy() and _numpy().get_state()

    def __exit__(self, *_: object) -> None:
        IsolatedGenerators.depth -= 1
        random.setstate(self._python)
        torch.default_generator.set_state(self._torch)
        if self._numpy:
            (_numpy().set_bit_generator if self._spare else _numpy().set_state)(self._numpy)
