"""The worker's end of the channel to its agent."""

from __future__ import annotations

import json
import operator
import os
import signal
import socket
import struct
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

from ._signals import survive
from ._trial import trial

VERSION = 1
MAX_LINE_BYTES = 64 << 10
# Longer than any wait of the agent's own, which has the better report.
TIMEOUT_S = 45 * 60
# Names the process that has the channel, so that its descendants leave it alone.
OWNER = "_DDPL_CHANNEL_OWNER"
CONTINUE = b'{"type":"continue"}\n'


def _encode(message: Mapping[str, object]) -> bytes:
    """A file's name may hold bytes that are not UTF-8, which JSON cannot carry."""
    return json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"


def count(step: SupportsIndex) -> int:
    number = operator.index(step)
    if not 0 <= number < 2**64:
        raise ValueError(f"ddpl counts steps from 0 up, so {number} cannot be one")
    return number


def connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    # Unlike Python's own timeout, this one starts afresh after a suspension of the job.
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", TIMEOUT_S, 0))
    try:
        connection.connect(path)
    except OSError as error:
        connection.close()
        raise ConnectionError(
            f"cannot reach ddpl at {path}: {error}. In a container, mount that directory;"
            " in a job that a worker has submitted, unset DDPL_SOCKET"
        ) from None
    return connection


def _is_helper() -> bool:
    """Whether this is a DataLoader's process, or another child of the one that trains."""
    import multiprocessing

    # A spawned child imports the script before it knows its parent.
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    is_owned_by_another = os.environ.get(OWNER, str(os.getpid())) != str(os.getpid())
    return is_owned_by_another or multiprocessing.parent_process() is not None or is_starting


def _refuse_spawned_rank() -> None:
    """Such a rank could never be told to save."""
    import multiprocessing

    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__module__", "") == "torch.multiprocessing.spawn":
        raise RuntimeError(
            "ddpl cannot reach a rank that torch.multiprocessing.spawn has started. ddpl starts a process"
            " for each GPU itself: in place of spawn(main, ...), call main(int(os.environ['LOCAL_RANK']),"
            " ...),"
            " and let init_process_group() take the rank and the world size from the environment"
        )


class Channel:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._is_tried = False
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()
        self.has_joined = False
        self._owed_step: int | None = None
        self._last_step = 0
        # The value that `--keep-best` names, if it has been logged since the last report.
        self.unreported_score: float | None = None
        self.on_score: Callable[[], None] | None = None
        # Added to the script's steps, so that they go on rising when it trains a second model.
        self.offset = 0

    def _is_open(self) -> bool:
        if not self._is_tried:
            with self._lock:
                if self._socket is None and "DDPL_SOCKET" in os.environ:
                    _refuse_spawned_rank()
                    if not _is_helper():
                        self._connect(os.environ["DDPL_SOCKET"])
                self._is_tried = True
        return self._socket is not None

    def _connect(self, path: str) -> None:
        self._socket = connect(path)
        os.environ[OWNER] = str(os.getpid())
        self._exchange(b'{"type":"hello","version":%d}\n' % VERSION)

    def _exchange(self, line: bytes, *, has_reply: bool = True) -> bytes:
        assert self._socket
        reply = b"" if has_reply else CONTINUE
        try:
            with self._lock:
                self._socket.sendall(line)
                while not reply.endswith(b"\n") and (more := self._socket.recv(4096)):
                    reply += more
        except ConnectionError:
            reply = b""
        except BlockingIOError:
            raise TimeoutError(f"waited {TIMEOUT_S // 60} minutes for ddpl to answer {line!r}") from None
        if not reply:
            # The agent is ending the job, and reports the cause itself.
            raise SystemExit(1)
        return reply

    def tell(self, message: Mapping[str, object]) -> None:
        if self._is_open():
            line = _encode(message)
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"a message to ddpl has at most {MAX_LINE_BYTES} bytes, not {len(line)}")
            self._exchange(line, has_reply=False)

    def join_saves(self) -> bool:
        """Whether there is an agent. If so, stops now come from it, and no longer from signals."""
        if not self.has_joined and self._is_open():
            self.has_joined = True
            notice = signal.Signals(int(os.environ.get("DDPL_NOTICE_SIGNAL", signal.SIGUSR1)))
            survive(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, notice)
        return self.has_joined

    def begin(self, step: int, total: int | None) -> None:
        if self.join_saves() and trial:
            trial.begin(step)
        self.offset = max(self.offset, self._last_step - step)
        end = None if total is None else total + self.offset
        self.tell({"type": "begin", "step": step + self.offset, "total": end})

    def report_step(self, step: int) -> bool:
        if not self.join_saves():
            if "DDPL_SOCKET" in os.environ:
                warnings.warn(
                    "no checkpoint is ever due in a child of the process that ddpl started", stacklevel=3
                )
            return False
        if self._owed_step is not None:
            raise RuntimeError(
                f"a checkpoint was due at step {self._owed_step}, but this rank did not call"
                f" ddpl.checkpoint_done({self._owed_step}). Every rank must, even one that writes nothing"
            )
        self._last_step, self.unreported_score = step + self.offset, None
        if trial:
            self._owed_step = step if trial.is_stop(self._last_step) else None
            return self._owed_step is not None
        reply = self._exchange(b'{"type":"step","step":%d}\n' % self._last_step)
        if reply != CONTINUE and json.loads(reply)["type"] in ("save", "stop"):
            self._owed_step = step
        return self._owed_step is not None

    def open_slots(self) -> tuple[int | None, list[int]]:
        """Which slot has a copy to go on from, and the descriptors of all."""
        assert self._socket
        with self._lock:
            self.tell({"type": "memory", "action": "open"})
            reply, descriptors, *_ = socket.recv_fds(self._socket, 4096, 8)
        if not reply:
            raise SystemExit(1)
        return json.loads(reply)["newest"], descriptors

    def ask_about_memory(self, action: str, fields: Mapping[str, object]) -> Any:
        return json.loads(self._exchange(_encode({"type": "memory", "action": action, **fields})))

    def owes_a_save(self) -> bool:
        return self._owed_step is not None

    def step_to_save(self) -> int | None:
        """As ddpl counts it."""
        return None if self._owed_step is None else self._last_step

    def confirm_save(self, step: int, error: str | None) -> bool:
        """Whether to exit."""
        if self._owed_step is None:
            return False
        if step != self._owed_step:
            raise ValueError(f"the checkpoint was due at step {self._owed_step}, not at step {step}")
        self._owed_step = None
        if trial:
            self._wait_for_all_ranks()
            return True
        line = _encode({"type": "saved", "step": self._last_step, "error": error})
        return bool(json.loads(self._exchange(line))["type"] == "stop")

    def _wait_for_all_ranks(self) -> None:
        self.tell({"type": "put", "key": f"saved/{os.environ['RANK']}", "value": ""})
        for rank in range(int(os.environ["WORLD_SIZE"])):
            self._exchange(b'{"type":"get","key":"saved/%d"}\n' % rank)


channel = Channel()
