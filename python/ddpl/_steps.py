"""Times a PyTorch script's steps without its help, for `ddpl status`. The agent reads the file.

A step ends when the optimiser has stepped. Nothing else is touched until that has happened once.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import struct
import sys
import time
from _thread import get_ident
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

after_import: Any = __import__("_ddpl_after_import").after_import
# As in step_log.rs.
RECORD, RECORDS = struct.Struct("Q6dq"), 256
# Another optimiser takes over the count once it has stepped so often alone.
STEPS_TO_TAKE_OVER = 20
# Timing a step costs about 0.2 ms, so of short ones only some are timed. They follow one another,
# since a loader may keep only every eighth waiting.
BURST_STEPS, BURST_EVERY_S = 16, 0.7
MAX_GPU_WAITS = 1024


def harmless(method: Callable[..., Any]) -> Callable[..., Any]:
    """For all that PyTorch calls: it does nothing while code is traced, and an error ends the timing."""

    @functools.wraps(method)
    def guarded(timer: StepTimer, *arguments: Any) -> Any:
        if timer.is_compiling():
            return None
        try:
            return method(timer, *arguments)
        except Exception:
            return timer.give_up()

    return guarded


class StepTimer:
    def __init__(self, torch: Any) -> None:
        self.torch, self.is_compiling = torch, torch.compiler.is_compiling
        # The thread that steps. 0 in a process that does not have the file.
        self.thread: int | None = None
        self.optimizer, self.other_steps = 0, Counter[int]()
        self.number = self.written = self.left_to_time = self.loader_workers = 0
        self.start = self.next_burst = 0.0
        self.data = self.loading = self.peers = self.starved_in_waits = 0.0
        self.began = self.waiting_since = (0.0, 0.0, 0.0)
        # On a GPU the stream waits, and not the host. Events say for how long, once they have passed.
        self.gpu: int | None = None
        self.gpu_waits: deque[list[Any]] = deque(maxlen=MAX_GPU_WAITS)
        self.file = self.scheduler = -1
        self.gradient_hook: Any = None

    def clocks(self) -> tuple[float, float, float]:
        """The time, and how long the thread has run and has waited for a CPU."""
        try:
            running, waiting, _ = os.pread(self.scheduler, 64, 0).split()
        except (OSError, ValueError):
            return time.monotonic(), 0.0, 0.0
        return time.monotonic(), int(running) / 1e9, int(waiting) / 1e9

    @harmless
    def stepped(self, optimizer: Any, *_: object) -> None:
        if self.thread is None:
            self.begin(optimizer)
        if self.thread != get_ident():
            return
        if id(optimizer) != self.optimizer:
            self.other_steps[id(optimizer)] += 1
            if self.other_steps[id(optimizer)] < STEPS_TO_TAKE_OVER:
                return
            self.follow(optimizer)
        self.other_steps.clear()
        self.number += 1
        if self.left_to_time:
            self.record_step()
        if not self.left_to_time and time.monotonic() >= self.next_burst:
            self.began, self.left_to_time = self.clocks(), BURST_STEPS
            self.next_burst = self.began[0] + BURST_EVERY_S
            self.gpu_waits.clear()

    def record_step(self) -> None:
        while self.gpu_waits and self.may_use_events() and self.gpu_waits[0][-1].query():
            first, *rest = self.gpu_waits.popleft()
            self.peers += first.elapsed_time(rest[0]) / 1e3 if rest else 0.0
        before, self.began = self.began, self.clocks()
        starved = max(0.0, self.began[2] - before[2] - self.starved_in_waits)
        self.write(self.began[0] - before[0], self.data, self.loading, self.peers, starved)
        self.data = self.loading = self.peers = self.starved_in_waits = 0.0
        self.left_to_time -= 1

    def write(self, *times: float) -> None:
        record = RECORD.pack(self.number, time.monotonic() - self.start, *times, self.loader_workers)
        self.written = self.number
        os.pwrite(self.file, record, self.number % RECORDS * RECORD.size)

    @harmless
    def write_count(self) -> None:
        """The last step may have been one that is not timed."""
        if self.thread and self.number != self.written:
            self.write(*[0.0] * 5)

    def begin(self, optimizer: Any) -> None:
        """The first of a worker's Pythons to take a step gets the file."""
        self.thread, self.start = 0, time.monotonic()
        with contextlib.suppress(KeyError, OSError):
            self.file = os.open(os.environ["DDPL_SOCKET"] + ".steps", os.O_WRONLY | os.O_CREAT, 0o600)
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.ftruncate(self.file, 0)
            self.thread = get_ident()
            self.scheduler = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        # Without what it cannot find in this PyTorch, steps are still counted.
        if self.thread:
            atexit.register(self.write_count)
            for watch in (self.watch_loaders, self.watch_collectives, lambda: self.follow(optimizer)):
                with contextlib.suppress(AttributeError):
                    watch()

    def give_up(self) -> None:
        self.thread = self.left_to_time = 0

    def watch_loaders(self) -> None:
        loaders = self.torch.utils.data.dataloader
        for kind, name in [(loaders._BaseDataLoaderIter, "__next__"), (loaders.DataLoader, "__iter__")]:
            setattr(kind, name, self.as_wait_for_data(getattr(kind, name)))

    def as_wait_for_data(self, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(method)
        def wait_for_data(loader: Any) -> Any:
            if self.is_compiling() or not self.left_to_time or self.thread != get_ident():
                return method(loader)
            # One loader may draw from another.
            data, loading, start = self.data, self.loading, self.clocks()
            try:
                return method(loader)
            finally:
                end = self.clocks()
                self.data = data + (end[0] - start[0])
                self.loading = loading + (end[1] - start[1]) + (end[2] - start[2])
                self.loader_workers = max(self.loader_workers, getattr(loader, "_num_workers", 0))

        return wait_for_data

    def watch_collectives(self) -> None:
        for kind, name in [
            (self.torch.distributed.Work, "wait"),
            (self.torch.nn.parallel.DistributedDataParallel, "_sync_buffers"),
        ]:
            setattr(kind, name, as_wait_for_peers(self, getattr(kind, name)))

    def follow(self, optimizer: Any) -> None:
        self.optimizer = id(optimizer)
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        first = next((it for it in parameters if it.requires_grad and it.is_leaf), None)
        if first is None or not (
            self.torch.distributed.is_available() and self.torch.distributed.is_initialized()
        ):
            return
        self.gpu = first.device.index if first.is_cuda else None
        if self.gradient_hook:
            self.gradient_hook.remove()
        # FSDP2 treats one of its parameters differently if it has such a hook.
        if type(first) is self.torch.nn.Parameter:
            self.gradient_hook = first.register_post_accumulate_grad_hook(self.in_backward)

    @harmless
    def in_backward(self, _: object) -> None:
        """DDP queues its wait for the others after this, to run when all gradients are computed."""
        if self.left_to_time:
            self.torch.autograd.Variable._execution_engine.queue_callback(self.before_ddps_wait)

    @harmless
    def before_ddps_wait(self) -> None:
        if self.start_waiting():
            self.torch.autograd.Variable._execution_engine.queue_callback(self.stop_waiting)

    def may_use_events(self) -> bool:
        """They would spoil a graph's capture, and give another GPU a context."""
        cuda = self.torch.cuda
        return bool(cuda.current_device() == self.gpu and not cuda.is_current_stream_capturing())

    def event(self) -> Any:
        event = self.torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    @harmless
    def start_waiting(self) -> bool:
        if self.gpu is None and self.thread == get_ident():
            self.waiting_since = self.clocks()
        elif self.gpu is not None and self.thread and self.may_use_events():
            self.gpu_waits.append([self.event()])
        else:
            return False
        return True

    @harmless
    def stop_waiting(self) -> None:
        if self.gpu is None:
            start, end = self.waiting_since, self.clocks()
            self.peers += end[0] - start[0]
            self.starved_in_waits += end[2] - start[2]
            # One wait may be inside another.
            self.waiting_since = end
        elif self.gpu_waits and self.may_use_events():
            self.gpu_waits[-1].append(self.event())


def as_wait_for_peers(timer: StepTimer, method: Callable[..., Any]) -> Callable[..., Any]:
    # By this name and its first argument, pybind11 knows not to take it for a subclass's own.
    @functools.wraps(method)
    def wait(self: Any, *arguments: Any, **options: Any) -> Any:
        is_timed = not timer.is_compiling() and timer.left_to_time and timer.start_waiting()
        try:
            return method(self, *arguments, **options)
        finally:
            if is_timed:
                timer.stop_waiting()

    return wait


def hide_from_dynamo(eval_frame: Any) -> None:
    """It would compile these functions when it meets them between two graphs."""
    methods = [getattr(it, "__wrapped__", it) for it in vars(StepTimer).values()]
    functions = [harmless, as_wait_for_peers, *methods]
    codes = [it.__code__ for it in functions if hasattr(it, "__code__")]
    for code in codes:
        codes += [it for it in code.co_consts if isinstance(it, type(code))]
        eval_frame.skip_code(code)


def watch_optimizers(torch: Any) -> None:
    # Older than 2.3.
    if hasattr(getattr(torch, "compiler", None), "is_compiling"):
        timer = StepTimer(torch)
        os.register_at_fork(after_in_child=timer.give_up)
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(timer.stepped)
        after_import("torch._dynamo.eval_frame", hide_from_dynamo)


def install() -> None:
    after_import("torch", watch_optimizers)
