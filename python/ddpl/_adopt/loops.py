"""A loop of the running script, and the edits that make it one of ddpl's."""

from __future__ import annotations

import ast
import contextlib
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from .source import Edit, Source, inside

# They would count from the start again, so they go inside `run.batches`.
_COUNTING = (zip, itertools.islice, itertools.chain, itertools.cycle, iter, range, sorted, reversed, list)


@dataclass
class Loop:
    source: Source
    node: ast.For | ast.While
    # Those of its function, at an update of the weights.
    variables: dict[str, Any] = field(compare=False)

    def value_of(self, node: ast.expr) -> Any:
        """None unless the expression only looks something up."""
        if not any(
            isinstance(it, (ast.Call, ast.NamedExpr, ast.Yield, ast.comprehension)) for it in ast.walk(node)
        ):
            with contextlib.suppress(Exception):
                return eval(ast.unparse(node), dict(self.variables))
        return None

    def layers(self, after_line: int = 0) -> list[ast.expr]:
        """What a `for` goes over, what that wraps, and so on. Variables count if set after that line."""
        found = [self.node.iter] if isinstance(self.node, ast.For) else []
        while found and not isinstance(self.value_of(node := found[-1]), DataLoader):
            if isinstance(node, ast.Name) and (value := self._assigned(node, after_line)):
                found.append(value)
            elif isinstance(node, ast.Call) and node.args and not self._counts(node):
                found.append(node.args[0])
            else:
                break
        return found

    def _counts(self, call: ast.Call) -> bool:
        function = self.value_of(call.func)
        return any(function is it for it in (*_COUNTING, itertools.count, DataLoader)) or _is_trange(function)

    def _assigned(self, name: ast.Name, after_line: int) -> ast.expr | None:
        """The call that has last given that variable its value, as in `bar = tqdm(loader)`."""
        found = [
            it
            for it in inside(self.source.scope_of(self.node.lineno))
            if isinstance(it, ast.Assign)
            and ast.dump(it.targets[0]) == ast.dump(ast.Name(name.id, ast.Store()))
        ]
        earlier = [it for it in found if after_line < it.lineno and (it.end_lineno or 0) < name.lineno]
        # One under an `if` may not have run.
        blocks = self.source.around(self.node.lineno)
        if earlier and all(it in blocks for it in self.source.around(earlier[-1].lineno)[:-1]):
            return earlier[-1].value if isinstance(earlier[-1].value, ast.Call) else None
        return None

    def has_a_loader(self) -> bool:
        nodes = (it for layer in self.layers() for it in ast.walk(layer) if isinstance(it, ast.expr))
        return any(
            it is DataLoader or isinstance(it, DataLoader) for it in map(self.value_of, self._operands(nodes))
        )

    def _operands(self, nodes: Iterator[ast.expr]) -> Iterator[ast.expr]:
        """Without what is only measured, as in `range(len(loader))`."""
        measured: set[ast.AST] = set()
        for node in nodes:
            if isinstance(node, ast.Call) and self.value_of(node.func) is len:
                measured |= {*ast.walk(node)}
            if node not in measured:
                yield node

    def is_over_optimizers(self) -> bool:
        targets = ast.walk(self.node.target) if isinstance(self.node, ast.For) else ()
        names = (it.id for it in targets if isinstance(it, ast.Name))
        return any(isinstance(self.variables.get(it), torch.optim.Optimizer) for it in names)

    def counting_with(
        self, function: str, after_line: int, *, is_deep: bool
    ) -> tuple[int, list[Edit]] | None:
        """If it counts by one or is a `while`: the first line that would need `function`, and the edits."""
        source = self.source
        if isinstance(self.node, ast.While):
            if self.node.orelse:
                raise source.refuse(self.node.lineno, "this `while` has an `else`")
            header = f"for {source.free_name('_', '_round')} in {function}():"
            return self.node.lineno, source.while_to_for(self.node, header)
        call = self._core(after_line, is_deep=is_deep)
        if not isinstance(call, ast.Call) or any(isinstance(it, ast.Starred) for it in call.args):
            return None
        counter, arguments = self.value_of(call.func), [*map(ast.unparse, call.args)]
        if counter is range and len(arguments) <= 2:
            return call.lineno, [source.replace(call.func, function)]
        if counter is range and arguments[2] == "1":
            return call.lineno, [source.replace(call, f"{function}({', '.join(arguments[:2])})")]
        if counter is itertools.count and len(arguments) <= 1 and not call.keywords:
            return call.lineno, [
                source.replace(call, f"{function}({''.join(f'{it}, None' for it in arguments)})")
            ]
        if _is_trange(counter) and len(arguments) <= 2:
            return call.lineno, self._without_trange(call, counter.__module__, function)
        return None

    def _without_trange(self, call: ast.Call, module: str, function: str) -> list[Edit]:
        source, edits = self.source, self.source.wrap(_spanning(call.args), function)
        if isinstance(call.func, ast.Attribute):
            return [*edits, source.replace(call.func, f"{ast.unparse(call.func.value)}.tqdm")]
        if self.variables.get("tqdm") is sys.modules[module].tqdm:
            return [*edits, source.replace(call.func, "tqdm")]
        name = source.free_name("tqdm", "progress_bar")
        line = f"from {module} import tqdm" + f" as {name}" * (name != "tqdm")
        return [*edits, source.replace(call.func, name), importing(source, line, call.lineno)]

    def as_batches(self, function: str, after_line: int, *, is_deep: bool) -> tuple[int, list[Edit]]:
        node = self._core(after_line, is_deep=is_deep)
        return node.lineno, self.source.wrap(node, function)

    def _core(self, after_line: int, *, is_deep: bool) -> ast.expr:
        """What ddpl's loop is to stand for. Right around a loader, it finds its place without reading.

        `is_deep` takes the script's own wrappers for loggers. They may make the batches, though.
        """
        *wrappers, last = self.layers(after_line)
        is_known = isinstance(self.value_of(last), DataLoader) or (
            isinstance(last, ast.Call) and self._counts(last)
        )
        return (
            last
            if is_deep and is_known
            else next((it for it in wrappers if not self._is_transparent(it)), last)
        )

    def _is_transparent(self, node: ast.expr) -> bool:
        """Whether it gives one item for each of those that it wraps."""
        value = self.value_of(node.func if isinstance(node, ast.Call) else node)
        kind = value if isinstance(value, type) else type(value)
        return kind is enumerate or kind.__module__.partition(".")[0] == "tqdm"


def _is_trange(function: Any) -> bool:
    return getattr(function, "__name__", "") == "trange" and function.__module__.startswith("tqdm")


def _spanning(nodes: list[ast.expr]) -> ast.AST:
    last = nodes[-1]
    span = ast.copy_location(ast.Tuple(nodes, ast.Load()), nodes[0])
    span.end_lineno, span.end_col_offset = last.end_lineno, last.end_col_offset
    return span


def importing(source: Source, line: str, needed_at: int) -> Edit:
    """Below the last of the file's first imports."""
    body = source.tree.body
    user = source.around(needed_at)[0]
    above = itertools.takewhile(
        lambda it: not isinstance(it, (ast.FunctionDef, ast.ClassDef)), body[: body.index(user)]
    )
    imports = [it for it in above if isinstance(it, (ast.Import, ast.ImportFrom))]
    return source.insert_below(imports[-1], [line]) if imports else source.insert_above(user, [line])
