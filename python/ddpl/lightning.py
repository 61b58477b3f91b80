"""Saves a Lightning `Trainer` whenever ddpl asks, and logs its metrics.

saver = ddpl.lightning.Callback()
Trainer(callbacks=[saver]).fit(model, ckpt_path=saver.newest())
"""

from __future__ import annotations

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ddpl
from ddpl import _kept, _trainers
from ddpl._channel import channel
from ddpl._resume.encoding import decode
from ddpl._resume.ranks import Ranks
from ddpl._resume.settings import Settings, firsts_of
from ddpl._signals import survive
from ddpl._trainers.lightning_fit import Fit
from ddpl._trainers.reports import Reports, fix_the_order_of_sums, keep_the_global_batch
from ddpl._trainers.script_state import gather, of_rank
from ddpl._trainers.turns import Turn
from ddpl._trial import trial

# The two distributions of Lightning do not accept each other's callbacks.
_USUAL = (
    "pytorch_lightning"
    if {*sys.modules} & {"pytorch_lightning", "lightning"} == {"pytorch_lightning"}
    else ""
)
if not TYPE_CHECKING and (_trainers.lightning_in_use or _USUAL) == "pytorch_lightning":
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["Callback"]

_VERSION: str = vars(pl)["__version__"]
if tuple(map(int, _VERSION.split(".")[:2])) < (2, 1):
    raise SystemExit(f"ddpl's callback needs Lightning 2.1 or later, and this is {_VERSION}.")

_FORMAT = 2
_STATES = ("optimizer_states", "lr_schedulers")


def _with_settings(trainer: pl.Trainer) -> dict[str, Any]:
    """Named after their states in a checkpoint."""
    groups: list[list[Any]] = [trainer.optimizers, [it.scheduler for it in trainer.lr_scheduler_configs]]
    return {f"{kind}.{at}": it for kind, group in zip(_STATES, groups) for at, it in enumerate(group)}


def _own_part(state: dict[str, Any], rank: int, ranks: int) -> tuple[dict[str, Any] | None, int]:
    """This rank's part of the callback's state, and how many ranks have saved."""
    if state["format"] > _FORMAT:
        raise RuntimeError("that checkpoint was written by a newer ddpl; upgrade ddpl")
    if state["format"] == _FORMAT:
        return of_rank(state, rank), len(state["ranks"])
    positions = decode(state["positions"], lambda node: state["tensors"][node["tensor"]].cpu())
    if len(positions) != ranks:
        return None, ranks
    return {"loaders": [positions[rank]], "generators": positions[rank]["now"]}, ranks


