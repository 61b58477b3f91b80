"""Reading one object's state from a checkpoint, with no process group."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .checkpoint import MANIFEST, Checkpoint, DamagedCheckpoint, checked, newest
from .objects import Restorer, some_of


def load_weights(path: Path, name: str) -> dict[str, Any]:
    checkpoint: Checkpoint | None
    if (path / MANIFEST).exists():
        try:
            checkpoint = checked(path)
        except DamagedCheckpoint as error:
            raise RuntimeError(f"{path} is damaged: {error}") from None
    else:
        checkpoint = newest(path / "checkpoints") or newest(path)
    if checkpoint is None:
        raise FileNotFoundError(
            f"{path} is neither a checkpoint of ddpl.resume nor a run directory that has one"
        )
    names = [it for it in checkpoint.tree(0) if not it.startswith("run.")]
    if name not in names:
        raise KeyError(f"{checkpoint.place} has no `{name}`, only {some_of(names)}")
    restorer = Restorer(checkpoint, 0)
    if restorer.read("run.position")["notes"][name].get("is_local"):
        raise ValueError(
            f"{checkpoint.place} has `{name}` only in each rank's parts. Have the script write its state dict"
            " after the loop, and run it once more"
        )
    state: dict[str, Any] = restorer.read(name, on_host=True)
    checkpoint.close()
    return state
