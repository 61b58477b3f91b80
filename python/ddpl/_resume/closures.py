"""Finding the code and the cells of a function that training has defined. Its code is never saved."""

from __future__ import annotations

import contextlib
import gc
import sys
import zlib
from collections.abc import Iterable
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from . import interpreter
from .values import ABSENT


def _fingerprint(code: CodeType) -> int:
    constants = [
        _fingerprint(it) if type(it) is CodeType else sorted(map(ascii, it)) if type(it) is frozenset else it
        for it in code.co_consts
    ]
    arguments = code.co_varnames, code.co_argcount, code.co_flags
    return zlib.crc32(code.co_code + ascii([code.co_names, constants, arguments]).encode())


def describe(code: CodeType) -> list[Any]:
    return [code.co_name, [*code.co_freevars], _fingerprint(code), code.co_firstlineno]


def _defined_in(code: CodeType) -> list[CodeType]:
    inner = [it for it in code.co_consts if isinstance(it, CodeType)]
    return inner + [found for it in inner for found in _defined_in(it)]


def find_code(description: list[Any], namespace: dict[str, Any], held: Iterable[Any]) -> CodeType | None:
    """In the running script, which may have been edited. `held` has the functions that it can reach."""
    roots = [it.f_code for it in interpreter.stack(sys._getframe()) if it.f_globals is namespace]
    classes = [it for it in namespace.values() if isinstance(it, type)]
    held = [*held, *namespace.values(), *(it for kind in classes for it in vars(kind).values())]
    functions = (it.__func__ if type(it) in (staticmethod, classmethod) else it for it in held)
    roots += [it.__code__ for it in functions if type(it) is FunctionType and it.__globals__ is namespace]
    codes = {it for root in roots for it in _defined_in(root) if [*it.co_freevars] == description[1]}
    # The same instructions do the same, on whichever line and under whichever name.
    if same := [it for it in codes if _fingerprint(it) == description[2]]:
        return same[0]
    codes = {it for it in codes if it.co_name == description[0]}
    on_its_line = [it for it in codes if it.co_firstlineno == description[3] or len(codes) == 1]
    return on_its_line[0] if len(on_its_line) == 1 else None


def contents_of_cell(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return ABSENT


def _fill(cell: CellType, contents: Any) -> None:
    if contents is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = contents


def is_variable_of(frame: FrameType, name: str, cell: CellType) -> bool:
    """A frame does not show its cells, only what is written to them."""
    if name not in (*frame.f_code.co_cellvars, *frame.f_code.co_freevars):
        return False
    contents, cell.cell_contents = contents_of_cell(cell), (probe := object())
    try:
        return interpreter.read_locals(frame).get(name) is probe
    finally:
        _fill(cell, contents)


def cell_of(frame: FrameType, name: str) -> CellType | None:
    if name not in (*frame.f_code.co_cellvars, *frame.f_code.co_freevars):
        return None
    contents, probe = interpreter.read_locals(frame).get(name, ABSENT), object()
    interpreter.write_local(frame, name, probe)
    holders = (it for it in gc.get_referrers(probe) if type(it) is CellType)
    cell = next(it for it in holders if is_variable_of(frame, name, it))
    _fill(cell, contents)
    return cell
