"""A worker's side of `ddpl verify`: it leaves a trace of each step, and stops where it is told to."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ._written_files import WrittenFiles

VARIABLE = "_DDPL_TRIAL"


class Trial:
    def __init__(
        self, traces: str, steps: int, leg: int, stop: int | None, end: int | None, **_: Any
    ) -> None:
        """It saves and exits at the step `stop`. It just exits at `end`, or after `steps` reports."""
        self._path = Path(traces, f"{os.environ.get('RANK', '0')}.jsonl")
        self._steps_left, self._stop, self._end, self._is_first_leg = steps, stop, end, leg == 0
        # While the code above a resumed loop runs a second time.
        self.is_replaying = False
        self.batches_in_an_epoch = math.ceil(0.4 * steps)
        WrittenFiles(Path(traces, "files"), only_old=False).watch()

    def record(self, step: int, entries: Iterable[Mapping[str, Any]]) -> None:
        with self._path.open("a") as trace:
            trace.writelines(json.dumps({"step": step, **entry}) + "\n" for entry in entries)

    def leave_out(self, path: Path) -> None:
        """That file is not compared."""
        self.record(0, [{"kind": "left out", "name": os.path.realpath(path), "value": None}])

    def begin(self, step: int) -> None:
        if self._is_first_leg and step > 0:
            sys.exit(
                f"this script has resumed from step {step} of a checkpoint of its own, which ddpl verify must"
                " not touch. Have it keep its checkpoints under ddpl.run_dir()"
            )
        self._is_first_leg = False

    def is_stop(self, step: int) -> bool:
        self.record(step, [{"kind": "step", "name": "the step", "value": step}])
        self._steps_left -= 1
        if self._steps_left == 0 or (self._end is not None and step >= self._end):
            raise SystemExit(0)
        return self._stop is not None and step >= self._stop


trial = Trial(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
