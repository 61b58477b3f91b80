"""Commands for gpu.py, none of which outlives the deadline of its part."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_INTERVAL_S = 0.01


class Failed(Exception):
    pass


def expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise Failed(complaint)


def execute(
    command: Sequence[object], deadline: float, code: int = 0, watch: Callable[[int], bool] | None = None
) -> str:
    """Returns all that it printed. `watch` is called with its pid until it answers True."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        words = list(map(str, command))
        job = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            while job.poll() is None and time.monotonic() < deadline:
                if watch and watch(job.pid):
                    watch = None
                time.sleep(POLL_INTERVAL_S)
        finally:
            if is_late := job.poll() is None:
                # ddpl's keepers then end its workers.
                os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        output.seek(0)
        printed = output.read()
    ending = "met its deadline" if is_late else f"exited with {job.returncode}, not {code}"
    expect(not is_late and job.returncode == code, f"{' '.join(words)}\n{ending}:\n{printed[-8000:]}")
    return printed


@dataclass
class Run:
    """One run directory, and the command that trains in it."""

    command: list[object]
    directory: Path
    deadline: float

    def reports(self) -> list[dict[str, float]]:
        path = self.directory / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def finish(self, *settings: str) -> bytes:
        execute([*self.command, *(f"--set={setting}" for setting in settings)], self.deadline)
        return (self.directory / "model.safetensors").read_bytes()

    def disturb(self, how: Callable[[int], None], code: int, is_due: Callable[["Run"], object]) -> str:
        """Calls `how` with the pid as soon as that is due."""

        def watch(pid: int) -> bool:
            if due := bool(is_due(self)):
                how(pid)
            return due

        return execute(self.command, self.deadline, code, watch)

    def interrupt(self, is_due: Callable[["Run"], object] = reports) -> int:
        """Returns the step that was saved."""
        self.disturb(lambda pid: os.kill(pid, signal.SIGINT), 128 + signal.SIGINT, is_due)
        return max(int(path.stem.removeprefix("step-")) for path in self.directory.glob("checkpoints/step-*"))

    def use_engines_of(self, other: "Run") -> "Run":
        """Two timings may choose engines that round differently."""
        for path in other.directory.glob("engines.json"):
            (self.directory / path.name).write_bytes(path.read_bytes())
        return self
