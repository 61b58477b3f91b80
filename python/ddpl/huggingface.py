"""Saves a Hugging Face `Trainer` whenever ddpl asks, and logs its metrics.

trainer = Trainer(..., callbacks=[ddpl.huggingface.Callback()])
trainer.train(resume_from_checkpoint=ddpl.huggingface.newest(args.output_dir))
"""

from __future__ import annotations

import functools
import os
import re
import sys
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

import ddpl
from ddpl import _names
from ddpl._channel import channel
from ddpl._resume.interpreter import stack
from ddpl._trainers.hugging_face import INCOMPLETE, Training
from ddpl._trainers.turns import Turn

__all__ = ["Callback", "newest"]

if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 46):
    raise SystemExit(
        f"ddpl's callback needs Transformers 4.46 or later, and this is {transformers.__version__}."
    )


def _own_checkpoints(output_dir: str | os.PathLike[str]) -> ddpl.Checkpoints:
    """The Trainer neither rotates nor uploads what has that name."""
    return ddpl.Checkpoints(Path(output_dir, "_ddpl"), suffix="")


def newest(output_dir: str | os.PathLike[str]) -> str | None:
    """For `resume_from_checkpoint`: ddpl's newest checkpoint, or else the Trainer's newest whole one."""
    if own := _own_checkpoints(output_dir).newest():
        return str(own)
    found = filter(
        None, (re.fullmatch("checkpoint-([0-9]+)", name) for name in _names.listed(Path(output_dir)))
    )
    for name in sorted(found, key=lambda name: int(name[1]), reverse=True):
        path = Path(output_dir, name[0])
        # Unlike a look for a name, a listing is not answered from this node's cache.
        files = _names.listed(path) if _names.exists(path) and path.is_dir() else []
        if "trainer_state.json" in files and INCOMPLETE not in files:
            return str(path)
    return None


class Callback(TrainerCallback):
    # `--auto-resume` gives it one.
    _turn: Turn | None = None
    _training: Training | None = None
    _is_evaluating = False

    def on_init_end(self, *_: Any, **__: Any) -> None:
        channel.join_saves()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if not self._is_evaluating:
            self._is_evaluating = True
            channel.tell({"type": "phase", "name": "evaluation"})

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = False
        channel.tell({"type": "phase", "name": None})

    on_predict = on_evaluate

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, **more: Any) -> None:
        values = {name: it for name, it in (more.get("logs") or {}).items() if isinstance(it, (int, float))}
        if not (self._training and self._training.is_over):
            ddpl.log(state.global_step, values)


def _with_saves(train: Any) -> Any:
    """A callback is not given its Trainer, and can neither place its loader nor save by itself."""

    @functools.wraps(train)
    def wrapper(trainer: Trainer, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        plain = functools.partial(train, trainer, resume_from_checkpoint, *more, **options)
        callback = next((it for it in trainer.callback_handler.callbacks if isinstance(it, Callback)), None)
        if callback is None or (callback._training and trainer.is_in_train):
            return plain()
        turn = callback._turn or Turn(_own_checkpoints(trainer.args.output_dir or "."))
        callback._training = Training(trainer, turn, resume_from_checkpoint, stack(sys._getframe(1)))
        try:
            return callback._training.run(plain)
        finally:
            callback._training = None

    return wrapper


Trainer.train = _with_saves(Trainer.train)  # type: ignore[method-assign]
