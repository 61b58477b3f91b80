"""One call of a Hugging Face Trainer's `train`, which saves when ddpl asks.

A save comes after the Trainer has logged, evaluated and saved for a step, and at an epoch's last step,
for that epoch too. It is apart from the Trainer's own checkpoints, and has the same files and one more.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import transformers.trainer
from transformers import Trainer, TrainerCallback

from .. import _kept, _names
from .._channel import channel
from .._files import run_dir
from .._resume import holders, interpreter, passes
from .._resume.optimizers import optimizer_of
from .._resume.ranks import Ranks
from .collators import Collators, Use
from .loaders import ResumingLoader
from .reports import Reports, fix_the_order_of_sums, keep_the_global_batch
from .script_state import ScriptState, gather, of_rank
from .turns import Turn

FORMAT = 1
OWN_FILE = "ddpl.pt"
# The Trainer's own name for the mark on a checkpoint that is being written.
INCOMPLETE = "checkpoint-is-incomplete.txt"
_HANDED_OVER = (
    "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics", "data_collator",
    "train_dataset", "eval_dataset",
)  # fmt: skip


class _Loader(ResumingLoader):
    """The Trainer counts a stream's passes from 0 again after a resume. Accelerate reads a batch ahead."""

    epoch = 0
    saved_epoch: int | None = None
    _passes_before = 0
    # For the first pass after a resume inside an epoch. It returns the batch that the save holds, if any.
    find_place: Callable[[], list[Any]] | None = None
    _peeked: tuple[Any, ...] = ()

    def set_epoch(self, epoch: int) -> None:
        if self.saved_epoch is not None:
            self._passes_before, self.saved_epoch = self.saved_epoch - epoch, None
        self.epoch = epoch + self._passes_before
        passes.set_epoch(self.loader, self.epoch)

    def __iter__(self) -> Iterator[Any]:
        find_place, self.find_place = self.find_place, None
        saved = find_place() if find_place else []
        for batch in super().__iter__():
            yield saved.pop() if saved else batch
            while self._peeked:
                (batch,), self._peeked = self._peeked, ()
                yield batch

    def peek(self) -> list[Any]:
        """The batch that Accelerate has made ahead in this process. The Trainer would ask for it next."""
        is_ahead = hasattr(self.loader, "end_of_dataloader") and not self.loader.num_workers
        # One with a state cannot go back to make it again.
        if is_ahead and self._pass and not passes.has_state(passes.unwrapped(self.loader)):
            self._peeked = (*itertools.islice(self._pass, 1),)
        return [*self._peeked]


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    had, old = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old) if had else delattr(owner, name)


