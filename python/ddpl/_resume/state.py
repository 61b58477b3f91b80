"""All that one call of `ddpl.resume` saves, but for the place in the loops."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from . import checkpoint, divergence, holders, objects, settings
from .encoding import Encoder
from .generators import Generators, is_generator
from .marks import Given, label_of
from .optimizers import optimizer_of, parameters_of
from .ranks import Ranks
from .replay import Saved, digest_of_arguments
from .restoring import Restoration
from .scopes import Place
from .settings import Settings
from .torch_internals import is_fsdp1, is_fsdp2, local_optimizer
from .updates import Updates
from .value_reader import ValueReader
from .variables import Variables


def digest_of_script(frames: Sequence[FrameType], ranks: int) -> str:
    files = dict.fromkeys(it.f_code.co_filename for it in frames if holders.is_own(it.f_globals))
    return hashlib.sha256(repr([sys.argv[1:], ranks, [*map(linecache.getlines, files)]]).encode()).hexdigest()


def given_by(passed: dict[str, Any], values: dict[Any, Any]) -> Given:
    given = Given({"run.state": values, **passed}, {id(values)}, {}, set())
    for value in passed.values():
        if is_generator(value):
            given.saved.add(id(value))
        elif isinstance(value, nn.Module):
            is_flat = any(map(is_fsdp1, value.modules()))
            tensors = [*value.buffers()] if is_flat else [*value.state_dict(keep_vars=True).values()]
            given.saved.update(map(id, [*value.parameters(), *tensors]))
            given.kept += [*value.parameters(), *tensors]
            sizes = [it.shape for it in value.parameters() if not nn.parameter.is_lazy(it)]
            given.weight_shapes.update([*map(tuple, sizes), (sum(it.numel() for it in sizes),)])
        elif optimizer := optimizer_of(value):
            for each in (optimizer, local_optimizer(optimizer)):
                given.saved.update(
                    map(id, [each.state, each.param_groups, each.defaults, *each.param_groups])
                )
                given.attributes[id(each)] = {"state", "_opt_called", "_step_count", "param_groups"}
            if local_optimizer(optimizer) is not optimizer:
                given.attributes[id(optimizer)] = {*vars(optimizer)}
        elif isinstance(state := value.state_dict(), dict):
            given.attributes[id(value)] = {*state}
    return given


def _tensors_in(value: Any) -> set[int]:
    if isinstance(value, torch.Tensor):
        return {id(value)}
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return set[int]().union(*map(_tensors_in, items))


class TrainingState:
    def __init__(self, passed: dict[str, Any], frames: Sequence[FrameType], ranks: Ranks, seed: int) -> None:
        self.values: dict[Any, Any] = {}
        self.objects = {name: it for name, it in passed.items() if not is_generator(it)}
        self._names, self._ranks = sorted(passed), ranks
        self.gpu = objects.gpu_of(passed.values())
        self.generators = Generators({name: it for name, it in passed.items() if is_generator(it)}, self.gpu)
        self.check()
        self.updates = Updates(filter(None, map(optimizer_of, passed.values())), passed.values())
        self.given = given_by(passed, self.values)
        self._leave_to_state_dicts()
        self.variables = Variables(self.given, self.values, frames, ranks)
        self.script = digest_of_script(frames, ranks.count)
        # Runs with the same script, seed and Python do the same.
        self._repeats_with = f"{seed} {sys.version_info.minor}"
        # From the restoring of the loop's data until that of the variables, which share its parts.
        self._reader: ValueReader | None = None
        self._firsts = {name: settings.firsts_of(it) for name, it in self.objects.items()}
        self._outlines = {
            name: objects.outline(it, objects.state_of(it)) for name, it in self.objects.items()
        }
        self._finite_check = divergence.FiniteCheck(())
        # With the checkpoint that they are for.
        self._settings: tuple[Saved, Settings] | None = None

    def check(self) -> None:
        for name, value in self.objects.items():
            objects.check(name, value)
        Encoder().encode(self.values, "run.state")

    def check_first_update(self, place: Place) -> None:
        self.check()
        self._leave_to_state_dicts()
        self.variables.check_first_update(place, self.updates.spent())

    def _trained(self) -> list[Any]:
        modules = (it for it in self.objects.values() if isinstance(it, nn.Module))
        return divergence.trained_by(modules, self.updates.optimizers())

    def find_trained(self, tensors: dict[str, torch.Tensor]) -> dict[str, bool]:
        return self._finite_check.among(tensors, self._trained())

    def sums_of_weights(self) -> list[float]:
        return divergence.sums_of(self._trained())

    @functools.cached_property
    def are_gradients_seen(self) -> bool:
        """FSDP may keep some where no save finds them."""
        modules = [it for it in self.objects.values() if isinstance(it, nn.Module)]
        return not any(is_fsdp1(it) or is_fsdp2(it) for module in modules for it in module.modules())

    def _leave_to_state_dicts(self) -> None:
        """An attribute whose tensors are in its object's state dict need not be found as a variable."""
        for name, value in self.objects.items():
            if not isinstance(value, nn.Module) and not optimizer_of(value):
                saved = _tensors_in(value.state_dict())
                for key, it in getattr(value, "__dict__", {}).items() if saved else ():
                    if (tensors := _tensors_in(it)) and tensors <= saved:
                        self.given.ignored.add(f"{name}.{key}")

    def mark(self, place: Place) -> None:
        self._leave_to_state_dicts()
        self.variables.mark(*place)
        self._finite_check = divergence.FiniteCheck(self._trained())
        for path, generator in self.variables.marks.generators.items():
            self.generators.add(path, generator)

    def _named_parameters(self) -> dict[str, Any]:
        modules = ((name, it) for name, it in self.objects.items() if isinstance(it, nn.Module))
        found = {path: it for path, it in self.variables.marks.values.items() if isinstance(it, torch.Tensor)}
        return found | {
            f"{name}.{key}": it for name, module in modules for key, it in module.named_parameters()
        }

    def collect(self, position: dict[str, Any], place: Place) -> dict[str, Any]:
        state = {name: objects.state_of(value) for name, value in self.objects.items()}
        notes = {name: self._notes_on(name, state[name]) for name in self.objects}
        self._leave_to_state_dicts()
        changes = self.variables.changes(*place, self.updates.spent())
        self.variables.notices.tell_of(changes)
        position |= {"generators": self.generators.snapshot(), "names": self._names, "notes": notes}
        position["first_numbers"] = self.variables.first_numbers(only_changed=True)
        position["arguments"] = digest_of_arguments(sys.argv[1:])
        position |= {"script": self.script, "repeats_with": self._repeats_with}
        return state | {
            "run.state": self.values,
            checkpoint.VARIABLES: changes.entries,
            "run.position": position,
        }

    def _notes_on(self, name: str, state: Any) -> dict[str, Any]:
        value = self.objects[name]
        notes = objects.notes_on(value) | {"firsts": self._firsts[name]}
        notes["is_reshaped"] = objects.outline(value, state) != self._outlines[name]
        if notes["is_reshaped"] and (optimizer := optimizer_of(value)):
            names = {id(it): key for key, it in self._named_parameters().items()}
            if not all(id(it) in names for it in parameters_of(optimizer)):
                raise TypeError(f"`{name}` has parameters of a new model that was not passed")
            notes["parameters"] = [
                [names[id(it)] for it in group["params"]] for group in optimizer.param_groups
            ]
        return notes

    @contextlib.contextmanager
    def _reading(self, saved: Saved) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{saved.checkpoint.place} does not fit this script: {error}. Undo the change, or start"
                " afresh in another run directory"
            ) from None
        finally:
            saved.restorer.close()

    def take_settings(self, saved: Saved) -> None:
        with self._reading(saved):
            objects.compare_names(saved.position["names"], self._names)
            read = functools.partial(saved.restorer.read, on_host=True, copies=False)
            self._settings = saved, Settings(self.objects, saved.position["notes"], read, self._ranks.say)

    def load_objects(self, saved: Saved, *, are_all_made: bool = False) -> None:
        """One that training has reshaped must wait until the script has made all its parts."""
        with self._reading(saved):
            objects.compare_names(saved.position["names"], self._names)
            for name, value in self.objects.items():
                notes = saved.position["notes"][name]
                if notes.get("is_local") and saved.checkpoint.ranks != self._ranks.count:
                    raise ValueError(
                        f"`{name}` is in {saved.checkpoint.ranks} parts, and needs as many ranks"
                    )
                if are_all_made or not notes.get("is_reshaped"):
                    self._load_object(saved, name, value, notes)
                elif isinstance(value, nn.Module):
                    with contextlib.suppress(ValueError):
                        self._load_object(saved, name, value, notes)
            if not are_all_made:
                self._load_values(saved, deletes=False)

    def _load_values(self, saved: Saved, *, deletes: bool) -> None:
        values = saved.restorer.read("run.state", objects.only_sharded(self.values))
        objects.update_in_place(self.values, values, deletes=deletes)

    def _load_object(self, saved: Saved, name: str, value: Any, notes: dict[str, Any]) -> None:
        def amend(state: Any) -> Any:
            return (
                self._settings[1].amend(name, state)
                if self._settings and self._settings[0] is saved
                else state
            )

        try:
            if "parameters" in notes and (optimizer := optimizer_of(value)):
                known, groups = self._named_parameters(), optimizer.param_groups
                groups[len(notes["parameters"]) :] = []
                groups += [{} for _ in notes["parameters"][len(groups) :]]
                for group, names in zip(groups, notes["parameters"]):
                    group["params"] = [known[it] for it in names]
            saved.restorer.load(name, value, notes, amend)
        except (ValueError, RuntimeError, KeyError) as error:
            text = str(error) if f"`{name}" in str(error) else f"`{name}` cannot be loaded ({error})"
            raise ValueError(text) from error

    def is_same_script(self, saved: Saved) -> bool:
        return bool(saved.position.get("script") == self.script)

    def is_unchanged(self, saved: Saved) -> bool:
        """A change to a config file shows only in that the user has allowed it."""
        is_allowed = "DDPL_ALLOW_CHANGES" in os.environ or saved.is_parents
        return self.is_same_script(saved) and not is_allowed

    def compare_with(self, saved: Saved) -> None:
        self.variables.is_same_script = self.is_same_script(saved)
        is_seeded = saved.position.get("repeats_with") == self._repeats_with
        self.variables.notices.is_repeatable = self.is_unchanged(saved) and is_seeded

    def _refuse_disputed_variables(self, saved: Saved) -> None:
        """A number that the user has changed and training has too, such as a rate that decays by hand."""
        if self.is_unchanged(saved):
            return
        given = {it for firsts in self._firsts.values() for it in firsts.values() if type(it) is float}
        for word in sys.argv[1:]:
            with contextlib.suppress(ValueError):
                given.add(float(word.rpartition("=")[2]))
        fresh = self.variables.first_numbers(only_changed=False)
        for path, first in saved.position.get("first_numbers", {}).items():
            if fresh.get(path, first) != first and fresh[path] in given and not self.given.ignores(path):
                raise RuntimeError(
                    f"`{label_of(path)}` now starts at {fresh[path]} in place of {first}, but training has"
                    f' changed it too. To go on from {fresh[path]}, say run.ignore("{label_of(path)}") for'
                    " this one start"
                )

    def _restoration(self, saved: Saved, reader: ValueReader | None = None) -> Restoration:
        self._refuse_disputed_variables(saved)
        self.compare_with(saved)
        return Restoration(self.variables, saved.variables(), reader or ValueReader(self.variables, self.gpu))

    def restore_for_epoch(self, saved: Saved) -> None:
        """So that the code above the inner loop does what it did the first time."""
        starts = saved.position["starts"]
        with self._reading(saved):
            self._restoration(saved).for_the_epoch(starts.get("counts", {}))
        self.generators.restore(starts.get("epoch", {}))

    def restore_inner_end(self, saved: Saved, inner: int, place: Place) -> None:
        """So that the code below a finished loop of this epoch has what that loop left."""
        with self._reading(saved):
            self._restoration(saved).go_to_moment(inner, place)
        self.variables.keep_moment(inner, place[0])

    def restore_data(self, saved: Saved, place: Place) -> None:
        if self.is_unchanged(saved):
            self._reader = ValueReader(self.variables, self.gpu)
            self._reader.frames = self.variables.inner_scopes(*place)
            with self._reading(saved):
                self._restoration(saved, self._reader).data(self.variables.data)

    def restore(self, saved: Saved, place: Place) -> list[str]:
        """The code before this point has run a second time, and must leave no mark. Returns the variables."""
        restored, reader, self._reader = [], self._reader, None
        if self._settings:
            self._settings[1].keep_what_the_script_has_set()
        with self._reading(saved):
            self._load_values(saved, deletes=self.is_same_script(saved))
            if saved.has_variables:
                restored = self._restoration(saved, reader).at(place)
        self.load_objects(saved, are_all_made=True)
        for name, value in self.objects.items():
            objects.restore_modes(value, saved.position["notes"][name])
        if saved.is_new_rank:
            # Two ranks must not draw the same numbers.
            self.generators.branch(saved.steps_of_all_calls * self._ranks.count + self._ranks.rank)
        else:
            self.generators.restore(saved.position["generators"])
        return restored
