"""The worker's side: it sees the script's first updates, and leaves a plan."""

from __future__ import annotations

import ast
import functools
import json
import os
import sys
import weakref
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from .._channel import channel
from .._files import rank
from .._resume import holders, interpreter
from . import plan
from .loops import Loop
from .source import NotUnderstoodError, Source

# Enough to meet a generator that has one update for five of its critic's.
UPDATES = 12
_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer", "transformers.trainer")

_source_at = functools.cache(Source)


def _own_frames() -> list[FrameType]:
    """From the outermost."""
    frames = reversed(interpreter.stack(sys._getframe()))
    return [it for it in frames if holders.is_own(it.f_globals) and os.path.isfile(it.f_code.co_filename)]


def _source_of(frame: FrameType) -> Source:
    return _source_at(os.path.realpath(frame.f_code.co_filename))


def _loops_around(frames: list[FrameType]) -> list[Loop]:
    found = []
    for frame in frames:
        source, line = _source_of(frame), frame.f_lineno
        # The variables of its own function come first.
        variables = interpreter.read_locals(frame)
        variables |= {name: it for name, it in frame.f_globals.items() if name not in variables}
        for node in source.around(line):
            is_loop = isinstance(node, (ast.For, ast.While)) and source.scope_of(
                node.lineno
            ) is source.scope_of(line)
            if is_loop and node.body[0].lineno <= line <= node.body[-1].end_lineno:
                found.append(Loop(source, node, variables))
    # A comprehension has a frame of its own, in the same loops.
    return [it for at, it in enumerate(found) if it not in found[:at]]


class Watcher:
    def __init__(self, path: str) -> None:
        self._path, self._updates = Path(path), 0
        self._made_in: weakref.WeakKeyDictionary[Optimizer, list[Any]] = weakref.WeakKeyDictionary()
        self._stepped: list[Optimizer] = []
        self._trainings: list[plan.Training] = []
        self._lines: dict[Source, set[int]] = {}

    def note_optimizer(self, optimizer: Optimizer) -> None:
        self._made_in[optimizer] = [it.node for it in _loops_around(_own_frames())]

    def note_backward(self) -> None:
        """A script without an optimiser changes its weights by hand."""
        if not self._made_in:
            self.note_update(None)

    def note_update(self, optimizer: Optimizer | None, *_: object) -> None:
        try:
            self._plan_for(optimizer)
        except NotUnderstoodError as error:
            self._end({"refusal": str(error)})
        self._updates += 1
        if self._updates == UPDATES:
            self._end(None)

    def _plan_for(self, optimizer: Optimizer | None) -> None:
        if any(it.f_globals.get("__name__") in _TRAINERS for it in interpreter.stack(sys._getframe())):
            raise NotUnderstoodError(
                "this script's trainer needs no change. Start it with `ddpl run --auto-resume`, and check it"
                " with `ddpl verify --auto-resume`"
            )
        if channel.has_joined:
            raise NotUnderstoodError("this script uses ddpl already. Check it with `ddpl verify`")
        frames = _own_frames()
        loops = _loops_around(frames)
        if all(it.is_over_optimizers() for it in loops):
            # One step by itself may be a warm-up.
            if frames and not self._trainings:
                why = "this line trains, but in no loop of the script's own code"
                self._write({"refusal": str(_source_of(frames[-1]).refuse(frames[-1].f_lineno, why))})
            return
        for frame in frames:
            self._lines.setdefault(_source_of(frame), set()).add(frame.f_lineno)
        shared = 0
        if optimizer is not None:
            self._stepped += [optimizer] * (optimizer not in self._stepped)
            shared = sum(it.node in self._made_in.get(optimizer, ()) for it in loops)
        if (training := plan.training_of(loops, shared)) not in self._trainings:
            self._trainings.append(training)
            trainings = plan.merged(self._trainings)
            patches = plan.patched_files(trainings, self._stepped)
            texts = [{path: data.decode("latin-1") for path, data in it.items()} for it in patches]
            self._write({"patches": texts, "not_seen": plan.lines_not_seen(trainings, self._lines)})

    def _write(self, found: dict[str, Any]) -> None:
        if rank() == 0:
            self._path.write_text(json.dumps(found))

    def _end(self, found: dict[str, Any] | None) -> NoReturn:
        if found:
            self._write(found)
        # The script might catch an exception.
        os._exit(0)


def watch(path: str) -> None:
    watcher, plain = Watcher(path), Optimizer.__init__

    @functools.wraps(plain)
    def make(optimizer: Optimizer, *arguments: Any, **options: Any) -> None:
        plain(optimizer, *arguments, **options)
        watcher.note_optimizer(optimizer)

    @functools.wraps(plain_backward := torch.autograd.backward)
    def backward(*arguments: Any, **options: Any) -> None:
        plain_backward(*arguments, **options)
        watcher.note_backward()

    torch.autograd.backward = backward
    Optimizer.__init__ = make  # type: ignore[method-assign, assignment]
    register_optimizer_step_post_hook(watcher.note_update)
