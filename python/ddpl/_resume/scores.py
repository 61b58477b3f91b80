"""Which checkpoint a value for `--keep-best` belongs to, where that is not the next reported step's."""

from __future__ import annotations

import math
from collections.abc import Callable

from .. import _kept
from .._channel import channel
from .ranks import Ranks


def _credit(step: int | None) -> None:
    """Without a step, the score counts for none."""
    channel.unreported_score = None
    channel.tell({"type": "scored", "step": step})


class Scores:
    def __init__(self, sums_of_weights: Callable[[], list[float]], ranks: Ranks) -> None:
        self._sums_of_weights, self._ranks = sums_of_weights, ranks
        self._lowest_cost = math.inf

    def loop_begins(self) -> None:
        channel.on_score = None
        if channel.unreported_score is not None:
            _credit(None)

    def loop_ends(self, step: int) -> None:
        """Its last save is of that step. The script may go on to other weights, or another model."""
        if not _kept.BEST or self._ranks.rank > 0:
            return
        saved = self._sums_of_weights()

        def judge() -> None:
            is_saved = self._sums_of_weights() == saved
            if not is_saved:
                self._ranks.say(f"no checkpoint has the weights of this `{_kept.BEST}`, so it is no best")
            _credit(step if is_saved else None)

        channel.on_score = judge
        if channel.unreported_score is not None:
            judge()

    def save_if_better(self, step: int, save: Callable[[], None]) -> None:
        """At the end of an epoch whose last step had to be reported before its evaluation."""
        score = self._ranks.of_first(channel.unreported_score)
        if score is None:
            return
        cost = -score if _kept.IS_MAX else score
        if is_better := cost < self._lowest_cost:
            self._lowest_cost = cost
            save()
        if self._ranks.rank == 0:
            _credit(step if is_better else None)
