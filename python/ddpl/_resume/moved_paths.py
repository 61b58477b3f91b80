"""A checkpoint in another run directory than it was made in, as a branch's: its paths must follow."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .objects import some_of


def spellings_of(run_dir: Path) -> list[str]:
    """As a script may have it."""
    return [str(run_dir), os.path.realpath(run_dir), os.path.relpath(run_dir)]


class MovedPaths:
    def __init__(self, old: list[str], run_dir: Path) -> None:
        new = spellings_of(run_dir)
        # A bare name could be any text.
        self._pairs = [(a, b) for a, b in zip(old, new) if a != b and a != "."]
        self._files: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def follow(self, node: Any) -> Any:
        """`node` is a part of a checkpoint's JSON."""
        if isinstance(node, list):
            return [*map(self.follow, node)]
        if isinstance(node, dict):
            is_tensor = next(iter(node), None) in ("tensor", "shard", "numpy")
            return node if is_tensor else {key: self.follow(it) for key, it in node.items()}
        for old, new in self._pairs if isinstance(node, str) else ():
            if node.startswith(f"{old}/") or (node == old and "/" in old):
                self._files[node] = new + node[len(old) :]
                return self._files[node]
        return node

    def bring_files(self, made: float, say: Callable[[str], None]) -> None:
        """Copies those that the state names, since a link would let the script write to the old one."""
        changed = []
        for old, new in self._files.items():
            if os.path.isfile(old) and not os.path.exists(new):
                if os.stat(old).st_mtime > made:
                    changed.append(old)
                    continue
                os.makedirs(os.path.dirname(new), exist_ok=True)
                shutil.copy2(old, new)
        if changed:
            say(f"{some_of(changed)} has changed since that checkpoint, so this run has no copy of it")
