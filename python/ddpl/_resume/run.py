"""The loops of `ddpl.resume`, and the position in them that a checkpoint holds."""

from __future__ import annotations

import gc
import math
import operator
import os
import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import ddpl

from .._channel import channel
from .._files import run_dir
from .._trial import trial
from . import checkpoint, loader, objects
from .encoding import Encoder
from .generators import Generators, Snapshot, is_generator
from .memory import MemorySaves
from .objects import Restorer
from .ranks import Ranks
from .timer import Timer
from .updates import Updates, fix_ddp_buckets

T = TypeVar("T")
_BATCHES_WITHOUT_AN_UPDATE = 2000
_in_use: set[Path] = set()


@dataclass
class Position:
    # Which of the script's outermost loops. If that is of epochs: which epoch, and which loop inside it.
    outer: int = 0
    epoch: int = 0
    inner: int = 0
    # Batches or steps that the innermost loop has finished.
    done: int = 0
    # Those that ended an update.
    updates: int = 0

    def loop(self) -> tuple[int, int, int]:
        return self.outer, self.epoch, self.inner


class Loop(Generic[T]):
    """It has a length if what it goes through has one, for progress bars."""

    def __init__(self, items: Iterator[T], length: int | None) -> None:
        self._items, self._length = items, length

    def __iter__(self) -> Iterator[T]:
        # A `break` drops this generator, which closes the loop even if a progress bar still holds it.
        yield from self._items

    def __next__(self) -> T:
        return next(self._items)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("the loader has no len()")
        return self._length


