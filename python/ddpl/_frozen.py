"""Has Python run the copy that `ddpl submit --freeze` has made, by whatever path it finds a module."""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

COPY = os.path.realpath(os.environ["_DDPL_FROZEN"])
TREE = os.path.join(COPY, "tree")
with open(os.path.join(COPY, "roots"), "rb") as file:
    ROOTS = [os.path.join(os.fsdecode(root), "") for root in file.read().split(b"\0")]


def in_copy(path: str) -> str | None:
    """Nothing for what the copy only links to, such as an environment inside the project."""
    real = os.path.realpath(path)
    if not os.path.join(real, "").startswith(tuple(ROOTS)):
        return None
    copy = TREE + real
    return copy if os.path.exists(copy) and os.path.realpath(copy) == copy else None


def find_in_copy(entry: str) -> Any:
    """For the entries of `sys.path` and of a package's `__path__`."""
    if copy := in_copy(entry):
        for hook in (hook for hook in sys.path_hooks if hook is not find_in_copy):
            with contextlib.suppress(ImportError):
                return hook(copy)
    raise ImportError


class EditableInstalls:
    """Their own finders name the files in the project."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(EditableInstalls) + 1 :]
        for finder in later:
            if spec := getattr(finder, "find_spec", lambda *_: None)(name, path, target):
                copy = spec.has_location and in_copy(spec.origin)
                return spec_from_file_location(name, copy) if copy else spec
        return None


def run_the_copy(words: list[str]) -> None:
    """A wrapper has started Python on the project's own file."""
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if script in words[1:] and script not in ("", "-c", "-m") and (copy := in_copy(script)):
        words[len(words) - len(sys.argv)] = copy
        os.execv(sys.executable, words)


def install(words: list[str]) -> None:
    run_the_copy(words)
    sys.path_hooks.insert(0, find_in_copy)
    sys.path_importer_cache.clear()
    # Behind the one for paths, so that ordinary imports cost nothing more.
    paths = [at for at, finder in enumerate(sys.meta_path) if getattr(finder, "__name__", "") == "PathFinder"]
    sys.meta_path.insert(paths[0] + 1, EditableInstalls)
