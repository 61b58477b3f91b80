"""The ways in which a script leaves an outermost loop early: `break`, `return` and `sys.exit(0)`."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import linecache
import signal
import sys
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any, NoReturn

from . import holders, interpreter
from .askers import Statement, generator_frames, refuse

_STOPPING_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _ForStatement:
    """As the script's source has it."""

    def __init__(self, node: ast.For, function: ast.FunctionDef | None) -> None:
        self.names = [it.id for it in ast.walk(node.iter) if isinstance(it, ast.Name)]
        self.ways_out = [found for it in node.body for found in _ways_out(it, breaks_leave=True)]
        self._node, self._function = node, function

    def block_of(self, way_out: ast.stmt) -> range:
        """The lines of the innermost block around it that keeps something on Python's stack."""
        blocks = [
            it
            for it in ast.walk(self._node)
            if isinstance(it, (ast.For, ast.With, ast.Try, ast.ExceptHandler))
        ]
        around = (_lines_of(it.body) for it in blocks if way_out.lineno in _lines_of(it.body))
        return min(around, key=len)

    def skips_code(self, way_out: ast.stmt) -> bool:
        """Whether other code would run if the loop simply came to its end."""
        if self._node.orelse or isinstance(way_out, ast.Break):
            return bool(self._node.orelse)
        body = self._function.body if self._function else []
        if self._node not in body:
            return True
        below = body[body.index(self._node) + 1 :] or [ast.Return(None)]
        return ast.unparse(below[0]) != ast.unparse(way_out)


def _lines_of(statements: list[ast.stmt]) -> range:
    return range(statements[0].lineno, (statements[-1].end_lineno or 0) + 1)


def _ways_out(node: ast.AST, *, breaks_leave: bool) -> Iterator[ast.stmt]:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and breaks_leave):
        yield node
    elif not isinstance(node, _DEFINITIONS):
        inner_body = node.body if isinstance(node, (ast.For, ast.While)) else []
        for child in ast.iter_child_nodes(node):
            yield from _ways_out(child, breaks_leave=breaks_leave and child not in inner_body)


@functools.cache
def _parse(source: str, line: int) -> _ForStatement | None:
    try:
        nodes = [*ast.walk(ast.parse(source))]
    except SyntaxError:
        return None
    for node in nodes:
        if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
            functions = (it for it in nodes if isinstance(it, ast.FunctionDef) and node in it.body)
            return _ForStatement(node, next(functions, None))
    return None


def _source_of(statement: Statement) -> _ForStatement | None:
    """None for a comprehension, and for code that is in no file."""
    return _parse("".join(linecache.getlines(statement.frame.f_code.co_filename)), statement.line)


def refuse_if_held(statement: Statement | None, own: FrameType) -> None:
    """A loop hears of a `break` by being dropped, so no variable may keep it."""
    source = statement and _source_of(statement)
    if not statement or not source or not source.ways_out:
        return
    frames = [own, *generator_frames(own)]
    variables = statement.frame.f_globals | interpreter.read_locals(statement.frame)
    for name in source.names:
        held = holders.within_reach(variables.get(name))
        if any(type(it) is GeneratorType and it.gi_frame in frames for it in held):
            refuse(
                statement.frame,
                f"`{name}` keeps it open, so nothing would save it when line {source.ways_out[0].lineno}"
                " leaves it. Call `enumerate` or `iter` in the `for` statement itself",
            )


def how_it_was_left(statement: Statement | None, own: FrameType) -> tuple[str, str | None] | None:
    """While the loop is being closed: `break`, as for `return` too, with its text; `exit`; or None."""
    if not statement or statement.frame not in interpreter.stack(own):
        return None
    if interpreter.is_leaving(statement.frame, statement.place):
        source = _source_of(statement)
        # The frame may be at the line of a `with` or a `finally` that it has left on the way.
        lines = interpreter.lines_before(statement.frame)
        taken = (
            it for line in lines for it in (source.ways_out if source else []) if line in _lines_of([it])
        )
        return "break", next(map(ast.unparse, taken), None)
    # An exit from a signal's handler comes at any moment, and means that the work is not done.
    if any(holders.is_own(getattr(it, "__globals__", {})) for it in _handlers()):
        return None
    exits = [it for it in gc.get_objects() if type(it) is SystemExit]
    return ("exit", None) if exits and not any(it.code for it in exits) else None


def way_out(statement: Statement | None, text: str | None) -> tuple[FrameType, int, range] | None:
    """The frame, line and block of the statement with that text, if a replay has to leave the loop by it."""
    source = statement and text and _source_of(statement)
    if not statement or not source:
        return None
    # The one that is in the fewest blocks is the soonest reached.
    same = sorted((it for it in source.ways_out if ast.unparse(it) == text), key=lambda it: it.col_offset)
    if not same or not source.skips_code(same[0]):
        return None
    return statement.frame, same[0].lineno, source.block_of(same[0])


def _handlers() -> Iterator[Any]:
    for handler in map(signal.getsignal, _STOPPING_SIGNALS):
        handler = getattr(handler, "func", handler)
        yield handler if hasattr(handler, "__globals__") else getattr(type(handler), "__call__", None)  # noqa: B004


@contextlib.contextmanager
def visible_exits() -> Iterator[None]:
    """Before Python 3.12, the exception of `sys.exit` is no object until it is caught."""

    def exit(code: Any = None, /) -> NoReturn:
        raise SystemExit(code)

    theirs, sys.exit = sys.exit, exit
    try:
        yield
    finally:
        sys.exit = theirs if sys.exit is exit else sys.exit
