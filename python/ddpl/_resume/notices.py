"""What the user is told of variables that a save cannot hold or that cost much, and when that is fatal."""

from __future__ import annotations

from collections.abc import Callable

from .changes import Changes
from .lost import Lost, remedy_for
from .marks import Given, label_of

_LARGE_BYTES, _SLOW_S = 64 << 20, 1.0


class Notices:
    def __init__(self, given: Given, say: Callable[[str], None]) -> None:
        self._given, self._say = given, say
        # The script is seeded, is the one that made the checkpoint, and allows no change.
        self.is_repeatable = False
        self._uses_of_lost: list[RuntimeError] = []
        self._has_spoken_of_size = self._has_spoken_of_time = False

    def lost(self, name: str) -> Lost:
        return Lost(name, self._uses_of_lost)

    def refuse_unrestorable(self, paths: list[str]) -> None:
        for name in (label_of(it) for it in paths if not self._given.ignores(it)):
            raise TypeError(f"training changes `{name}` in a way that ddpl cannot save. {remedy_for(name)}")

    def refuse_if_lost_was_used(self) -> None:
        if self._uses_of_lost:
            raise self._uses_of_lost[0]

    def note_difference(self, difference: str) -> None:
        """From an unbroken run. For a script that is not seeded, or was changed, there is no such run."""
        if self.is_repeatable:
            raise RuntimeError(
                f"{difference}. If the weights choose those, keep the choice in a variable that is set in"
                " the loop or below it. To go on all the same, start the script with --allow-changes"
            )
        self._say(f"{difference}, so this run may repeat or miss samples")

    def name_the_lost(self, changes: Changes) -> None:
        for name in map(label_of, changes.lost):
            self._say(
                f"training has changed `{name}`, which cannot be saved, so a resumed script stops if it"
                f" reads that. {remedy_for(name)}"
            )

    def tell_of(self, changes: Changes) -> None:
        self.name_the_lost(changes)
        for name in map(label_of, changes.unrestorable):
            self._say(f"`{name}` cannot be saved, so a resume will stop. {remedy_for(name)}")
        if (seconds := sum(changes.seconds.values())) > _SLOW_S and not self._has_spoken_of_time:
            self._has_spoken_of_time, slowest = True, max(changes.seconds, key=changes.seconds.__getitem__)
            self._say(
                f"a save looks for changes for {seconds:.0f} s, mostly in `{slowest}`. If training leaves"
                f' that alone, say run.ignore("{slowest}")'
            )
        total = sum(changes.sizes.values())
        if total > _LARGE_BYTES and not self._has_spoken_of_size:
            self._has_spoken_of_size, largest = True, max(changes.sizes, key=changes.sizes.__getitem__)
            self._say(
                f"a save holds {total / 1e6:,.0f} MB of variables, with {changes.sizes[largest] / 1e6:,.0f}"
                f' MB in `{largest}`. If no later step reads that, say run.ignore("{largest}")'
            )
