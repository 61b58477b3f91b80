"""Saves a Lightning `Trainer` whenever ddpl asks, and logs its metrics.

saver = ddpl.lightning.Callback()
Trainer(callbacks=[saver]).fit(model, ckpt_path=saver.newest())
"""

from __future__ import annotations

import copy
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

import ddpl
from ddpl import _kept
from ddpl._channel import channel
from ddpl._resume import passes
from ddpl._resume.divergence import ModelCheck
from ddpl._resume.encoding import Encoder, decode
from ddpl._resume.generators import Generators
from ddpl._resume.settings import Settings, firsts_of
from ddpl._signals import survive

# The two distributions of Lightning do not accept each other's callbacks.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    import pytorch_lightning as pl
else:
    import lightning.pytorch as pl

__all__ = ["Callback"]

_VERSION: str = vars(pl)["__version__"]
if tuple(map(int, _VERSION.split(".")[:2])) < (2, 1):
    raise SystemExit(f"ddpl's callback needs Lightning 2.1 or later, and this is {_VERSION}.")


_STATES = ("optimizer_states", "lr_schedulers")
# Any other may have a way of its own to go on in the middle of an epoch.
_STOCK_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.DistributedSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
)


def _is_ordinary(loader: Any) -> bool:
    if not isinstance(loader, data.DataLoader) or passes.has_state(loader):
        return False
    is_batched = type(loader.batch_sampler) is data.BatchSampler
    sampler = loader.batch_sampler.sampler if is_batched else loader.sampler  # type: ignore[union-attr]
    return (is_batched or loader.batch_sampler is None) and type(sampler) in _STOCK_SAMPLERS


def _with_settings(trainer: pl.Trainer) -> dict[str, Any]:
    """Named after their states in a checkpoint."""
    groups: list[list[Any]] = [trainer.optimizers, [it.scheduler for it in trainer.lr_scheduler_configs]]
    return {f"{kind}.{at}": it for kind, group in zip(_STATES, groups) for at, it in enumerate(group)}


class _Resuming:
    """A training loader that knows its position."""

    def __init__(self, loader: Any, trainer: pl.Trainer, saved: list[dict[str, Any]]) -> None:
        self._loader, self._trainer, self._saved = loader, trainer, saved
        self._generators = Generators(passes.generators_of(loader))
        self._pass: passes.Pass | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        """Lightning calls this early and more than once, so nothing happens before the first batch."""
        trainer, position = self._trainer, None
        saved = self._saved[trainer.global_rank] if len(self._saved) == trainer.world_size else None
        self._saved.clear()
        if (
            saved
            and saved["epoch"] == trainer.current_epoch
            and trainer.fit_loop.epoch_loop.batch_progress.current.ready
        ):
            position = saved["loader"]
            self._generators.restore(saved["start"])
        elif saved:
            self._generators.restore(saved["now"])
        self._epoch, self._start = trainer.current_epoch, self._generators.snapshot()
        self._pass = passes.open_pass(self._loader, trainer.global_rank, trainer.world_size, print, position)
        if saved and position:
            self._generators.restore(saved["now"])
        # This closes the pass too, if Lightning drops the generator.
        yield from self._pass

    def position(self) -> dict[str, Any] | None:
        if self._pass is None:
            return None
        return {
            "epoch": self._epoch,
            "loader": self._pass.position(),
            "start": self._start,
            "now": self._generators.snapshot(),
        }


