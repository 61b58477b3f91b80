"""Saves a Hugging Face `Trainer` whenever ddpl asks, and logs its metrics.

trainer = Trainer(..., callbacks=[ddpl.huggingface.Callback()])
trainer.train(resume_from_checkpoint=ddpl.huggingface.newest(args.output_dir))
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import ddpl
from ddpl import _kept, _names
from ddpl._channel import channel
from ddpl._files import link_or_copy
from ddpl._resume.divergence import ModelCheck

__all__ = ["Callback", "newest"]

# The Trainer's own name for the mark on a checkpoint that is being written.
INCOMPLETE = "checkpoint-is-incomplete.txt"


def newest(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest whole checkpoint, for `Trainer.train(resume_from_checkpoint=...)`."""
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


def _mark(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or ".", f"checkpoint-{state.global_step}", INCOMPLETE)


class Callback(TrainerCallback):
    _has_put_off = False
    _is_evaluating = False
    _reports_after_evaluation = False

    def on_init_end(self, *_: Any, **__: Any) -> None:
        if channel.join_saves() and _kept.parents_step(ddpl.run_dir()) is not None:
            print(
                "ddpl: --from cannot give a Trainer new settings, since it loads the old ones. Start a new"
                " training from that checkpoint's weights, with from_pretrained",
                file=sys.stderr,
            )
            raise SystemExit(2)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **more: Any) -> None:
        self._check = ModelCheck(more["model"], [more["optimizer"]])
        ddpl.begin(state.global_step, state.max_steps or None)
        # The Trainer removes old checkpoints before all ranks have finished the new one.
        if args.save_total_limit == 1:
            args.save_total_limit = 2

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Under this strategy an evaluation overrules the wish to save, so the next step asks instead.
        is_overruled = args.save_strategy == "best" and control.should_evaluate
        self._has_put_off = is_overruled and not self._has_put_off
        # A score counts for the next step that is reported.
        ends_an_epoch = args.eval_strategy == "epoch" and float(state.epoch or 0).is_integer()
        is_scored = bool(_kept.BEST) and args.save_strategy != "best"
        self._reports_after_evaluation = is_scored and (control.should_evaluate or ends_an_epoch)
        is_put_off = self._has_put_off or self._reports_after_evaluation
        if not is_put_off and ddpl.checkpoint_due(state.global_step):
            control.should_save = True
            control.should_evaluate = control.should_evaluate and not is_overruled
        self.on_epoch_end(args, state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if control.should_save:
            self._check.require_finite(state.global_step)
        if control.should_save and args.should_save:
            _names.make_directories(_mark(args, state).parent)
            _mark(args, state).touch()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if not self._is_evaluating:
            self._is_evaluating = True
            channel.tell({"type": "phase", "name": "evaluation"})

    def on_predict(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = False
        channel.tell({"type": "phase", "name": None})

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        self.on_predict()
        # Each of several data sets has an evaluation of its own.
        if self._reports_after_evaluation and _kept.BEST in (more.get("metrics") or {}):
            self._reports_after_evaluation = False
            if ddpl.checkpoint_due(state.global_step):
                control.should_save = True
                self.on_epoch_end(args, state, control)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        # Each rank writes its own random state.
        if dist.is_available() and dist.is_initialized():
            dist.barrier()
        if args.should_save:
            _mark(args, state).unlink(missing_ok=True)
            if _kept.IS_ASKED:
                # The Trainer would rotate it out, and ddpl's commands look in the run directory.
                with ddpl.Checkpoints(suffix="").write(
                    state.global_step + channel.offset, alone=True
                ) as path:
                    shutil.copytree(_mark(args, state).parent, path, copy_function=link_or_copy)
        ddpl.checkpoint_done(state.global_step)

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: Any, **more: Any) -> None:
        values = more.get("logs") or {}
        ddpl.log(
            state.global_step,
            {name: value for name, value in values.items() if isinstance(value, (int, float))},
        )
