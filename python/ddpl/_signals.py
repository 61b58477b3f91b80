"""Outliving the signals that some clusters send to every process of a job."""

from __future__ import annotations

import os
import signal
import threading
from types import FrameType


def _carry_on(number: int, frame: FrameType | None) -> None:
    """Unlike an ignored signal, a handled one is back to normal in the programs that this one runs."""


def survive(*signals: signal.Signals, replace_handlers: bool = False) -> None:
    if threading.current_thread() is not threading.main_thread():
        return
    for number in signals:
        if replace_handlers or signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _carry_on)


# A pool ends its processes with TERM, perhaps before they have run at all. So it is held back
# across a fork, until the child has the default again.
_forking = threading.local()


def _hold_term() -> None:
    is_handled = signal.getsignal(signal.SIGTERM) is _carry_on
    _forking.holds = is_handled and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def _release_term() -> None:
    if getattr(_forking, "holds", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _restore_term() -> None:
    if signal.getsignal(signal.SIGTERM) is _carry_on:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _release_term()


os.register_at_fork(before=_hold_term, after_in_parent=_release_term, after_in_child=_restore_term)