class Run:
    """What `ddpl.resume` returns."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.step = 0
        """How many batches or steps are finished, over the whole run."""
        self.state: dict[Any, Any] = {}
        """Saved and restored with the rest. Each rank has its own."""
        given = {name: value for name, value in given.items() if value is not None}
        self._gpu = objects.gpu_of(given.values())
        self._generators = Generators({name: it for name, it in given.items() if is_generator(it)}, self._gpu)
        self._objects = {name: it for name, it in given.items() if not is_generator(it)}
        self._names = sorted(given)
        for name, value in self._objects.items():
            if not loader.has_state(value) or isinstance(value, type):
                raise TypeError(
                    f"ddpl cannot save `{name}`, since {type(value).__qualname__} has no state_dict and"
                    " load_state_dict. Keep plain values and tensors in run.state"
                )
            Encoder().encode(objects.state_of(value), name)
        self._ranks, self._directory = Ranks(), run_dir() / "checkpoints"
        if self._directory in _in_use and not hasattr(sys, "ps1"):
            raise RuntimeError(
                "a script can call ddpl.resume only once, since the second call would load what the first has"
                " saved."
                " Pass it all the models, and use one loop after another"
            )
        _in_use.add(self._directory)
        if not channel.join_saves() and "DDPL_SOCKET" in os.environ:
            raise RuntimeError("call ddpl.resume in the process that ddpl started, and not in a child of it")
        self._timer = None if channel.join_saves() else Timer(self._ranks)
        has_memory = not self._timer and MemorySaves.are_offered(self._directory.parent, self._ranks)
        self._memory = MemorySaves(self._ranks) if has_memory else None
        self._updates = Updates(filter(None, map(objects.optimizer_of, given.values())), given.values())
        self._at, self._next_outer, self._next_inner = Position(), 0, 0
        self._epochs: int | None = None
        self._pass: loader.Pass | None = None
        # The generators as they were when this epoch and this loop began.
        self._starts: dict[str, Snapshot] = {}
        self._has_looped = self._is_in_a_batch = self._is_state_checked = self._owes_a_report = False
        # The last step, as ddpl was told it for this outermost loop. 0 if unknown.
        self._total: int | None = None
        # Until the loop in which it was made has been reached again.
        self._restorer: Restorer | None = None
        self._saved: dict[str, Any] = {}
        self._saved_at = Position()
        self._load()
        if trial:
            trial.is_replaying = self._restorer is not None
        self._last_update = self.step
        ddpl.begin(self.step)

    def epochs(self, count: int) -> Loop[int]:
        """The epochs that are left, from the interrupted one."""
        if self._epochs is not None:
            raise RuntimeError("run.epochs cannot be inside run.epochs")
        self._end_by_break()
        outer, count = self._take_outer(), operator.index(count)
        first = 0
        if self._restorer and outer <= self._saved_at.outer:
            first = self._saved_at.epoch if outer == self._saved_at.outer else count
        return Loop(self._go_through_epochs(outer, first, count), max(0, count - first))

    def batches(self, batches: Iterable[T]) -> Loop[T]:
        """The batches that are left in this epoch."""
        try:
            length = len(batches) if isinstance(batches, Sized) else None
        except TypeError:
            length = None
        return self._innermost(batches, length)

    def steps(self, count: int) -> Loop[int]:
        """The steps that are left, counted from 0."""
        return self._innermost(None, operator.index(count))

    def _load(self) -> None:
        in_memory = self._memory.newest() if self._memory else None
        found = in_memory or checkpoint.newest(self._directory, self._ranks)
        if found is None:
            if any(self._directory.glob("step-*")):
                self._ranks.say(
                    f"the files in {self._directory} are not from ddpl.resume, which starts at step 0"
                )
            elif reached := checkpoint.saved_by_the_record(self._directory.parent):
                raise RuntimeError(
                    f"the checkpoints in {self._directory}, which had reached step {reached}, are missing."
                    " Put one back, or start afresh in another run directory"
                )
            return
        self._restorer = Restorer(found, self._ranks.rank % found.ranks, self._gpu)
        self._saved = self._restorer.read("run.position")
        self._saved_at, self.step = Position(**self._saved["at"]), self._saved["step"]
        self._ranks.say(f"resuming after step {self.step}, from {found.place}")
        if found.ranks != self._ranks.count:
            self._ranks.say(
                f"that is from {found.ranks} rank(s), and this job has {self._ranks.count}. It goes on from"
                " the"
                " same sample, but not to the same bits"
            )
        if self._ranks.rank >= found.ranks:
            # Two ranks must not draw the same numbers, but their samplers may have to.
            self._saved["generators"] = {}
        if self._timer and self._saved["arguments"] != sys.argv[1:]:
            self._ranks.say(
                f"that run had other arguments. To start afresh, remove {self._directory} or set DDPL_RUN_DIR"
            )
        try:
            objects.compare_names(self._saved["names"], self._names)
            self._load_objects(self._restorer)
        except ValueError as error:
            raise ValueError(
                f"{found.place} does not fit this script: {error}. Undo the change, or start afresh in"
                " another run directory"
            ) from None

    def _load_objects(self, restorer: Restorer) -> None:
        for name, value in self._objects.items():
            try:
                restorer.load(name, value, self._saved["notes"][name])
            except (ValueError, RuntimeError, KeyError) as error:
                raise ValueError(
                    str(error) if f"`{name}" in str(error) else f"`{name}` cannot be loaded ({error})"
                ) from error
        objects.update_in_place(self.state, restorer.read("run.state", objects.only_sharded(self.state)))
        restorer.close()

    def _catch_up(self) -> None:
        """The code before this point has run a second time, and must leave no mark."""
        if self._restorer:
            self._load_objects(self._restorer)
            for name, value in self._objects.items():
                objects.restore_modes(value, self._saved["notes"][name])
            self._generators.restore(self._saved["generators"])
        self._restorer = None
        if trial:
            trial.is_replaying = False

    def _take_outer(self) -> int:
        self._next_outer, self._total = self._next_outer + 1, None
        return self._next_outer - 1

    def _end_by_break(self) -> None:
        self.step += self._is_in_a_batch
        self._is_in_a_batch, self._pass = False, None

    def _prepare(self) -> None:
        if not self._has_looped:
            # Neither the other loaders nor DDP's wrapper need have been passed.
            everything = gc.get_objects()
            loader.isolate_loaders(everything)
            if self._ranks.count > 2:
                fix_ddp_buckets(everything, self._ranks.say)
        self._has_looped = True

    def _go_through_epochs(self, outer: int, first: int, count: int) -> Iterator[int]:
        self._prepare()
        if self._restorer and outer == self._saved_at.outer:
            if "epoch" not in self._saved["starts"] or first >= count:
                self._catch_up()
            else:
                self._generators.restore(self._saved["starts"]["epoch"])
        try:
            for epoch in range(first, count):
                self._at, self._next_inner, self._epochs = Position(outer, epoch), 0, count
                self._starts = {"epoch": self._generators.snapshot()}
                yield epoch
                self._end_by_break()
                if self._restorer and outer == self._saved_at.outer:
                    raise RuntimeError(
                        "the checkpoint is from a loop inside this epoch that the script no longer has"
                    )
                self._at, self._starts = Position(outer, epoch + 1), {}
                # With no loop inside it, an epoch is a step.
                if self._next_inner == 0:
                    if self._total is None:
                        self._total = self.step + count - epoch
                        ddpl.begin(self.step, self._total)
                    self.step += 1
                if self._next_inner == 0 or self._owes_a_report:
                    self._report(None, ends_the_run=epoch + 1 == count)
        finally:
            self._epochs = None
        if first < count:
            self._save()

    def _innermost(self, batches: Iterable[Any] | None, length: int | None) -> Loop[Any]:
        self._end_by_break()
        if self._epochs is None:
            at = Position(self._take_outer())
        else:
            at, self._next_inner = (
                Position(self._at.outer, self._at.epoch, self._next_inner),
                self._next_inner + 1,
            )
        for path, generator in loader.generators_of(batches).items():
            self._generators.add(f"{path} of loop {at.inner}", generator)
        if self._restorer and at.loop() < self._saved_at.loop():
            return Loop(iter(()), 0)
        if self._restorer and at.loop() == self._saved_at.loop():
            at = self._saved_at
        return Loop(
            self._go_through(at, batches, length), None if length is None else max(0, length - at.done)
        )

    def _go_through(self, at: Position, batches: Iterable[Any] | None, length: int | None) -> Iterator[Any]:
        with ExitStack() as cleanup:
            yield from self._count(at, batches, length, cleanup)

    def _count(
        self, at: Position, batches: Iterable[Any] | None, length: int | None, cleanup: ExitStack
    ) -> Iterator[Any]:
        self._prepare()
        is_outermost, is_resumed = self._epochs is None, bool(self._restorer) and at is self._saved_at
        self._at, before = at, self.step
        if is_outermost:
            self._starts = {}
        if batches is None:
            items: Iterator[Any] = iter(range(at.done, length or 0))
        else:
            if not is_outermost:
                loader.set_epoch(batches, at.epoch)
                if isinstance(batches, Iterator) and self._ranks.count > 1:
                    self._ranks.say("run.batches got an iterator, so call the sampler's set_epoch yourself")
            if is_resumed:
                self._generators.restore(self._saved["starts"].get("loop", {}))
            self._starts["loop"] = self._generators.snapshot()
            position = self._saved["loader"] if is_resumed else None
            items = self._pass = loader.Pass(
                batches, self._ranks.rank, self._ranks.count, self._ranks.say, position
            )
            cleanup.callback(self._pass.close)
        self._catch_up()
        if self._total is None:
            epochs_left = 0 if self._epochs is None else self._epochs - at.epoch - 1
            self._total = self.step + max(0, length - at.done) + epochs_left * length if length else 0
            ddpl.begin(self.step, self._total or None)

        # A trial's epochs are short, so that its few steps see some end.
        is_cut = not is_outermost and at.epoch + 1 != self._epochs
        most_updates = trial.steps_in_an_epoch if trial and is_cut else math.inf
        while at.updates < most_updates and (item := next(items, self)) is not self:
            self._is_in_a_batch, self._owes_a_report = True, False
            yield item
            if self._at is not at:
                raise RuntimeError("only run.epochs can have another of ddpl's loops inside it")
            self._is_in_a_batch = False
            self.step, at.done = self.step + 1, at.done + 1
            if self._updates.has_ended_one():
                at.updates += 1
                is_last = at.done == length or at.updates == most_updates
                # A resume into an empty loop would leave its variables unset for the code below it.
                self._owes_a_report = (
                    is_last and not is_outermost and not (self._pass and self._pass.has_lasting_state())
                )
                if not self._owes_a_report:
                    self._report(item, ends_the_run=is_outermost and is_last)
            elif self.step - self._last_update == _BATCHES_WITHOUT_AN_UPDATE:
                self._ranks.say(
                    f"no update has ended in {_BATCHES_WITHOUT_AN_UPDATE} batches, and ddpl saves only when"
                    " one does"
                )
        if is_outermost and self.step > before:
            self._save()
        self._pass = None

    def _report(self, item: object, ends_the_run: bool = False) -> None:
        self._last_update, self._owes_a_report = self.step, False
        if not self._is_state_checked:
            self._is_state_checked = True
            Encoder().encode(self.state, "run.state")
        if self._total and self.step >= self._total and not ends_the_run:
            # ddpl asks for no save at the last step, and this one is not the last after all.
            self._total = 0
            ddpl.begin(self.step - 1)
        if trial:
            from .fingerprints import fingerprints

            trial.record(self.step, fingerprints(self._objects, self._generators, self.state, item))
        if self._timer.is_due() if self._timer else ddpl.checkpoint_due(self.step):
            failure = None
            try:
                self._save()
            except OSError as error:
                failure = error
                if self._timer:
                    self._ranks.say(f"step {self.step} could not be saved, and training goes on: {error}")
            if self._timer:
                self._timer.restart()
            ddpl.checkpoint_done(self.step, error=failure)

    def _save(self) -> None:
        position = {
            "step": self.step,
            "at": asdict(self._at),
            "loader": self._pass.position() if self._pass else None,
            "generators": self._generators.snapshot(),
            "starts": self._starts,
            "names": self._names,
            "notes": {name: objects.notes_on(value) for name, value in self._objects.items()},
            "arguments": sys.argv[1:],
        }
        state = {name: objects.state_of(value) for name, value in self._objects.items()}
        state |= {"run.state": self.state, "run.position": position}
        if not (self._memory and self._memory.save(self.step, state)):
            checkpoint.save(self._directory, self.step, state, self._ranks)
