"""Watches the script, verifies the patched copies until one passes, and prints or writes that patch.

Its arguments are those of `ddpl._verify`, and then `--write` or nothing.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._files import PARTIAL_PREFIX
from .._verify import Trials, VerifyError, trials_asked_for
from .source import patch

Files = dict[Path, bytes]


def find_plan(trials: Trials) -> Any:
    # Files of that name are not put back after a run.
    path = trials.scratch / f"{PARTIAL_PREFIX}plan.json"
    try:
        trials.launch("watched", "a few steps, to find the loops that train", plan=str(path))
    finally:
        trials.put_files_back()
    if not path.exists():
        raise VerifyError(
            1,
            "Nothing was changed: PyTorch trained nothing in the script's own process. ddpl starts one"
            " process for each GPU, so the script must not start its own.",
        )
    plan = json.loads(path.read_text())
    if "refusal" in plan:
        raise VerifyError(1, f"Nothing was changed: {plan['refusal']}")
    return plan


def verify(trials: Trials, files: Files, number: int) -> tuple[int, str]:
    """The script reads the patched files as it would those of `ddpl submit --freeze`."""
    scratch = trials.scratch / f"patch-{number}"
    for path, data in files.items():
        copy = scratch / "tree" / path.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(data)
    (scratch / "roots").write_bytes(os.getcwdb())
    return replace(trials, scratch=scratch, environment={"_DDPL_FROZEN": str(scratch)}).verify()


def write(files: Files, originals: Files) -> None:
    for path in files:
        if path.read_bytes() != originals[path]:
            raise VerifyError(1, f"Nothing was changed, since {os.path.relpath(path)} was edited meanwhile.")
    partials = {path: path.with_name(PARTIAL_PREFIX + path.name) for path in files}
    try:
        for path, partial in partials.items():
            partial.write_bytes(files[path])
            shutil.copymode(path, partial)
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise VerifyError(1, f"The patch could not be written: {error}.") from None
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def adopt(trials: Trials, *, writes: bool) -> tuple[int, str]:
    plan = find_plan(trials)
    choices = [{Path(path): text.encode("latin-1") for path, text in it.items()} for it in plan["patches"]]
    originals = {path: path.read_bytes() for it in choices for path in it}
    tried = []
    for number, files in enumerate(choices):
        if number:
            print("ddpl adopt: that patch did not pass, so here is another try", file=sys.stderr)
        tried.append((*verify(trials, files, number), files))
        if tried[-1][0] == 0:
            break
    code, verdict, files = tried[-1] if tried[-1][0] == 0 else tried[0]
    sys.stdout.buffer.write(b"".join(patch(str(path), originals[path], new) for path, new in files.items()))
    sys.stdout.flush()
    lines = [
        f"With this patch: {verdict}"
        if code
        else verdict.replace("This script", "With this patch, the script", 1)
    ]
    if plan["not_seen"]:
        places = ", ".join(plan["not_seen"])
        lines.append(
            f"The loop around {places} did not train in the first steps, and is left as it is."
            " A job cannot save in it."
        )
    if code:
        lines.append("Nothing was changed.")
    elif writes:
        write(files, originals)
        lines.append(f"Changed {', '.join(map(os.path.relpath, files))}.")
    else:
        lines.append(
            "Nothing was changed yet. Give the patch to `git apply`, or run this again with --write."
        )
    return code, "\n".join(lines)


def main() -> int:
    try:
        code, text = adopt(replace(trials_asked_for(), command="adopt"), writes="--write" in sys.argv[2:])
    except VerifyError as failure:
        code, text = failure.args
    except KeyboardInterrupt:
        return 130
    print(text, file=sys.stderr)
    return code


sys.exit(main())
