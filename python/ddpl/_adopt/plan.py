"""From the loops around the updates that were seen, to the patches that are worth trying."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import objects
from .loops import Loop, importing
from .source import Edit, Source

_LINE_LENGTH = 100


@dataclass
class Training:
    """An outermost loop, and those in it that go over batches or steps."""

    outer: Loop
    inner: list[Loop]


def training_of(loops: list[Loop], around_the_optimizer: int) -> Training:
    """`loops` are around an update, from the outermost. Its optimiser was made inside the first few."""
    loops = [it for it in loops if not it.is_over_optimizers()]
    # They go over folds or trials, unless each epoch has a new optimiser.
    first = min(around_the_optimizer, len(loops) - 1)
    if first and loops[first].has_a_loader():
        first -= 1
    outer, *inner = loops[first:]
    if outer.has_a_loader():
        return Training(outer, [])
    with_loader = next((it for it in inner if it.has_a_loader()), None)
    if with_loader and with_loader is not inner[0]:
        raise inner[0].source.refuse(
            inner[0].node.lineno,
            f"this loop is between the batches and the loop at line {outer.node.lineno}, so it is not clear"
            " which of the two counts the epochs",
        )
    # Several loops with no loader are one step's, as in reinforcement learning.
    return Training(outer, inner[:1] if with_loader or len(inner) == 1 else [])


def merged(trainings: list[Training]) -> list[Training]:
    """An update right in the outer loop makes each of its rounds a step, as where a critic has several."""
    found = []
    for outer in _unique([it.outer for it in trainings]):
        its = [it.inner for it in trainings if it.outer == outer]
        inner = _unique([loop for it in its for loop in it])
        found.append(Training(outer, inner if all(its) else [it for it in inner if it.has_a_loader()]))
    return found


def _unique(loops: list[Loop]) -> list[Loop]:
    return [it for at, it in enumerate(loops) if it not in loops[:at]]


def _edits(training: Training, stepped: list[Any], *, is_deep: bool) -> Iterator[Edit]:
    outer, source = training.outer, training.outer.source
    run, scope = source.free_name("run", "ddpl_run"), source.scope_of(outer.node.lineno)
    if training.inner:
        if not (found := outer.counting_with(f"{run}.epochs", 0, is_deep=True)):
            raise source.refuse(
                outer.node.lineno, "this loop over the epochs is no `while`, and does not count by one"
            )
    else:
        found = outer.counting_with(f"{run}.steps", 0, is_deep=is_deep) or outer.as_batches(
            f"{run}.batches", 0, is_deep=is_deep
        )
    line, edits = found
    statement = source.around(line)[-1]
    yield importing(source, "import ddpl", line)
    yield source.insert_above(
        statement, _call(run, objects.arguments(outer, line, stepped), source.indent_of(statement))
    )
    yield from edits
    for loop in training.inner:
        is_beside = loop.source is source and source.scope_of(loop.node.lineno) is scope
        owner, after_line = (run, outer.node.lineno) if is_beside else ("ddpl", 0)
        counting = loop.counting_with(f"{owner}.steps", after_line, is_deep=is_deep)
        yield from (counting or loop.as_batches(f"{owner}.batches", after_line, is_deep=is_deep))[1]
        if loop.source is not source or loop.node.lineno < line:
            yield importing(loop.source, "import ddpl", loop.node.lineno)


def _call(run: str, arguments: list[str], indent: str) -> list[str]:
    line = f"{run} = ddpl.resume({', '.join(arguments)})"
    if len(indent + line) <= _LINE_LENGTH:
        return [line]
    deeper = "\t" if "\t" in indent else "    "
    return [f"{run} = ddpl.resume(", *(f"{deeper}{it}," for it in arguments), ")"]


def patched_files(trainings: list[Training], stepped: list[Any]) -> list[dict[str, bytes]]:
    """The best comes first. The others leave more of the script's wrappers and loops alone."""
    sources = {loop.source.path: loop.source for it in trainings for loop in (it.outer, *it.inner)}
    for loop in (loop for it in trainings for loop in (it.outer, *it.inner)):
        if os.path.relpath(loop.source.path).startswith("../"):
            raise loop.source.refuse(
                loop.node.lineno, "run ddpl adopt in a directory that has this file below it"
            )
    by_rounds = [Training(it.outer, [loop for loop in it.inner if loop.has_a_loader()]) for it in trainings]
    found = []
    for choice, is_deep in [(trainings, True), (trainings, False), (by_rounds, True)]:
        edits = [edit for it in choice for edit in _edits(it, stepped, is_deep=is_deep)]
        files = {
            path: _edited(source, edits)
            for path, source in sources.items()
            if any(it.path == path for it in edits)
        }
        found += [files] * (files not in found)
    return found


def _edited(source: Source, edits: list[Edit]) -> bytes:
    own = sorted((it for it in edits if it.path == source.path), key=lambda it: it.start)
    imports = [it for it in own if it.text.strip() == "import ddpl"]
    return source.edited(it for it in own if it not in imports[1:] or it == imports[0])


def lines_not_seen(trainings: list[Training], seen: dict[Source, set[int]]) -> list[str]:
    """Where the same files call `backward` apart from what has been seen, as in a later phase."""
    loops = [it.outer for it in trainings]
    found = []
    for source, lines in seen.items():
        blocks = [it.node for it in loops if it.source is source]
        blocks += [
            source.scope_of(it) for it in lines if not any(block in source.around(it) for block in blocks)
        ]
        for node in ast.walk(source.tree):
            if isinstance(node, ast.Attribute) and node.attr == "backward":
                around = source.around(node.lineno)
                is_in_a_loop = any(isinstance(it, (ast.For, ast.While)) for it in around)
                if is_in_a_loop and not any(it in around for it in blocks):
                    found.append(f"{os.path.relpath(source.path)}:{node.lineno}")
    return found
