"""Saves a Lightning `Trainer` whenever ddpl asks, and logs its metrics.

saver = ddpl.lightning.Callback()
Trainer(callbacks=[saver]).fit(model, ckpt_path=saver.newest())
"""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ddpl
from ddpl._channel import channel
from ddpl._signals import survive

# The two distributions of Lightning do not accept each other's callbacks.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["Callback"]


class Callback(pl.Callback):
    def __init__(self, directory: str | os.PathLike[str] | None = None, *, keep: int = 3) -> None:
        self._checkpoints = ddpl.Checkpoints(directory, suffix=".ckpt", keep=keep)
        self._reported = 0

    def newest(self) -> Path | None:
        """For `Trainer.fit(ckpt_path=...)`."""
        return self._checkpoints.newest()

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            channel.join_saves()
            # The others must have finished a step before it is saved.
            others = [callback for callback in trainer.callbacks if callback is not self]  # type: ignore[attr-defined]
            trainer.callbacks = [*others, self]  # type: ignore[attr-defined]

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._take_over_term(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._take_over_term(trainer)
        self._reported = trainer.global_step
        ddpl.begin(trainer.global_step, trainer.max_steps if trainer.max_steps > 0 else None)

    def _take_over_term(self, trainer: pl.Trainer) -> None:
        """On TERM, Lightning's own handler ends the training without a save."""
        if channel.join_saves():
            survive(signal.SIGTERM, replace_handlers=True)
            trainer._signal_connector.received_sigterm = False

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        step = trainer.global_step
        # While gradients accumulate, the step stands still.
        if step == self._reported:
            return
        self._reported = step
        every = getattr(trainer, "log_every_n_steps", 0)
        if every and step % every == 0:
            self._log(trainer)
        if ddpl.checkpoint_due(step):
            self._save(trainer)
            ddpl.checkpoint_done(step)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """A job may yet be requeued during what follows the training."""
        if channel.join_saves():
            self._save(trainer)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        channel.tell({"type": "phase", "name": "evaluation"})

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        channel.tell({"type": "phase", "name": None})
        if not trainer.sanity_checking:
            self._log(trainer)

    def _log(self, trainer: pl.Trainer) -> None:
        # Reading the metrics may reduce them across ranks, so every rank does.
        if metrics := trainer.callback_metrics:
            ddpl.log(trainer.global_step, metrics)

    def _save(self, trainer: pl.Trainer) -> None:
        """Every rank takes part, and one writes."""
        if trainer.is_global_zero:
            with self._checkpoints.write(trainer.global_step) as path:
                trainer.save_checkpoint(trainer.strategy.broadcast(str(path)), weights_only=False)
        else:
            trainer.save_checkpoint(trainer.strategy.broadcast(""), weights_only=False)
