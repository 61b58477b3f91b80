"""What `--keep` and the like ask for, and the marks of run_dir/kept.rs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import _names

_RULES = json.loads(os.environ.get("_DDPL_KEEP", "{}"))
NEWEST: int | None = _RULES.get("newest")
BEST: str | None = (_RULES.get("best") or {}).get("name")
IS_MAX = bool((_RULES.get("best") or {}).get("is_max"))
MARKS_STEPS = bool(BEST or _RULES.get("every"))


def marked_steps(run_dir: Path, saved: Iterable[int]) -> set[int]:
    """Those of the saved steps that no save may remove."""
    marks, steps = set(_names.listed(run_dir / "kept")), sorted(saved)
    best = [it for it in steps if f"best-{it}" in marks][-1:]
    return {*best, *(it for it in steps if marks & {f"milestone-{it}", f"pinned-{it}"})}


def parent_of(run_dir: Path) -> dict[str, Any] | None:
    path = run_dir / "parent.json"
    return json.loads(path.read_bytes()) if _names.exists(path) else None


def parents_step(run_dir: Path) -> int | None:
    """The step of the checkpoint with which `--from` has begun this run."""
    return (parent_of(run_dir) or {}).get("step")