class Training(TrainerCallback):
    def __init__(self, trainer: Trainer, turn: Turn, start: Any, frames: list[FrameType]) -> None:
        """`start` is the checkpoint that `train` gets, and `frames` are those that have called it."""
        self._trainer: Any = trainer
        self._turn, self._frames, self._ranks = turn, frames, Ranks()
        self._saved: Any = None
        self._own: Any = None
        self._undo = contextlib.ExitStack()
        self._wanted_accumulation = trainer.args.gradient_accumulation_steps
        self._has_ended_epoch = self.is_over = False
        # From a resume inside an epoch until the next step.
        self._is_in_saved_pass = False
        if isinstance(start, (str, Path)) and _names.exists(Path(start, OWN_FILE)):
            self._load(Path(start))

    def _load(self, start: Path) -> None:
        self._saved = saved = torch.load(start / OWN_FILE, weights_only=True)
        if saved["format"] > FORMAT:
            raise RuntimeError(f"{start} was written by a newer ddpl; upgrade ddpl")
        self._ranks.say(f"resuming from {start}")
        self._own, args = of_rank(saved, self._ranks.rank), self._trainer.args
        if "ahead" in saved:
            self._own["ahead"] = of_rank(saved["ahead"], self._ranks.rank)
        accumulation = keep_the_global_batch(
            self._wanted_accumulation, saved["batch"], self._ranks.count, self._ranks.say
        )
        accelerator = self._trainer.accelerator
        if accelerator.gradient_accumulation_steps == args.gradient_accumulation_steps != 1:
            accelerator.gradient_accumulation_steps = accumulation
        args.gradient_accumulation_steps = accumulation
        if accumulation * self._ranks.count != saved["batch"]["accumulation"] * saved["batch"]["ranks"]:
            # The Trainer works out another place from the step.
            self._own["loader"] = None

    def run(self, train: Callable[[], Any]) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if channel.join_saves() and _kept.parents_step(run_dir()) is not None:
            print(
                "ddpl: --from cannot give a Trainer new settings, since it loads the old ones. Start a new"
                " training from that checkpoint's weights, with from_pretrained",
                file=sys.stderr,
            )
            raise SystemExit(2)
        self._get_loader = trainer.get_train_dataloader
        self._log_save_evaluate = trainer._maybe_log_save_evaluate
        skip: Any = vars(transformers.trainer)["skip_first_batches"]
        replacements: list[tuple[Any, str, Any]] = [
            (trainer, "get_train_dataloader", self._resuming_loader),
            (trainer, "_maybe_log_save_evaluate", self._after_step),
            (trainer, "_save_checkpoint", partial(self._save_the_trainers_own, trainer._save_checkpoint)),
            (transformers.trainer, "skip_first_batches", partial(self._skip, skip)),
        ]
        if self._own:
            replacements += [
                (trainer, "_load_rng_state", lambda path: None),
                (trainer.args, "eval_on_start", False),
                (handler, "on_epoch_end", partial(self._end_epoch, handler.on_epoch_end)),
            ]
        with self._undo as undo:
            for replacement in replacements:
                undo.enter_context(_replaced(*replacement))
            trainer.add_callback(self)
            undo.callback(trainer.remove_callback, self)
            result = train()
        self._turn.last_step = trainer.state.global_step
        return result

    def _resuming_loader(self) -> _Loader:
        self._loader = _Loader(self._get_loader(), self._ranks.rank, self._ranks.count, self._ranks.say)
        return self._loader

    def _skip(self, skip: Any, loader: Any, count: int) -> Any:
        if loader is not self._loader:
            return skip(loader, count)
        if self.is_over or (self._own and self._own["loader"]):
            return loader
        return skip(loader.loader, count)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, own = self._trainer, self._own
        passes.isolate_loaders(interpreter.instances_of(torch.utils.data.DataLoader))
        # A library's subclass has state too, as TRL's have the samples that they have generated.
        for kind in type(trainer).__mro__:
            if issubclass(kind, Trainer) and not kind.__module__.startswith("transformers."):
                holders.take_as_own(kind)
        callbacks = [it for it in trainer.callback_handler.callbacks if it is not self]
        others = {"trainer": trainer} | {f"callbacks[{at}]": it for at, it in enumerate(callbacks)}
        others["optimizer"] = optimizer_of(trainer.optimizer)
        the_trainers = [args, state, control, trainer.accelerator, trainer.lr_scheduler]
        # An earlier one shares Accelerate's state with this one.
        the_trainers += [it for it in interpreter.instances_of(Trainer) if it is not trainer]
        handed_over = {name: getattr(trainer, name, None) for name in _HANDED_OVER}
        self._script = ScriptState(
            {"model": trainer.model}, others, handed_over, the_trainers, self._frames, self._ranks
        )
        self._undo.enter_context(Collators(self._use_of, self._script, self._ranks).watching())
        self._loss_so_far = 0.0
        if own:
            self.is_over = state.global_step >= state.max_steps or own["ended_early_of"] == state.max_steps
            self._loader.is_empty, self._loss_so_far = self.is_over, own["loss"]
            trainer._globalstep_last_logged = own["last_logged"]
            trainer._total_loss_scalar = own["total_loss"]
            trainer._initial_global_step = own["first_step"]
            for callback, attributes in zip(self._exportable(), own["callbacks"]):
                vars(callback).update(attributes)
            if own["loader"]:
                self._is_in_saved_pass = own["is_inside"]
                self._loader.take_generators(own["loader"])
            if self._is_in_saved_pass and not self.is_over:
                self._loader.saved_epoch, self._loader.find_place = own["epoch"], self._find_place
            if self.is_over or not own["is_inside"]:
                self._restore()
        if not self.is_over:
            fix_the_order_of_sums(trainer.model_wrapped, self._ranks)
            self._reports = Reports(
                trainer.model, [trainer.optimizer], state.global_step, state.max_steps or None
            )

    def _use_of(self, loader: Any) -> Use:
        if loader is not passes.unwrapped(self._loader.loader):
            return Use.OTHER
        return Use.TRAINING_AHEAD if hasattr(self._loader, "end_of_dataloader") else Use.TRAINING

    def _exportable(self) -> list[Any]:
        """Such as early stopping. By default the Trainer saves their states, and does not load them."""
        return [it for it in self._trainer.callback_handler.callbacks if callable(getattr(it, "state", None))]

    def _restore(self, *, is_final: bool = True) -> None:
        is_new_rank, step = self._ranks.rank >= len(self._saved["ranks"]), self._trainer.state.global_step
        self._script.restore(self._own, is_new_rank=is_new_rank, step=step, is_final=is_final)
        if is_final:
            self._saved = None

    def _find_place(self) -> list[Any]:
        ahead = self._script.batches_ahead(self._own)
        # Accelerate must have read as far as at the save before the variables are put back.
        self._loader.go_on_from(self._own["loader"], repeats=len(ahead))
        self._restore()
        return ahead

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self.is_over
        if self._saved:
            self._restore(is_final=not self._loader.find_place)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_ended_epoch = self._is_in_saved_pass = False

    def _end_epoch(self, tell_callbacks: Any, args: Any, state: Any, control: Any) -> Any:
        # After a stop at a stream's last batch, older Trainers take the empty rest for an empty stream.
        if self._is_in_saved_pass and not self.is_over:
            control.should_training_stop = self._is_in_saved_pass = False
        return tell_callbacks(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._has_ended_epoch = True

    def _save_the_trainers_own(self, save: Any, model: Any, trial: Any, **options: Any) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        # It would push out a good one.
        self._reports.check.require_finite(step, self._ranks)
        mark = Path(trainer._get_output_dir(trial), f"checkpoint-{step}", INCOMPLETE)
        if trainer.args.should_save:
            _names.make_directories(mark.parent)
            mark.touch()
        save(model, trial, **options)
        # Each rank writes its own random state.
        self._ranks.gather(None)
        if trainer.args.should_save:
            mark.unlink(missing_ok=True)

    def _after_step(self, loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
        if self.is_over:
            return
        loss += self._loss_so_far
        self._loss_so_far = 0.0
        self._log_save_evaluate(loss, *arguments, **options)
        state, control = self._trainer.state, self._trainer.control
        is_sized = passes.length_of(self._loader) is not None
        ends_epoch = control.should_epoch_stop or (is_sized and float(state.epoch).is_integer())
        if not self._has_ended_epoch and (ends_epoch or control.should_training_stop):
            return
        is_last = control.should_training_stop
        self._reports.report(state.global_step, lambda: self._save(loss), is_last=is_last)
        if is_last and channel.join_saves():
            # A job may yet be requeued during what follows the training.
            self._save(loss)

    def _collect(self, loss: torch.Tensor) -> dict[str, Any]:
        trainer = self._trainer
        return self._script.collect() | {
            "loader": self._loader.position(),
            "epoch": self._loader.epoch,
            "is_inside": not self._has_ended_epoch,
            "ended_early_of": trainer.state.max_steps if trainer.control.should_training_stop else None,
            "callbacks": [it.state().get("attributes", {}) for it in self._exportable()],
            "loss": loss.item(),
            "total_loss": trainer._total_loss_scalar,
            "last_logged": trainer._globalstep_last_logged,
            "first_step": getattr(trainer, "_initial_global_step", 0),
        }

    def _save(self, loss: torch.Tensor) -> None:
        trainer, ranks = self._trainer, self._ranks
        step = self._turn.step_of_job(trainer.state.global_step)
        self._reports.check.require_finite(trainer.state.global_step, ranks)
        batch = {
            "accumulation": trainer.args.gradient_accumulation_steps,
            "wanted": self._wanted_accumulation,
        }
        own = gather(self._collect(loss), ranks) | {"format": FORMAT, "batch": batch | {"ranks": ranks.count}}
        # Last, since Accelerate then makes another batch, which may change the script's variables.
        ahead = [] if self._has_ended_epoch else self._loader.peek()
        own["ahead"] = gather(self._script.describe(ahead), ranks)
        with contextlib.ExitStack() as stack:
            write = self._turn.checkpoints.write(step, alone=True)
            path = ranks.of_first(str(stack.enter_context(write)) if ranks.rank == 0 else "")
            _names.make_directories(Path(path))
            trainer.store_flos()
            trainer.save_model(path, _internal_call=True)
            trainer._save_optimizer_and_scheduler(path)
            getattr(trainer, "_save_scaler", lambda path: None)(path)
            trainer._save_rng_state(path)
            if ranks.rank == 0:
                trainer.state.save_to_json(f"{path}/trainer_state.json")
                torch.save(own, f"{path}/{OWN_FILE}")
            # Every rank's files must be there before it is published.
            ranks.gather(None)
