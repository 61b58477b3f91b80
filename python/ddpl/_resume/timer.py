"""When to save in a script that ddpl did not start."""

from __future__ import annotations

import time

from .ranks import Ranks

SAVE_EVERY_S = 600.0
_LOOK_EVERY_S = 5.0


class Timer:
    """Rank 0's clock decides. It also says at which step all ranks look again, so most steps cost nothing."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._steps_left, self._interval = ranks, 1, 1
        self._saved_at = self._looked_at = time.monotonic()

    def is_due(self) -> bool:
        self._steps_left -= 1
        if self._steps_left > 0:
            return False
        now = time.monotonic()
        fitting = self._interval * min(_LOOK_EVERY_S, SAVE_EVERY_S) / max(now - self._looked_at, 1e-9)
        interval = max(1, min(int(fitting), 2 * self._interval))
        is_due, self._interval = self._ranks.of_first((now - self._saved_at >= SAVE_EVERY_S, interval))
        self._steps_left, self._looked_at = self._interval, now
        return is_due

    def restart(self) -> None:
        self._saved_at = time.monotonic()
