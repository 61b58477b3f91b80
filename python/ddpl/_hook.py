"""Keeps Slurm's signals from ruining the save of a script that knows nothing of ddpl.

Some clusters signal every process of a job. A DataLoader's child would then die of TERM, or run a
handler that it has inherited and save its stale copy of the model. It also lets ddpl see a
worker's stack, its steps, and the exception that ends it.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import fcntl
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

NOTICE = int(os.environ.get("DDPL_NOTICE_SIGNAL", signal.SIGUSR1))
STOPS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, NOTICE}
STACK_SIGNAL = 61
# A worker and its descendants have a session to themselves.
SESSION = os.getsid(0)
# What `multiprocessing` runs with -c for a spawned child, its fork server and its resource tracker.
HELPERS = [
    b"from multiprocessing.%s import " % name for name in (b"spawn", b"forkserver", b"resource_tracker")
]
# Tells the Pythons that the worker starts from the worker itself.
BELOW_PYTHON = "_DDPL_BELOW_PYTHON"

is_blocking = False


def block() -> None:
    global is_blocking
    is_blocking = True
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    import subprocess

    if not hasattr(os.system, "__wrapped__"):
        subprocess.Popen.__init__ = unblocked(subprocess.Popen.__init__)  # type: ignore[method-assign]
        os.system = unblocked(os.system)


def unblock() -> None:
    global is_blocking
    if is_blocking:
        is_blocking = False
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)


def unblocked(start: Callable[..., Any]) -> Callable[..., Any]:
    """A program inherits the mask of the thread that starts it."""

    @functools.wraps(start)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS if is_blocking else ())
        try:
            return start(*arguments, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    return wrapper


def is_in_worker(pid: int) -> bool:
    try:
        return pid > 0 and os.getsid(pid) == SESSION
    except OSError:
        return False


def sort_signals() -> None:
    """Only `sigwaitinfo` tells who sent a signal, and PyTorch would replace a handler anyway."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        sent = signal.sigwaitinfo(STOPS)
        if sent.si_signo == signal.SIGTERM and sent.si_pid == os.getppid():
            # As PyTorch's own handler would, had it been told the sender.
            os._exit(0)
        if is_in_worker(sent.si_pid):
            signal.raise_signal(sent.si_signo)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [sent.si_signo])
            signal.pthread_sigmask(signal.SIG_BLOCK, [sent.si_signo])


def settle_in(process: object) -> None:
    """Runs first in each child of `multiprocessing`, once it is known what the child is for."""
    target = getattr(process, "_target", None)
    if getattr(target, "__name__", "") == "_worker_loop" and getattr(target, "__module__", "").startswith(
        "torch"
    ):
        block()
        _thread.start_new_thread(sort_signals, ())
        return
    # The user's own processes must go on ending by TERM. They only leave the saving to the rank.
    if NOTICE != signal.SIGTERM:
        signal.signal(NOTICE, lambda number, frame: None)
    unblock()


def watch_children() -> None:
    base: Any = getattr(sys.modules.get("multiprocessing.process"), "BaseProcess", None)
    if base is None or hasattr(base._bootstrap, "__wrapped__"):
        return
    bootstrap = base._bootstrap

    @functools.wraps(bootstrap)
    def wrapper(process: object, *arguments: Any, **options: Any) -> Any:
        settle_in(process)
        return bootstrap(process, *arguments, **options)

    base._bootstrap = wrapper


def wait_for_the_notice_instead_of_term() -> None:
    """A script that can save must not die of the TERM that comes just before its notice."""
    set_handler, worker = signal.signal, os.getpid()

    @functools.wraps(set_handler)
    def wrapper(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        if signalnum == NOTICE != signal.SIGTERM and callable(handler) and os.getpid() == worker:
            from ddpl._signals import survive

            survive(signal.SIGTERM)
        return previous

    signal.signal = wrapper


def after_fork() -> None:
    watch_children()
    # A fork server's children have yet to settle in. Any other fork has lost the sorting thread.
    caller = sys._getframe().f_back
    if not caller or caller.f_globals.get("__name__") != "multiprocessing.forkserver":
        unblock()


def offer_stack() -> None:
    """The first of a worker's Pythons gets the file, and holds it until it exits."""
    file = os.open(os.environ["DDPL_SOCKET"] + ".stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return os.close(file)
    os.ftruncate(file, 0)
    os.write(file, b"%d\n" % os.getpid())
    # Reading the frames of threads that are running could crash it.
    faulthandler.register(STACK_SIGNAL, file, all_threads=False)


def install() -> None:
    os.register_at_fork(after_in_child=after_fork)
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read()
    code = words.partition(b"\0-c\0")[2].partition(b"\0")[0]
    if "_DDPL_FROZEN" in os.environ:
        __import__("_ddpl_frozen").install([*map(os.fsdecode, words.split(b"\0")[:-1])])
    if any(helper in code for helper in HELPERS):
        # A child may import for seconds before it is known to be a DataLoader's.
        block()
        __import__("multiprocessing.process")
        watch_children()
        return
    # `conda run` and the like only start the worker. The binary writes that module, from its own list.
    if os.path.basename(os.fsdecode(words.split(b"\0")[1])) in __import__("_ddpl_constants").PYTHON_LAUNCHERS:
        return
    with contextlib.suppress(KeyError, OSError):
        offer_stack()
    __import__("_ddpl_steps").install()
    if "_DDPL_SOURCE" in os.environ:
        __import__("_ddpl_configs").install()
    if os.getppid() == SESSION or BELOW_PYTHON not in os.environ:
        os.environ[BELOW_PYTHON] = "1"
        wait_for_the_notice_instead_of_term()
        with contextlib.suppress(KeyError, OSError):
            __import__("_ddpl_exception").install()
        if "DDPL_RUN_DIR" in os.environ:
            __import__("_ddpl_trackers").install()
            __import__("_ddpl_auto_resume").install()
            seed = int.from_bytes(os.urandom(8), "little")
            if "_DDPL_TRIAL" in os.environ:
                seed = __import__("_ddpl_trial_start").install()
            __import__("_ddpl_first_seed").install(seed)
        if "_DDPL_IMPORTS" in os.environ:
            __import__("_ddpl_preload").list_imports(os.environ.pop("_DDPL_IMPORTS"))
        if os.environ.get("RANK") == "0":
            with contextlib.suppress(KeyError, OSError):
                __import__("_ddpl_versions").record()
