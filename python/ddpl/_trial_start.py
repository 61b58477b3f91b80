"""What `ddpl verify` and `ddpl adopt` do in a worker before the script's first line."""

from __future__ import annotations

import json
import os

after_import = __import__("_ddpl_after_import").after_import


def install() -> int:
    """Returns a seed in place of one by chance, so that the unbroken runs agree."""
    # Importing the package begins to note the files that the script writes.
    from ddpl._trial import VARIABLE

    trial = json.loads(os.environ[VARIABLE])
    if plan := trial["plan"]:
        after_import("torch", lambda _: __import__("ddpl._adopt.watcher")._adopt.watcher.watch(plan))
    return int(trial["leg"]) * int(os.environ["WORLD_SIZE"]) + int(os.environ["RANK"])
