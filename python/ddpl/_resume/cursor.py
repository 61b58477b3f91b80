"""The place in one outermost loop."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from types import FrameType
from typing import Any

from .askers import Askers
from .passes import Pass
from .replay import Position


@dataclass
class Cursor:
    at: Position
    length: int | None
    # Only in a loop of epochs.
    epoch_askers: Askers | None = None
    inner_loops: int = 0
    askers: Askers | None = None
    inner_length: int | None = None
    batches: Pass | None = None
    is_in_a_batch: bool = False
    # As they were when this epoch and this loop began.
    starts: dict[str, Any] = field(default_factory=dict)
    # The last step, as ddpl was told it. 0 if unknown.
    total: int | None = None
    owes_a_report: bool = False
    is_end_saved: bool = False
    is_stopping: bool = False

    def go_to_next_epoch(self) -> None:
        self.at, self.starts = Position(self.at.outer, self.at.epoch + 1), {}
        self.batches, self.askers, self.is_end_saved = None, None, False

    def position(self, own: FrameType | None) -> dict[str, Any]:
        """For a checkpoint. `own` is the loop's frame, while the script asks it for an item."""
        return {
            "at": asdict(self.at),
            "length": self.length,
            "inner_length": self.inner_length,
            "loader": self.batches.position() if self.batches else None,
            "lead": self.askers.lead if self.askers and own else 0,
            "counts": self.askers.counts(self.at.done, own) if self.askers else [],
            "epoch_counts": self.epoch_askers.counts(self.at.epoch, None) if self.epoch_askers else [],
            "starts": self.starts,
        }
