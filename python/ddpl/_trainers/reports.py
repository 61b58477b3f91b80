"""A trainer's steps, as ddpl hears of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

import ddpl

from .._channel import channel
from .._resume.divergence import ModelCheck
from .._resume.fingerprints import fingerprint
from .._resume.ranks import Ranks
from .._resume.torch_internals import fix_ddp_buckets
from .._trial import trial


class Reports:
    def __init__(
        self, model: torch.nn.Module, optimizers: Iterable[Any], step: int, total: int | None
    ) -> None:
        self._model, self.last = model, step
        self.check = ModelCheck(model, optimizers)
        ddpl.begin(step, total)

    def report(self, step: int, save: Callable[[], None], *, is_last: bool = False) -> None:
        """It raises `SystemExit` if the job stops. After the last step, the trainer saves unasked."""
        if step <= self.last:
            return
        if is_last:
            ddpl.begin(self.last, step)
        self.last = step
        if trial:
            state = dict([*self._model.named_parameters(), *self._model.named_buffers()])
            trial.record(step + channel.offset, fingerprint("object", "model", state))
        if ddpl.checkpoint_due(step):
            failure = None
            try:
                save()
            except OSError as error:
                # Other ranks may be waiting in one of the trainer's collectives.
                if torch.distributed.is_available() and torch.distributed.is_initialized():
                    raise
                failure = error
            ddpl.checkpoint_done(step, error=failure)


def fix_the_order_of_sums(wrapped_model: Any, ranks: Ranks) -> None:
    if ranks.count > 2:
        modules = wrapped_model.modules()
        fix_ddp_buckets([it for it in modules if isinstance(it, DistributedDataParallel)], ranks.say)


def keep_the_global_batch(
    accumulation: int, saved: dict[str, int], ranks: int, say: Callable[[str], None]
) -> int:
    """Returns how many batches to accumulate now. `saved` has the last run's and the script's own."""
    if accumulation != saved["wanted"]:
        return accumulation
    batches, rest = divmod(saved["accumulation"] * saved["ranks"], ranks)
    if ranks != saved["ranks"]:
        change = f"that checkpoint is from {saved['ranks']} rank(s), and this job has {ranks}"
        factor = ranks / saved["ranks"]
        kept = f"it accumulates {batches} batch(es) to keep the global batch"
        say(f"{change}, so " + (f"the global batch is {factor:.3g} times what it was" if rest else kept))
    return saved["accumulation"] if rest else batches
