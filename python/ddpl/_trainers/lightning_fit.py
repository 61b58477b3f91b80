"""One call of Lightning's `fit`, which saves between its loops' rounds and goes on from just there.

At a round's end every hook has run, the validation and the schedulers too. Lightning's own idea of a
restart would run some of them again and skip others, so its loops are not told that this is one.
"""

from __future__ import annotations

import contextlib
import copy
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data

from .._resume import interpreter, passes
from .._resume.ranks import Ranks
from .collators import Collators, Use
from .loaders import ResumingLoader
from .script_state import ScriptState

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
    if isinstance(loader.dataset, data.IterableDataset):
        return not passes.has_state(loader.dataset)
    is_batched = type(loader.batch_sampler) is data.BatchSampler
    sampler = loader.batch_sampler.sampler if is_batched else loader.sampler  # type: ignore[union-attr]
    # Lightning deals out a sampler's indices among the ranks with a subclass of this one.
    if isinstance(sampler, data.DistributedSampler) and hasattr(sampler.dataset, "_sampler"):
        sampler = sampler.dataset._sampler
    return (is_batched or loader.batch_sampler is None) and type(sampler) in _STOCK_SAMPLERS


@contextlib.contextmanager
def _around(owner: Any, name: str, wrapper: Callable[[Callable[[], Any]], Any]) -> Iterator[None]:
    plain = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(lambda: plain(*arguments)))
    try:
        yield
    finally:
        delattr(owner, name)


