"""What training changes in the script's variables and objects, and no state dict holds."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import FrameType, FunctionType
from typing import Any

import torch

from .._resume import holders, objects, passes
from .._resume.checkpoint import digest_of
from .._resume.encoding import Encoder, decode
from .._resume.first_seeds import keep_first_seeds
from .._resume.generators import Generators
from .._resume.marks import label_of
from .._resume.ranks import Ranks
from .._resume.restoring import Restoration
from .._resume.state import digest_of_script, given_by
from .._resume.value_reader import ValueReader
from .._resume.value_writer import ValueWriter
from .._resume.values import ABSENT
from .._resume.variables import Variables

# They hold for one process. The last is keyed by addresses.
_LIGHTNINGS_OWN = ("_current_fx_name", "_trainer", "_metric_attributes")
# They say which weights vLLM has got, and a new vLLM has none of ours.
_TRLS_OWN = ("trainer._last_loaded_step", "trainer._last_vllm_sync_step")


def _names_used_by_libraries(value: object) -> set[str]:
    """The attributes that belong to the library classes from which the script's own derives."""
    kinds = (it for it in type(value).__mro__ if not holders.is_own_class(it))
    methods = [it for kind in kinds for it in vars(kind).values()]
    methods += [getattr(it, "__wrapped__", None) for it in methods]
    return {name for it in methods if hasattr(it, "__code__") for name in it.__code__.co_names}


class ScriptState:
    """`saved` have state dicts, which the trainer saves. Of `others`, the script's own classes count.

    `handed_over` has the trainer's functions and data, and `frames` are those that have called it.
    """

    def __init__(
        self,
        saved: Mapping[str, Any],
        others: Mapping[str, Any],
        handed_over: Mapping[str, Any],
        the_trainers: Iterable[Any],
        frames: Sequence[FrameType],
        ranks: Ranks,
    ) -> None:
        keep_first_seeds(ranks)
        given, self._ranks, self._gpu = given_by(dict(saved), {}), ranks, objects.gpu_of(saved.values())
        given.closed.update(map(id, the_trainers))
        given.handed_over.update(handed_over)
        for name, value in others.items():
            if holders.is_own_class(type(value)):
                known = value.state_dict() if passes.has_state(value) else ()
                given.attributes[id(value)] = {*known, *_names_used_by_libraries(value)}
                given.roots[name] = value
            else:
                given.closed.add(id(value))
        # It leads to the script's global variables, also where no class is the script's own.
        given.roots["__main__"] = sys.modules["__main__"]
        given.ignored.update(_TRLS_OWN, (f"{name}.{it}" for name in saved for it in _LIGHTNINGS_OWN))
        self._given, self._variables = given, Variables(given, {}, frames, ranks)
        # By their keys in a save.
        self._parts = {"variables": self._variables}
        self._variables.mark(frames, [])
        self._digest = digest_of_script(frames, ranks.count)
        self._generators = Generators(self._variables.marks.generators, self._gpu)

    def take_late(self, values: Mapping[str, Any]) -> None:
        """What a hook has made for the trainer since the start. It takes the place of the last such."""
        marks = self._variables.marks
        roots = {name: it for name, it in values.items() if id(it) not in marks.paths}
        # What the hook has put in a variable is restored there, in place. Only a function is made anew.
        made = self._variables.changes([], [], set()).made() if roots else []
        elsewhere = {*marks.paths, *(id(it) for it in made if type(it) is not FunctionType)}
        given = replace(self._given, roots=roots, handed_over={}, elsewhere=elsewhere)
        self._parts["late"] = late = Variables(given, {}, [], self._ranks)
        late.mark([], [])
        given.elsewhere = ()
        self._generators = Generators(marks.generators | late.marks.generators, self._gpu)

    def unsaved_among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those in which a save would see no change."""
        seen: list[Any] = []
        for part in self._parts.values():
            marks = part.marks
            seen += [*(it.value for it in marks.holders), *(it.value() for it in marks.stamps)]
            seen += [*marks.generators.values(), *marks.sources.values(), *part.changes([], [], set()).made()]
        identities = {*map(id, seen)}
        return {name: it for name, it in values.items() if id(it) not in identities}

    def collect(self) -> dict[str, Any]:
        entries = {key: self._entries_of(it) for key, it in self._parts.items()}
        return entries | {"generators": self._generators.snapshot(), "script": self._digest}

    def _entries_of(self, variables: Variables) -> Any:
        changes = variables.changes([], [], set())
        if names := {*map(label_of, [*changes.lost, *changes.unrestorable])}:
            self._ranks.say(f"training changes {objects.some_of(names)}, which a resume cannot restore")
            self._given.ignored |= names
            changes = variables.changes([], [], set())
        return changes.entries

    def describe(self, batches: list[Any]) -> Any:
        """Those that were made ahead of their steps, from variables that may have changed since."""
        writer = ValueWriter(self._variables.marks, {}, {})
        node = writer.write(batches)
        return None if writer.loss else node

    def batches_ahead(self, state: Mapping[str, Any]) -> list[Any]:
        """A script that was changed may want others."""
        is_unchanged = state.get("script") == self._digest and "DDPL_ALLOW_CHANGES" not in os.environ
        node = state.get("ahead") if is_unchanged else None
        return [*ValueReader(self._variables, self._gpu).read(node, ABSENT)] if node else []

    def restore(self, state: Mapping[str, Any], *, is_new_rank: bool, step: int, is_final: bool) -> None:
        """Inside an epoch, before the loader finds its place and again after, since that reads batches."""
        for key, variables in (it for it in self._parts.items() if it[0] in state):
            variables.is_same_script = state.get("script") == self._digest
            restoration = Restoration(variables, state[key], ValueReader(variables, self._gpu))
            if is_final:
                restoration.at(([], []))
            else:
                restoration.for_the_epoch({})
        if is_new_rank:
            # Two ranks must not draw the same numbers.
            self._generators.branch(step * self._ranks.count + self._ranks.rank)
        else:
            self._generators.restore(state["generators"])


def gather(own: Any, ranks: Ranks) -> dict[str, Any]:
    """All ranks' states as JSON and tensors, which `torch.load` takes with `weights_only`."""
    encoder = Encoder()
    tree = encoder.encode(own, "state")
    tensors = {name: it.detach().to("cpu", copy=True) for name, it in encoder.tensors.items()}
    if ranks.count > 1:
        digests = {name: digest_of(it) for name, it in tensors.items()}
        first = ranks.of_first(digests)
        tensors = {
            name: it for name, it in tensors.items() if ranks.rank == 0 or digests[name] != first.get(name)
        }
    trees, all_tensors = zip(*ranks.gather((tree, tensors)))
    return {"ranks": [*trees], "tensors": [*all_tensors]}


def of_rank(gathered: Mapping[str, Any], rank: int) -> Any:
    """A new rank gets an old one's."""
    rank %= len(gathered["ranks"])
    tensors: dict[str, torch.Tensor] = gathered["tensors"][0] | gathered["tensors"][rank]
    return decode(gathered["ranks"][rank], lambda node: copy.deepcopy(tensors[node["tensor"]].cpu()))
