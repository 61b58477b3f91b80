"""`ddpl verify`: runs a script twice unbroken and once with stops, and says where the traces part.

Its argument has the fields of `Trials`, as JSON.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from . import _first_seed
from ._file_digest import digest_of
from ._trial import VARIABLE
from ._written_files import WrittenFiles

FEWEST_STEPS = 4
# Of the steps of the unbroken run. The second is the end of a trial's second epoch.
STOPS = (0.55, 0.8)
# How much further than the unbroken runs from each other a resumed one may be from them.
NOISE_FACTOR = 10
OUTPUT_LINES_SHOWN = 30

NAMES_SHOWN = 5
# The second is that of the Hugging Face callback.
OWN_DIRECTORIES = {"checkpoints", "_ddpl"}
# A time or a speed is never the same twice. These may be such values, and only their two runs can tell.
MAY_VARY = ("variable", "logged", "file")

# The likeliest causes of a difference come before its effects.
CAUSES = {
    "batch": "The data's order or its augmentation differs. Look for a data set with a generator or a counter"
    " of its own in the loader's worker processes",
    "generator": "The script draws other numbers after a resume. Look for a draw that depends on state in a"
    " library, a thread or a file",
    "variable": "It depends on something that ddpl cannot restore, such as state in a library, a thread or a"
    " file. Keep that in a variable",
    "object": "Something that it depends on is not restored, such as state in a library, a thread or a file,"
    " or a variable that run.ignore leaves out",
    "logged": "If it is a sum over several steps, keep that with the saved state. Otherwise the data's order,"
    " a random generator or a scheduler is not restored",
    "step": "The script takes other steps after a resume. Check that it loads its checkpoint from under"
    " ddpl.run_dir(), and goes on from that step",
    "file": "Look for code that writes it afresh when the script starts, or keeps it open and buffered. A log"
    " that stays open gets the lines from above the inner loop twice, which does no harm",
}
REMEDIES = (
    "Give private generators a seed, and set PYTHONHASHSEED if the order of a set matters. On a GPU,"
    " call torch.use_deterministic_algorithms(True), set CUBLAS_WORKSPACE_CONFIG=:4096:8, and leave"
    " torch.backends.cudnn.benchmark off"
)


class Key(NamedTuple):
    step: int
    rank: int
    kind: str
    name: str
    # Counts the values of one name in one step.
    repeat: int

    def subject(self) -> str:
        forms = {"batch": "{}", "step": "{}", "logged": "the logged value `{}`", "file": "the file {}"}
        if self.kind == "generator" and self.name.endswith("'s"):
            return f"{self.name} generator"
        return forms.get(self.kind, "`{}`").format(self.name)

    def describe(self) -> str:
        return self.subject() + ("" if self.kind == "file" else f" at step {self.step}, on rank {self.rank}")


Trace = dict[Key, dict[str, Any]]


class VerifyError(Exception):
    pass


def read(directory: Path) -> Trace:
    trace: Trace = {}
    seen: Counter[tuple[int, int, str, str]] = Counter()
    for path in sorted(directory.glob("*.jsonl")):
        for entry in map(json.loads, path.read_text().splitlines()):
            key = entry["step"], int(path.stem), entry["kind"], entry["name"]
            seen[key] += 1
            trace[Key(*key, seen[key])] = entry
    return trace


def take_files(files: WrittenFiles, scratch: Path, run_dir: Path, left_out: set[str]) -> Trace:
    """Of those that a run has written. They are then put back as they were before it."""
    trace = {}
    for path in (Path(it) for it, *_ in files.noted()):
        is_ddpls = scratch in path.parents and (
            run_dir not in path.parents
            or run_dir / "logs" in path.parents
            or path.name == _first_seed.FILE
            or bool(OWN_DIRECTORIES & {*path.parts})
        )
        if path.is_file() and not is_ddpls and os.path.realpath(path) not in left_out:
            name = (
                f"{{run_dir}}/{path.relative_to(run_dir)}"
                if run_dir in path.parents
                else os.path.relpath(path)
            )
            trace[Key(sys.maxsize, 0, "file", name, 1)] = {"value": digest_of(path)}
    files.undo()
    return trace


def differences(expected: Trace, found: Trace) -> list[Key]:
    """The first is the likeliest cause. A variable may exist in only one run, but a step must be in both."""
    # By their spelling, in which NaN equals NaN.
    differing = [
        key for key in expected if key in found and repr(expected[key]["value"]) != repr(found[key]["value"])
    ]
    differing += [key for key in expected.keys() ^ found.keys() if key.kind == "step"]
    differing += [key for key in expected.keys() - found.keys() if key.kind == "file"]
    kinds = [*CAUSES]
    # A value that is logged during a step may bear the number of the one before.
    return sorted(
        differing, key=lambda key: (key.step + (key.kind == "logged"), kinds.index(key.kind), key.rank)
    )


def some(keys: list[Key]) -> str:
    subjects = [*dict.fromkeys(key.subject() for key in keys)]
    return ", ".join(subjects[:NAMES_SHOWN]) + f" and {len(subjects) - NAMES_SHOWN} more" * (
        len(subjects) > NAMES_SHOWN
    )


def distance(first: Trace, second: Trace) -> float:
    """The largest relative difference in the size of an object, or in a logged number."""
    measure = {"object": "size", "logged": "value"}
    pairs = [
        (first[key][measure[key.kind]], second[key][measure[key.kind]])
        for key in first.keys() & second.keys()
        if key.kind in measure
    ]
    numbers = [(a, b) for a, b in pairs if a != b and all(isinstance(it, (int, float)) for it in (a, b))]
    return max((abs(a - b) / max(abs(a), abs(b)) for a, b in numbers), default=0.0)


def verdict(first: Trace, second: Trace, resumed: Trace, stops: list[int]) -> tuple[int, str]:
    """The exit code, and what to say."""
    stopped = f"stopped at steps {' and '.join(map(str, stops))}"
    # A generator without a seed does no harm unless something depends on it.
    varying = [key for key in differences(first, second) if key.kind in (*MAY_VARY, "generator")]
    left_out = {(key.kind, key.name) for key in varying}
    first = {key: entry for key, entry in first.items() if (key.kind, key.name) not in left_out}
    if found := differences(first, second):
        key, unseeded = found[0], [it for it in varying if it.kind == "generator"]
        suspects = f" These differ too: {some(unseeded)}." if unseeded else ""
        noise, off = distance(first, second), distance(first, resumed)
        within = "within" if off <= NOISE_FACTOR * noise else "well outside"
        return 1, (
            f"This script is not deterministic: two unbroken runs first differ in {key.describe()}."
            f"{suspects}\n{REMEDIES}.\n"
            f"A run that was {stopped} is {within} that noise: its weights and logged values are off by up to"
            f" {off:.1e} of their size, and the unbroken runs' by {noise:.1e}."
        )
    if found := differences(first, resumed):
        key = found[0]
        others = [it for it in found if it[:3] == key[:3] and it.name != key.name]
        return 1, (
            f"This script does not resume exactly: a run that was {stopped} first differs in {key.describe()}"
            f"{f', and there also in {some(others)}' * bool(others)}.\n{CAUSES[key.kind]}."
        )
    compared = [key for key in first if key in resumed and key.step > stops[0]]

    def names(*kinds: str) -> str:
        return ", ".join(dict.fromkeys(f"`{key.name}`" for key in compared if key.kind in kinds))

    described = [
        names("object"),
        names("variable") and "the variables",
        names("generator") and "the random generators",
        names("batch") and "the batches",
        names("logged") and f"the logged {names('logged')}",
    ]
    parts = [part for part in described if part]
    not_compared = [key for key in varying if key.kind in MAY_VARY]
    caveat = f"\nNot compared, since two unbroken runs differ in them: {some(not_compared)}." * bool(
        not_compared
    )
    if not parts:
        return (
            1,
            "There is nothing to compare after the stop: use ddpl.resume, log a value such as the loss with"
            f" ddpl.log, or raise --steps.{caveat}",
        )
    parts += [some(files)] if (files := [key for key in compared if key.kind == "file"]) else []
    last = max(key.step for key in first if key.kind == "step")
    return (
        0,
        f"This script resumes exactly. A run that was {stopped} matches two unbroken ones up to step"
        f" {last}.\nCompared: {'; '.join(parts)}.{caveat}",
    )


@dataclass
class Trials:
    """Runs of the script. `before` and `after` are the words of `ddpl run` around more options."""

    scratch: Path
    steps: int
    seconds: float
    before: list[str]
    after: list[str]
    command: str = "verify"
    environment: dict[str, str] = field(default_factory=dict)

    def launch(
        self,
        name: str,
        title: str,
        *,
        leg: int = 0,
        stop: int | None = None,
        end: int | None = None,
        plan: str = "",
    ) -> Trace:
        """Each `leg` of a run goes on from the one before. With `plan`, `ddpl adopt` watches the script."""
        print(f"ddpl {self.command}: {title}", file=sys.stderr, flush=True)
        run_dir, traces = self.scratch / name, self.scratch / f"{name}-traces"
        traces.mkdir(parents=True, exist_ok=True)
        trial = {
            "traces": str(traces),
            "steps": self.steps,
            "leg": leg,
            "stop": stop,
            "end": end,
            "plan": plan,
        }
        command = [*self.before, f"--run-dir={run_dir}", "--max-restarts=0", "--requeue=never", *self.after]
        environment = os.environ | self.environment | {VARIABLE: json.dumps(trial)}
        with (self.scratch / "output").open("w+", errors="replace") as output:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            try:
                code, complaint = process.wait(self.seconds), "The script failed"
            except subprocess.TimeoutExpired:
                code, complaint = 1, f"The script took longer than --timeout, {self.seconds:g} s,"
            finally:
                # Its workers die with it.
                process.kill()
                process.wait()
            output.seek(0)
            if code != 0:
                ending = "".join(output.readlines()[-OUTPUT_LINES_SHOWN:])
                raise VerifyError(2 if code == 2 else 1, f"{ending}{complaint} in this part: {title}.")
        files = WrittenFiles(traces / "files", only_old=False)
        trace = read(traces)
        left_out = {key.name for key in trace if key.kind == "left out"}
        trace = {key: it for key, it in trace.items() if key.kind != "left out"}
        return trace | (take_files(files, self.scratch, run_dir, left_out) if stop is None else {})

    def verify(self) -> tuple[int, str]:
        """The exit code, and what to say."""
        try:
            return self._compare_runs()
        except VerifyError as failure:
            return failure.args[0], failure.args[1]
        finally:
            self.put_files_back()

    def _compare_runs(self) -> tuple[int, str]:
        first = self.launch("first", f"an unbroken run of up to {self.steps} steps")
        taken = sorted({key.step for key in first if key.kind == "step"})
        if len(taken) < FEWEST_STEPS:
            return 1, (
                f"The script reported {len(taken)} step(s), and at least {FEWEST_STEPS} are needed. It must"
                " use the loops of ddpl.resume, ddpl.checkpoint_due, one of ddpl's callbacks or"
                " --auto-resume. `ddpl adopt` finds the lines to change."
            )
        second = self.launch("second", "a second unbroken run")
        stops = sorted({taken[round(share * len(taken)) - 1] for share in STOPS})
        for leg, stop in enumerate(stops):
            self.launch("resumed", f"a run that stops at step {stop}", leg=leg, stop=stop)
        end = taken[-1] if len(taken) == self.steps else None
        resumed = self.launch("resumed", "the rest of that run", leg=len(stops), end=end)
        return verdict(first, second, resumed, stops)

    def put_files_back(self) -> None:
        for notes in self.scratch.glob("*-traces/files"):
            WrittenFiles(notes, only_old=False).undo()


def trials_asked_for() -> Trials:
    scratch, *rest = json.loads(sys.argv[1])
    return Trials(Path(scratch).resolve(), *rest)


def main() -> int:
    try:
        code, text = trials_asked_for().verify()
    except KeyboardInterrupt:
        return 130
    print(text)
    return code


if __name__ == "__main__":
    sys.exit(main())
