"""`ddpl verify`: runs a script twice unbroken and once with stops, and says where the traces part.

Its arguments are a scratch directory, the number of steps, and the words of `ddpl run` before and after
the place for more options, as JSON.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ._trial import VARIABLE

FEWEST_STEPS = 4
# Of the steps of the unbroken run. The second is the end of a trial's second epoch.
STOPS = (0.55, 0.8)
# No two runs take the same time.
TIMING = re.compile(
    r"time|speed|throughput|elapsed|duration|mem|(^|[\W_])(per_s|s|sec\w*|ms|dt|eta|mfu)$", re.IGNORECASE
)
# How much further than the unbroken runs from each other a resumed one may be from them.
NOISE_FACTOR = 10
OUTPUT_LINES_SHOWN = 30

CAUSES = {
    "left-out scheduler": "It is a scheduler that ddpl.resume was not given. Add it: ddpl.resume(...,"
    " {key}={name})",
    "left-out model": "It is a model, such as an EMA, that ddpl.resume was not given. Add it:"
    " ddpl.resume(..., {key}={name})",
    "left-out object": "ddpl.resume was not given it. Add it: ddpl.resume(..., {key}={name})",
    "left-out weights": "It is a copy of the weights, such as an EMA, that is not saved. Keep it in"
    " run.state",
    "private generator": "It is a private random generator that ddpl.resume was not given. Add it:"
    " ddpl.resume(..., {key}={name})",
    "batch": "The data's order or its augmentation differs. Look for a sampler or a data set with a generator"
    " or a counter of its own",
    "generator": "The script draws other numbers after a resume. Look for a draw that depends on a variable"
    " which is not in run.state",
    "object": "Something that it depends on is not saved: a scheduler or an EMA that ddpl.resume was not"
    " given, a private"
    " generator, the order of data that does not come from run.batches, or a counter that belongs in"
    " run.state",
    "logged": "If it is a sum over several steps, keep that with the saved state. Otherwise the data's order,"
    " a random"
    " generator or a scheduler is not restored",
    "step": "The script takes other steps after a resume. Check that it loads its checkpoint from under"
    " ddpl.run_dir(), and goes on from that step",
}
CAUSES["state"] = CAUSES["object"]
REMEDIES = (
    "Seed torch, numpy and random before the model and the data are made, and give private generators a seed."
    " On a GPU,"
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
        forms = {"batch": "{}", "step": "{}", "generator": "{} generator", "logged": "the logged value `{}`"}
        is_passed = self.kind == "generator" and self.name.isidentifier()
        return ("`{}`" if is_passed else forms.get(self.kind, "`{}`")).format(self.name)

    def describe(self) -> str:
        return f"{self.subject()} at step {self.step}, on rank {self.rank}"


Trace = dict[Key, dict[str, Any]]


class VerifyError(Exception):
    pass


def read(directory: Path) -> Trace:
    trace: Trace = {}
    seen: Counter[tuple[int, int, str, str]] = Counter()
    for path in sorted(directory.glob("*.jsonl")):
        for entry in map(json.loads, path.read_text().splitlines()):
            if entry["kind"] not in ("logged", "state") or not TIMING.search(entry["name"].strip("']")):
                key = entry["step"], int(path.stem), entry["kind"], entry["name"]
                seen[key] += 1
                trace[Key(*key, seen[key])] = entry
    return trace


def first_difference(expected: Trace, found: Trace) -> Key | None:
    """A variable may exist in only one of the runs, but every step must be in both."""
    differing = [key for key in expected if key in found and expected[key]["value"] != found[key]["value"]]
    differing += [key for key in expected.keys() ^ found.keys() if key.kind == "step"]
    kinds = [*CAUSES]
    # A value that is logged during a step may bear the number of the one before.
    return min(
        differing,
        key=lambda key: (key.step + (key.kind == "logged"), kinds.index(key.kind), key.rank),
        default=None,
    )


def distance(first: Trace, second: Trace) -> float:
    """The largest relative difference in the size of an object, or in a logged number."""
    field = {"object": "size", "logged": "value"}
    pairs = [
        (first[key][field[key.kind]], second[key][field[key.kind]])
        for key in first.keys() & second.keys()
        if key.kind in field
    ]
    numbers = [(a, b) for a, b in pairs if a != b and all(isinstance(it, (int, float)) for it in (a, b))]
    return max((abs(a - b) / max(abs(a), abs(b)) for a, b in numbers), default=0.0)


def verdict(first: Trace, second: Trace, resumed: Trace, stops: list[int]) -> tuple[int, str]:
    """The exit code, and what to say."""
    stopped = f"stopped at steps {' and '.join(map(str, stops))}"
    # A generator without a seed does no harm unless something depends on it.
    unseeded = {
        (key.kind, key.name): key.subject()
        for key in first
        if key.kind.endswith("generator") and key in second and first[key]["value"] != second[key]["value"]
    }
    first = {key: entry for key, entry in first.items() if (key.kind, key.name) not in unseeded}
    if key := first_difference(first, second):
        suspects = f" These differ too: {', '.join(unseeded.values())}." if unseeded else ""
        noise, off = distance(first, second), distance(first, resumed)
        within = "within" if off <= NOISE_FACTOR * noise else "well outside"
        return 1, (
            f"This script is not deterministic: two unbroken runs first differ in {key.describe()}."
            f"{suspects}\n{REMEDIES}.\n"
            f"A run that was {stopped} is {within} that noise: its weights and logged values are off by up to"
            f" {off:.1e} of their size, and the unbroken runs' by {noise:.1e}."
        )
    if key := first_difference(first, resumed):
        cause = CAUSES[key.kind].format(name=key.name, key=key.name.rpartition(".")[2])
        return (
            1,
            f"This script does not resume exactly: a run that was {stopped} first differs in"
            f" {key.describe()}.\n{cause}.",
        )
    compared = [key for key in first if key in resumed and key.step > stops[0]]

    def names(*kinds: str) -> str:
        return ", ".join(dict.fromkeys(f"`{key.name}`" for key in compared if key.kind in kinds))

    described = [
        names("object", "state"),
        names("generator") and "the random generators",
        names("batch") and "the batches",
        names("logged") and f"the logged {names('logged')}",
    ]
    parts = [part for part in described if part]
    if not parts:
        return (
            1,
            "There is nothing to compare after the stop: use ddpl.resume, log a value such as the loss with"
            " ddpl.log, or raise --steps.",
        )
    last = max(key.step for key in first if key.kind == "step")
    return (
        0,
        f"This script resumes exactly. A run that was {stopped} matches two unbroken ones up to step"
        f" {last}.\nCompared: {'; '.join(parts)}.",
    )


def verify(scratch: Path, steps: int, before: list[str], after: list[str]) -> tuple[int, str]:
    def launch(
        name: str, title: str, is_first_leg: bool = True, stop: int | None = None, end: int | None = None
    ) -> Trace:
        print(f"ddpl verify: {title}", file=sys.stderr, flush=True)
        traces = scratch / f"{name}-traces"
        traces.mkdir(exist_ok=True)
        trial = {
            "traces": str(traces),
            "steps": steps,
            "is_first_leg": is_first_leg,
            "stop": stop,
            "end": end,
        }
        command = [*before, f"--run-dir={scratch / name}", "--max-restarts=0", "--requeue=never", *after]
        done = subprocess.run(
            command,
            env={**os.environ, VARIABLE: json.dumps(trial)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            check=False,
        )
        if done.returncode != 0:
            print(*done.stdout.splitlines()[-OUTPUT_LINES_SHOWN:], sep="\n", file=sys.stderr)
            raise VerifyError(2 if done.returncode == 2 else 1, f"The script failed in this part: {title}.")
        return read(traces)

    first = launch("first", f"an unbroken run of up to {steps} steps")
    taken = sorted({key.step for key in first if key.kind == "step"})
    if len(taken) < FEWEST_STEPS:
        return 1, (
            f"The script reported {len(taken)} step(s), and at least {FEWEST_STEPS} are needed. It must use"
            " the loops"
            " of ddpl.resume, ddpl.checkpoint_due, or one of ddpl's callbacks."
        )
    second = launch("second", "a second unbroken run")
    stops = sorted({taken[round(share * len(taken)) - 1] for share in STOPS})
    for stop in stops:
        launch("resumed", f"a run that stops at step {stop}", stop == stops[0], stop)
    resumed = launch("resumed", "the rest of that run", False, end=taken[-1] if len(taken) == steps else None)
    return verdict(first, second, resumed, stops)


def main() -> int:
    scratch, steps, before, after = json.loads(sys.argv[1])
    try:
        code, text = verify(Path(scratch), steps, before, after)
    except VerifyError as failure:
        code, text = failure.args
    except KeyboardInterrupt:
        return 130
    print(text)
    return code


if __name__ == "__main__":
    sys.exit(main())
