"""Adjusts a library when the script imports it, and never imports it from here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_adjustments: dict[str, list[Callable[[Any], None]]] = {}


class AfterImport:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _adjustments:
            return None
        others = (
            finder for finder in sys.meta_path if finder is not AfterImport and hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # A directory of W&B's output has no code, and a loader that is not a file's may be shared.
        if spec is None or not hasattr(spec.loader, "path"):
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            for adjust in _adjustments[name]:
                _adjust(name, adjust, module)

        spec.loader.exec_module = exec_module
        return spec


def _adjust(name: str, adjust: Callable[[Any], None], module: Any) -> None:
    try:
        adjust(module)
    except AttributeError as error:
        print(f"ddpl: cannot follow this version of {name}: {error}", file=sys.stderr)


def after_import(name: str, adjust: Callable[[Any], None]) -> None:
    if not _adjustments:
        sys.meta_path.insert(0, AfterImport)
    _adjustments.setdefault(name, []).append(adjust)
    # A warm Python has imported it already.
    if name in sys.modules:
        _adjust(name, adjust, sys.modules[name])
