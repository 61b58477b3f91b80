"""A Python file, and edits that leave the rest of its bytes as they are."""

from __future__ import annotations

import ast
import difflib
import io
import itertools
import os
import re
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class NotUnderstoodError(Exception):
    pass


class Edit(NamedTuple):
    """Its offsets count the bytes of UTF-8, as those of `ast` do."""

    path: str
    start: int
    end: int
    text: str


class Source:
    def __init__(self, path: str) -> None:
        self.path, data = path, Path(path).read_bytes()
        self._encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        text = data.decode(self._encoding)
        self.tree, self._utf8 = ast.parse(text), text.encode()
        self._lines = self._utf8.splitlines(keepends=True)
        self._line_starts = [0, *itertools.accumulate(map(len, self._lines))]
        self._newline = "\r\n" if self._lines[0].endswith(b"\r\n") else "\n"

    def refuse(self, line: int, why: str) -> NotUnderstoodError:
        text = self._lines[line - 1].decode().strip()
        return NotUnderstoodError(f"{os.path.relpath(self.path)}:{line}: {why}\n    {text}")

    def around(self, line: int) -> list[Any]:
        """The statements that have that line in them, from the outermost."""
        found = (it for it in ast.walk(self.tree) if isinstance(it, ast.stmt))
        return [it for it in found if it.lineno <= line <= (it.end_lineno or 0)]

    def scope_of(self, line: int) -> Any:
        return next((it for it in reversed(self.around(line)) if isinstance(it, FUNCTIONS)), self.tree)

    def free_name(self, *choices: str) -> str:
        """The first that the file does not read or define."""
        taken: set[str | None] = set()
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Name) and (node.id != "_" or isinstance(node.ctx, ast.Load)):
                taken.add(node.id)
            elif not isinstance(node, ast.keyword):
                taken |= {getattr(node, it, None) for it in ("name", "asname", "arg")}
        numbered = (f"{choices[-1]}_{number}" for number in itertools.count(2))
        return next(it for it in itertools.chain(choices, numbered) if it not in taken)

    def _span(self, node: Any) -> tuple[int, int]:
        start = self._line_starts[node.lineno - 1] + node.col_offset
        return start, self._line_starts[node.end_lineno - 1] + node.end_col_offset

    def indent_of(self, statement: ast.stmt) -> str:
        before = self._lines[statement.lineno - 1][: statement.col_offset]
        if before.strip():
            raise self.refuse(statement.lineno, "put each statement of this line on a line of its own")
        return before.decode()

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.path, *self._span(node), text)

    def wrap(self, node: ast.AST, function: str) -> list[Edit]:
        start, end = self._span(node)
        return [Edit(self.path, start, start, f"{function}("), Edit(self.path, end, end, ")")]

    def _insert(self, line: int, indent: str, lines: Iterable[str]) -> Edit:
        start = self._line_starts[line - 1]
        return Edit(self.path, start, start, "".join(indent + it + self._newline for it in lines))

    def insert_above(self, statement: ast.stmt, lines: Iterable[str]) -> Edit:
        """And above its comment."""
        line, indent = statement.lineno, self.indent_of(statement)
        line = min([line, *(it.lineno for it in getattr(statement, "decorator_list", []))])
        # The first two lines may be for the shell, or name the encoding.
        while line > 3 and self._lines[line - 2].startswith(f"{indent}#".encode()):
            line -= 1
        return self._insert(line, indent, lines)

    def insert_below(self, statement: ast.stmt, lines: Iterable[str]) -> Edit:
        return self._insert((statement.end_lineno or 0) + 1, "", lines)

    def while_to_for(self, loop: ast.While, header: str) -> list[Edit]:
        start, test_end = self._span(loop)[0], self._span(loop.test)[1]
        colon = re.compile(rb"(?:[\s)\\]|#.*)*:").match(self._utf8, test_end)
        assert colon
        edits = [Edit(self.path, start, colon.end(), header)]
        if not (isinstance(loop.test, ast.Constant) and loop.test.value):
            test = self._utf8[start + len("while") : colon.end() - 1].decode().strip()
            is_bare = self._utf8[test_end : colon.end() - 1].strip() == b""
            needs_brackets = is_bare and not isinstance(loop.test, (ast.Name, ast.Attribute, ast.Call))
            indent = self.indent_of(loop.body[0])
            deeper = indent.removeprefix(self.indent_of(loop))
            lines = [f"if not ({test}):" if needs_brackets else f"if not {test}:", f"{deeper}break"]
            edits.append(self._insert(self._utf8.count(b"\n", 0, colon.end()) + 2, indent, lines))
        return edits

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """Of two insertions at one place, the earlier comes first."""
        pieces, done = [], 0
        for edit in sorted(dict.fromkeys(edits), key=lambda it: (it.start, it.end)):
            pieces += [self._utf8[done : edit.start].decode(), edit.text]
            done = edit.end
        return "".join([*pieces, self._utf8[done:].decode()]).encode(self._encoding)


def inside(scope: ast.AST) -> Iterator[Any]:
    """The nodes of a function or a module, but not those of the functions and classes in it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from inside(node)


def patch(path: str, old: bytes, new: bytes) -> bytes:
    """With no header of git's, `git apply` takes the path from the working directory, as `patch` does."""
    # A tab ends a name that has spaces.
    names = (os.fsencode(f"{side}/{os.path.relpath(path)}" + "\t" * (" " in path)) for side in "ab")
    sides = (io.BytesIO(it).readlines() for it in (old, new))
    lines = difflib.diff_bytes(difflib.unified_diff, *sides, *names)  # type: ignore[arg-type]
    return b"".join(it if it.endswith(b"\n") else it + b"\n\\ No newline at end of file\n" for it in lines)
