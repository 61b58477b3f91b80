"""The warm Python of `--warm-restart`, which forks workers and their keepers.

It is started with the workers' own command, and never gets past `sitecustomize`. A child returns from
there, so Python goes on to read and run the script as it would have anyway.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
from typing import Any

_preload: Any = __import__("_ddpl_preload")
LOOK_EVERY_S = 0.5
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
prctl = ctypes.CDLL(None).prctl


def _text(word: Any) -> str:
    """From the JSON of Rust's OsString."""
    return os.fsdecode(bytes(word["Unix"]))


class Request:
    """For one worker. Its descriptors are the three streams and the keeper's socket."""

    def __init__(self, path: str, descriptors: list[int]) -> None:
        with open(path) as file:
            fields = json.load(file)
        self.descriptors, self.cpus = descriptors, fields["cpus"]
        self.binary, self.keeper_name = fields["binary"], fields["keeper_name"]
        self.words = [*map(_text, fields["words"])]
        self.environment = {_text(name): value and _text(value) for name, value in fields["environment"]}
        # What follows `python -u`, which is a script or `-m` and a module.
        self.argv = ["-m", *self.words[4:]] if self.words[2] == "-m" else self.words[2:]


def _set_environment(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _become_worker(request: Request, changes: dict[str, str | None]) -> None:
    os.close(request.descriptors[3])
    os.setpgid(0, 0)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    _set_environment(changes)
    sys.argv[:] = request.argv
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[:] = request.words
    # Python reseeds its own generator at a fork.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    # Else Triton would report what is frozen as leaks.
    atexit.register(gc.unfreeze)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _fork(request: Request, at_start: dict[str, str], changes: dict[str, str | None] | None) -> bool:
    """True in the worker. With no `changes`, the keeper starts a cold one."""
    if child := os.fork():
        os.waitpid(child, 0)
        for descriptor in request.descriptors:
            os.close(descriptor)
        return False
    # Its child, the keeper, then falls to the agent.
    if os.fork():
        os._exit(0)
    os.setsid()
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, request.cpus)
    for stream, descriptor in enumerate(request.descriptors[:3]):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    worker = "--" if changes is None else str(os.fork())
    if changes is not None and worker == "0":
        _become_worker(request, changes)
        return True
    os.set_inheritable(request.descriptors[3], True)
    environment = {key: it for key, it in (at_start | request.environment).items() if it is not None}
    keeper = [request.keeper_name, "internal-keep", str(request.descriptors[3]), "python", worker]
    os.execve(request.binary, keeper + request.words, environment)


def _receive(agent: socket.socket) -> Request:
    path, descriptors, *_ = socket.recv_fds(agent, 4096, 4)
    if not path:
        os._exit(0)
    return Request(json.loads(path), descriptors)


def serve(descriptor: int, imports: str) -> None:
    """Returns only in a worker. After an exception, Python itself would go on to run the script."""
    try:
        # Python has made its stream objects for pipes, as a worker's are. Nobody reads these.
        with open(os.devnull, "wb") as nowhere:
            for stream in (1, 2):
                os.dup2(nowhere.fileno(), stream)
        _serve(descriptor, imports)
    except BaseException as error:
        print(f"ddpl: cannot start a warm worker: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)


def _serve(descriptor: int, imports: str) -> None:
    at_start, request = dict(os.environ), None
    with socket.socket(fileno=descriptor) as agent:
        agent.set_inheritable(False)
        try:
            with contextlib.closing(_preload.Preloader(imports)) as preloader:
                while True:
                    request = _receive(agent) if select.select([agent], [], [], LOOK_EVERY_S)[0] else None
                    preloader.catch_up()
                    if request:
                        changes = preloader.changes_for(request.environment)
                        preloader.check_worker(changes)
                        # Else a worker's first collection would copy every page.
                        gc.freeze()
                        if _fork(request, at_start, changes):
                            return
        except _preload.NotSafe as why:
            agent.sendall(f"{why}\n".encode(errors="replace"))
        # The agent's next request fails. Those that it has made already are served cold.
        agent.shutdown(socket.SHUT_RD)
        while True:
            _fork(request or _receive(agent), at_start, None)
            request = None
