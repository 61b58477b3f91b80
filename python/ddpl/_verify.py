"""`ddpl verify`: runs a script twice unbroken and once with stops, and says where the traces part.

Its arguments are a scratch directory, the number of steps, the seconds that each run may take, and the words
of `ddpl run` before and after the place for more options, as JSON.
"""

from __future__ import annotations

import hashlib
import json
import os
import pickletools
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ._trial import VARIABLE
from ._written_files import WrittenFiles

FEWEST_STEPS = 4
# Of the steps of the unbroken run. The second is the end of a trial's second epoch.
STOPS = (0.55, 0.8)
# How much further than the unbroken runs from each other a resumed one may be from them.
NOISE_FACTOR = 10
OUTPUT_LINES_SHOWN = 30

NAMES_SHOWN = 5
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
    " a random"
    " generator or a scheduler is not restored",
    "step": "The script takes other steps after a resume. Check that it loads its checkpoint from under"
    " ddpl.run_dir(), and goes on from that step",
    "file": "Look for code that writes it afresh when the script starts, or keeps it open and buffered. A log"
    " that stays open gets the lines from above the inner loop twice, which does no harm",
}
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


def digest_of(path: Path) -> str:
    """What `torch.save` writes also has an identifier, and notes on which texts were one object."""
    digest = hashlib.sha256()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith("/data.pkl"):
                    words = pickletools.genops(archive.read(member))
                    numbers = [it for word, it, _ in words if "INT" in word.name or "FLOAT" in word.name]
                    digest.update(repr(numbers).encode())
                elif not member.filename.endswith("serialization_id"):
                    digest.update(b"%d," % member.CRC)
    else:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def take_files(files: WrittenFiles, scratch: Path, run_dir: Path) -> Trace:
    """Of those that a run has written. They are then put back as they were before it."""
    trace = {}
    for path in (Path(it) for it, *_ in files.noted()):
        is_ddpls = scratch in path.parents and (run_dir not in path.parents or "checkpoints" in path.parts)
        if path.is_file() and not is_ddpls:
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


def verify(scratch: Path, steps: int, seconds: float, before: list[str], after: list[str]) -> tuple[int, str]:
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
        environment = {**os.environ, VARIABLE: json.dumps(trial)}
        with (scratch / "output").open("w+", errors="replace") as output:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            try:
                code, complaint = process.wait(seconds), "The script failed"
            except subprocess.TimeoutExpired:
                code, complaint = 1, f"The script took longer than --timeout, {seconds:g} s,"
            finally:
                # Its workers die with it.
                process.kill()
                process.wait()
            output.seek(0)
            if code != 0:
                print(*output.read().splitlines()[-OUTPUT_LINES_SHOWN:], sep="\n", file=sys.stderr)
                raise VerifyError(2 if code == 2 else 1, f"{complaint} in this part: {title}.")
        files = WrittenFiles(traces / "files", only_old=False)
        return read(traces) | (take_files(files, scratch, scratch / name) if stop is None else {})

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
    scratch, steps, seconds, before, after = json.loads(sys.argv[1])
    try:
        code, text = verify(Path(scratch).resolve(), steps, seconds, before, after)
    except VerifyError as failure:
        code, text = failure.args
    except KeyboardInterrupt:
        return 130
    finally:
        for notes in Path(scratch).glob("*-traces/files"):
            WrittenFiles(notes, only_old=False).undo()
    print(text)
    return code


if __name__ == "__main__":
    sys.exit(main())