class Callback(pl.Callback):
    def __init__(self, directory: str | os.PathLike[str] | None = None, *, keep: int = 3) -> None:
        self._turn = Turn(ddpl.Checkpoints(directory, suffix=".ckpt", keep=keep))
        self._fit: Fit | None = None
        self._saving: dict[str, Any] = {}
        # The checkpoint that is being loaded, until the optimisers are there too.
        self._loading: dict[str, Any] | None = None
        # The metrics that come from a validation, which Lightning keeps among those of the steps.
        self._validated: set[str] = set()

    def newest(self) -> Path | None:
        """For `Trainer.fit(ckpt_path=...)`."""
        return self._turn.checkpoints.newest()

    def state_dict(self) -> dict[str, Any]:
        return self._saving

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            channel.join_saves()
            self._ranks, self._wanted_accumulation = Ranks(), trainer.accumulate_grad_batches

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._firsts = {name: firsts_of(it) for name, it in _with_settings(trainer).items()}
        self._fit, self._logged_step = Fit(trainer, pl_module, self, self._ranks), 0
        self._take_checkpoint(trainer)

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and self.state_key in checkpoint.get("callbacks", {}):
            self._loading = checkpoint
            self._keep_the_directories_of_the_best(trainer, checkpoint["callbacks"])
            # Some strategies load after they have made the optimisers.
            if self._fit:
                self._take_checkpoint(trainer)

    def _keep_the_directories_of_the_best(self, trainer: pl.Trainer, states: dict[str, Any]) -> None:
        """A logger has a new version at each start, and `ModelCheckpoint` would forget its best there."""
        for callback in trainer.checkpoint_callbacks:
            old, new = states.get(callback.state_key, {}).get("dirpath"), getattr(callback, "dirpath", None)
            if (
                old
                and new
                and Path(old).parts[:-2] == Path(new).parts[:-2]
                and Path(old).name == "checkpoints"
            ):
                vars(callback)["dirpath"] = old

    def _take_checkpoint(self, trainer: pl.Trainer) -> None:
        """It may amend the checkpoint, before Lightning loads the loops and the optimisers from it."""
        checkpoint, self._loading = self._loading, None
        if checkpoint is None or self._fit is None:
            return
        state = checkpoint["callbacks"][self.state_key]
        own, ranks_before = _own_part(state, trainer.global_rank, trainer.world_size)
        if own:
            self._fit.go_on_from(own, ranks_before)
            self._validated = own.get("validated", set())
        if "batch" in state:
            self._keep_the_global_batch(trainer, checkpoint, state["batch"])
        if _kept.parents_step(ddpl.run_dir()) == self._turn.steps_before + checkpoint["global_step"]:
            self._take_new_settings(trainer, checkpoint, (own or {}).get("firsts"))

    def _keep_the_global_batch(
        self, trainer: pl.Trainer, checkpoint: dict[str, Any], saved: dict[str, int]
    ) -> None:
        accumulation = keep_the_global_batch(
            self._wanted_accumulation, saved, trainer.world_size, self._ranks.say
        )
        if trainer.lightning_module.automatic_optimization:
            trainer.accumulate_grad_batches = accumulation
        done = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
        done.update({name: count * saved["ranks"] // trainer.world_size for name, count in done.items()})

    def _take_new_settings(self, trainer: pl.Trainer, checkpoint: dict[str, Any], firsts: Any) -> None:
        if firsts is None:
            self._ranks.say("that checkpoint is from an older ddpl, so its rates and schedules stay")
            return
        if not trainer.strategy.lightning_restore_optimizer:
            if firsts != self._firsts:
                strategy = type(trainer.strategy).__name__
                self._ranks.say(
                    f"--from cannot give {strategy} new rates or schedules, since it loads the old ones."
                    " Start a new training from that checkpoint's weights"
                )
                raise SystemExit(2)
            return
        given = _with_settings(trainer)
        places = {
            f"{kind}.{at}": (kind, at) for kind in _STATES for at in range(len(checkpoint.get(kind, ())))
        }
        notes = {name: {"firsts": firsts.get(name, {}) if name in places else {}} for name in given}
        saved = {name: checkpoint[kind][at] for name, (kind, at) in places.items()}
        settings = Settings(given, notes, saved.__getitem__, self._ranks.say)
        for name, (kind, at) in places.items():
            checkpoint[kind][at] = settings.amend(name, saved[name])

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._take_over_term(trainer)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._take_over_term(trainer)
        fix_the_order_of_sums(trainer.strategy.model, self._ranks)
        for logger in trainer.loggers:
            # It writes each start's rows to a new version.
            if trial and isinstance(logger, pl.loggers.CSVLogger):
                trial.leave_out(Path(logger.log_dir, "metrics.csv"))
        total = trainer.max_steps if trainer.max_steps > 0 else None
        self._reports = Reports(pl_module, trainer.optimizers, trainer.global_step, total)

    def _take_over_term(self, trainer: pl.Trainer) -> None:
        """On TERM, Lightning's own handler ends the training without a save."""
        if channel.join_saves():
            survive(signal.SIGTERM, replace_handlers=True)
            trainer._signal_connector.received_sigterm = False

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        step, every = trainer.global_step, getattr(trainer, "log_every_n_steps", 0)
        # While gradients accumulate, the step stands still.
        if every and step % every == 0 and step > max(self._logged_step, self._reports.last):
            self._logged_step = step
            # Reading the metrics may reduce them across ranks, so every rank does.
            metrics = trainer.callback_metrics.items()
            if values := {name: it for name, it in metrics if name not in self._validated}:
                ddpl.log(step, values)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        channel.tell({"type": "phase", "name": "evaluation"})
        self._before_validation = dict(trainer._logger_connector._callback_metrics)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        channel.tell({"type": "phase", "name": None})
        metrics = trainer.callback_metrics.items()
        values = {name: it for name, it in metrics if it is not self._before_validation.get(name)}
        self._validated |= values.keys()
        if values and not trainer.sanity_checking:
            ddpl.log(trainer.global_step, values)

    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._turn.last_step = trainer.global_step
        if self._fit:
            # If the training had ended, no loop has run.
            self._fit.restore()
        self._leave()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._leave()

    def _leave(self) -> None:
        if self._fit:
            self._fit.wrappers.close()
        self._fit = None

    def _report(self, trainer: pl.Trainer, *, is_inside: bool, is_last: bool) -> None:
        self._reports.report(trainer.global_step, lambda: self._save(trainer, is_inside), is_last=is_last)

    def _save_the_end(self, trainer: pl.Trainer) -> None:
        """A job may yet be requeued during what follows the training."""
        if channel.join_saves():
            self._save(trainer, is_inside=False)

    def _save(self, trainer: pl.Trainer, is_inside: bool) -> None:
        """Every rank takes part. One writes a file, or all fill a directory."""
        assert self._fit
        step = self._turn.step_of_job(trainer.global_step)
        self._reports.check.require_finite(trainer.global_step, self._ranks)
        own = self._fit.collect(is_inside=is_inside) | {"firsts": self._firsts, "validated": self._validated}
        batch = {"accumulation": trainer.accumulate_grad_batches, "wanted": self._wanted_accumulation}
        self._saving = gather(own, self._ranks) | {
            "format": _FORMAT,
            "batch": batch | {"ranks": trainer.world_size},
        }
        try:
            if not trainer.is_global_zero:
                return trainer.save_checkpoint(trainer.strategy.broadcast(""), weights_only=False)
            with self._turn.checkpoints.write(step, alone=True) as path:
                trainer.save_checkpoint(trainer.strategy.broadcast(str(path)), weights_only=False)
                if isinstance(writer := trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO):
                    # It waits for the file. Older ones would not start their thread again.
                    writer.teardown()
                    writer._executor = ThreadPoolExecutor(1)
        finally:
            self._saving = {}