class Callback(pl.Callback):
    def __init__(self, directory: str | os.PathLike[str] | None = None, *, keep: int = 3) -> None:
        self._checkpoints = ddpl.Checkpoints(directory, suffix=".ckpt", keep=keep)
        self._reported = 0
        self._has_put_off = self._has_told_of_late_best = False
        self._loader: _Resuming | None = None
        # For each rank: what was loaded, and what is being saved.
        self._loaded: list[dict[str, Any]] = []
        self._saving: list[Any] | None = None
        # What the script has given its optimisers and schedulers, now and in the run that saved.
        self._firsts: dict[str, Any] = {}
        self._parents: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """As JSON and tensors, which `torch.load` takes with `weights_only`."""
        if self._saving is None:
            return {}
        encoder = Encoder()
        positions = encoder.encode(self._saving, "positions")
        firsts = encoder.encode(self._firsts, "firsts")
        return {"format": 1, "positions": positions, "tensors": encoder.tensors, "firsts": firsts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded[:] = decode(state["positions"], lambda node: state["tensors"][node["tensor"]].cpu())

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if channel.join_saves() and _kept.parents_step(ddpl.run_dir()) == checkpoint.get("global_step"):
            self._parents = checkpoint
            # Some strategies load after they have made the optimisers.
            if self._firsts:
                self._take_new_settings(trainer)

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._firsts = {name: firsts_of(it) for name, it in _with_settings(trainer).items()}
        self._take_new_settings(trainer)

    def _take_new_settings(self, trainer: pl.Trainer) -> None:
        """In a branch, amends the checkpoint before Lightning loads it over them."""
        checkpoint, self._parents = self._parents, None
        if checkpoint is None:
            return
        own = checkpoint.get("callbacks", {}).get(self.state_key, {})
        if "firsts" not in own:
            trainer.print("ddpl: that checkpoint is from an older ddpl, so its rates and schedules stay")
            return
        given, firsts = _with_settings(trainer), decode(own["firsts"], own["tensors"].get)
        places = {f"{kind}.{at}": (kind, at) for kind in _STATES for at in range(len(checkpoint[kind]))}
        notes = {name: {"firsts": firsts.get(name, {})} for name in given}
        saved = {name: checkpoint[kind][at] for name, (kind, at) in places.items()}
        settings = Settings(given, notes, saved.__getitem__, lambda text: trainer.print(f"ddpl: {text}"))
        for name, (kind, at) in places.items():
            checkpoint[kind][at] = settings.amend(name, saved[name])

    def _take_over_loader(self, trainer: pl.Trainer) -> None:
        combined, fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
        if combined is None or fetcher is None or fetcher.combined_loader is not combined:
            return
        if len(combined.flattened) == 1 and _is_ordinary(combined.flattened[0]):
            # Only the fetcher gets it, so `trainer.train_dataloader` stays the script's own.
            self._loader, ours = _Resuming(combined.flattened[0], trainer, self._loaded), copy.copy(combined)
            ours.flattened = [self._loader]
            fetcher.setup(ours)
            iter(fetcher)

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Lightning may have made the loader again."""
        self._take_over_loader(trainer)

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
        self._take_over_loader(trainer)
        self._check = ModelCheck(pl_module, trainer.optimizers)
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
        # After a save at an epoch's last batch, Lightning would resume past that epoch's validation.
        self._has_put_off = self._loader is not None and trainer.is_last_batch
        if not self._has_put_off:
            self._report(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._has_put_off:
            self._has_put_off = False
            self._report(trainer)

    def _report(self, trainer: pl.Trainer) -> None:
        if ddpl.checkpoint_due(trainer.global_step):
            self._save(trainer)
            ddpl.checkpoint_done(trainer.global_step)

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
            if channel.has_unreported_score and not self._has_put_off and not self._has_told_of_late_best:
                self._has_told_of_late_best = True
                trainer.print(
                    "ddpl: after a validation inside an epoch, the best checkpoint is one step later"
                )

    def _log(self, trainer: pl.Trainer) -> None:
        # Reading the metrics may reduce them across ranks, so every rank does.
        if metrics := trainer.callback_metrics:
            ddpl.log(trainer.global_step, metrics)

    def _save(self, trainer: pl.Trainer) -> None:
        """Every rank takes part. One writes a file, or all fill a directory."""
        self._check.require_finite(trainer.global_step)
        own = self._loader.position() if self._loader is not None else None
        positions = [own] * trainer.world_size
        if trainer.world_size > 1 and self._loader is not None:
            torch.distributed.all_gather_object(positions, own)
        self._saving = positions if own else []
        if trainer.is_global_zero:
            with self._checkpoints.write(trainer.global_step, alone=True) as path:
                trainer.save_checkpoint(trainer.strategy.broadcast(str(path)), weights_only=False)
                if isinstance(writer := trainer.strategy.checkpoint_io, pl.plugins.AsyncCheckpointIO):
                    # It waits for the file. Older ones would not start their thread again.
                    writer.teardown()
                    writer._executor = ThreadPoolExecutor(1)
        else:
            trainer.save_checkpoint(trainer.strategy.broadcast(""), weights_only=False)
        self._saving = None