class Fit:
    def __init__(self, trainer: Any, model: Any, callback: Any, ranks: Ranks) -> None:
        """`callback` is told of the end of each step, epoch and fit."""
        self._trainer, self._callback, self._ranks = trainer, callback, ranks
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._loaders: list[Any] = []
        # Lightning's holder of the loaders that the script's state knows of.
        self._combined: Any = None
        self._saved: Any = None
        self._is_new_rank = self._is_restored = False
        # Of the values that are averaged over an epoch, as far as it had got.
        self._sums: dict[str, Any] = {}
        callbacks = {f"callbacks[{at}]": it for at, it in enumerate(trainer.callbacks) if it is not callback}
        optimizers = {f"optimizers[{at}]": it for at, it in enumerate(trainer.optimizers)}
        others = callbacks | optimizers | {"datamodule": trainer.datamodule}
        schedulers = [it.scheduler for it in trainer.lr_scheduler_configs]
        the_trainers = [trainer, callback, trainer.strategy, *trainer.loggers, *schedulers]
        loops = {"train_dataloaders": self._fit_loop, "val_dataloaders": self._epoch_loop.val_loop}
        loaders = {name: it._data_source.instance for name, it in loops.items()}
        frames = interpreter.stack(sys._getframe(1))
        self._script = ScriptState({"model": model}, others, loaders, the_trainers, frames, ranks)
        self.wrappers = contextlib.ExitStack()
        for place in [
            (self._fit_loop, "on_advance_start", self._begin_epoch),
            (self._epoch_loop, "on_run_start", self._open_loaders),
            (self._epoch_loop, "on_advance_end", self._end_batch),
            (self._fit_loop, "on_advance_end", self._end_epoch),
            (self._fit_loop, "on_run_end", self._end),
        ]:
            self.wrappers.enter_context(_around(*place))
        self.wrappers.enter_context(Collators(self._use_of, self._script, ranks).watching())

    def _use_of(self, loader: Any) -> Use:
        training, validation = (it._combined_loader for it in (self._fit_loop, self._epoch_loop.val_loop))
        if self._is_trial_of_a_tuner():
            return Use.OTHER
        if training is not None and any(it is loader for it in training.flattened):
            is_sized = all(passes.length_of(it) is not None for it in training.flattened)
            return Use.TRAINING if is_sized else Use.TRAINING_AHEAD
        is_validation = validation is not None and any(it is loader for it in validation.flattened)
        return Use.VALIDATION if is_validation else Use.OTHER

    def _take_new_loaders(self) -> None:
        """The hook `train_dataloader` runs after the start, and may run again before an epoch."""
        if (combined := self._fit_loop._combined_loader) is not self._combined:
            self._combined = combined
            parts = {
                f"train_dataloader[{at}].{name}": getattr(loader, name, None)
                for at, loader in enumerate(combined.flattened if combined is not None else ())
                for name in ("collate_fn", "dataset")
            }
            self._script.take_late(parts)

    def _is_trial_of_a_tuner(self) -> bool:
        return self._callback not in self._trainer.callbacks

    def go_on_from(self, saved: dict[str, Any], ranks_before: int) -> None:
        self._saved, self._is_new_rank = saved, self._ranks.rank >= ranks_before
        self._trainer.num_sanity_val_steps = 0
        self._trainer.should_stop = saved.get("should_stop", False)

    def restore(self, *, is_final: bool = True) -> None:
        """After the script's hooks for the start, which may set what training has changed since."""
        self._take_new_loaders()
        if self._saved and not self._is_restored:
            self._is_restored, step = is_final, self._trainer.global_step
            self._script.restore(self._saved, is_new_rank=self._is_new_rank, step=step, is_final=is_final)
            device = self._trainer.strategy.root_device
            metrics = {name: it.to(device) for name, it in self._saved.get("metrics", {}).items()}
            self._trainer.callback_metrics.update(metrics)
            self._sums = self._saved.get("sums", {})

    def _leave_the_restart(self) -> None:
        """The first format's saves are from inside a round, which Lightning must finish."""
        if "is_inside" in self._saved:
            self._epoch_loop.restarting = self._fit_loop._restarting = False
            self._epoch_loop._batches_that_stepped = self._saved["batches_that_stepped"]

    def _begin_epoch(self, plain: Callable[[], Any]) -> None:
        if self._is_trial_of_a_tuner():
            return plain()  # type: ignore[no-any-return]
        passes.isolate_loaders(interpreter.instances_of(data.DataLoader) if not self._loaders else ())
        if self._saved and "loaded_in_epoch" in self._saved:
            self._fit_loop._last_train_dl_reload_epoch = self._saved["loaded_in_epoch"]
        if self._saved and not self._saved.get("is_inside", True):
            self._leave_the_restart()
            self.restore()
        plain()
        return self.restore(is_final=False)

    def _open_loaders(self, plain: Callable[[], Any]) -> None:
        if self._is_trial_of_a_tuner():
            return plain()  # type: ignore[no-any-return]
        combined, fetcher = self._fit_loop._combined_loader, self._fit_loop._data_fetcher
        if fetcher.combined_loader is combined:
            self._take_over(combined, fetcher)
        ours = [it for it in self._loaders if isinstance(it, ResumingLoader)]
        for loader in ours:
            loader.is_empty = True
        plain()
        for loader in ours:
            loader.is_empty = False
        done = self._epoch_loop.batch_progress.current.ready
        if self._saved:
            self._place_loaders(is_inside=done > 0)
            self._leave_the_restart()
        if ours:
            iter(fetcher)
            fetcher.fetched += done
        if self._saved:
            if ahead := self._script.batches_ahead(self._saved):
                fetcher.batches[:] = [(batch, *it[1:]) for batch, it in zip(ahead, fetcher.batches)]
            self.restore()
            self._saved = None
        return None

    def _take_over(self, combined: Any, fetcher: Any) -> None:
        """Only the fetcher gets ours, so `trainer.train_dataloader` stays the script's own."""
        place = self._ranks.rank, self._ranks.count, self._ranks.say
        self._loaders = [ResumingLoader(it, *place) if _is_ordinary(it) else it for it in combined.flattened]
        if any(isinstance(it, ResumingLoader) for it in self._loaders):
            combined.reset()
            ours = copy.copy(combined)
            ours.flattened = self._loaders
            fetcher.setup(ours)

    def _place_loaders(self, *, is_inside: bool) -> None:
        for loader, position in zip(self._loaders, self._saved["loaders"]):
            if isinstance(loader, ResumingLoader) and position:
                loader.take_generators(position)
                if is_inside:
                    loader.go_on_from(position)
            elif is_inside and not passes.has_state(loader):
                self._ranks.say(
                    "ddpl cannot place this loader or its sampler. Unless that finds its own place, the rest"
                    " of this epoch repeats its first samples"
                )

    def _end_batch(self, plain: Callable[[], Any]) -> None:
        self._add_saved_sums()
        plain()
        is_last = self._epoch_loop._is_training_done or self._trainer.should_stop
        if not self._is_trial_of_a_tuner() and not is_last:
            self._callback._report(self._trainer, is_inside=True, is_last=False)

    def _end_epoch(self, plain: Callable[[], Any]) -> None:
        self._sums = {}
        plain()
        trainer = self._trainer
        is_last = (
            0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= trainer.current_epoch
        )
        is_last |= trainer.should_stop and self._fit_loop._can_stop_early
        if not self._is_trial_of_a_tuner():
            self._callback._report(trainer, is_inside=False, is_last=is_last)

    def _end(self, plain: Callable[[], Any]) -> None:
        plain()
        if not self._is_trial_of_a_tuner():
            self._callback._save_the_end(self._trainer)

    def _epoch_values(self) -> dict[str, Any]:
        return {key: it for key, it in self._epoch_loop._results.items() if it.is_tensor and it.meta.on_epoch}

    def _add_saved_sums(self) -> None:
        """Lightning makes each when it is first logged."""
        for key, result in self._epoch_values().items() if self._sums else ():
            if key in self._sums:
                value, count = (it.to(result.value.device) for it in self._sums.pop(key))
                meta = result.meta
                join = (
                    torch.max
                    if meta.is_max_reduction
                    else torch.min
                    if meta.is_min_reduction
                    else operator.add
                )
                result.value = join(result.value, value)
                if meta.is_mean_reduction:
                    result.cumulated_batch_size = result.cumulated_batch_size + count

    def collect(self, *, is_inside: bool) -> dict[str, Any]:
        ahead = [it[0] for it in getattr(self._fit_loop._data_fetcher, "batches", ())]
        is_made_here = all(isinstance(it, ResumingLoader) and not it.num_workers for it in self._loaders)
        results = self._epoch_values().items() if is_inside else ()
        sums = {key: [it.value, getattr(it, "cumulated_batch_size", it.value)] for key, it in results}
        metrics = self._trainer._logger_connector._callback_metrics
        return self._script.collect() | {
            "is_inside": is_inside,
            "loaders": [
                it.position(len(ahead)) if isinstance(it, ResumingLoader) else None for it in self._loaders
            ],
            "ahead": self._script.describe(ahead) if is_inside and is_made_here else None,
            "should_stop": bool(self._trainer.should_stop),
            "batches_that_stepped": self._epoch_loop._batches_that_stepped,
            "loaded_in_epoch": self._fit_loop._last_train_dl_reload_epoch,
            "sums": self._sums | sums,
            "metrics": {name: it for name, it in metrics.items() if torch.is_tensor(it)},
        }
