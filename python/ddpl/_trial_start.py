"""What `ddpl verify` and `ddpl adopt` do in a worker before the script's first line."""

from __future__ import annotations

import json
import os

after_import = __import__("_ddpl_after_import").after_import


def install() -> None:
    # Importing the package begins to note the files that the script writes.
    from ddpl._trial import VARIABLE

    trial = json.loads(os.environ[VARIABLE])
    # In place of the seeds that a script without its own would get by chance. A resumed run has others.
    seed = trial["leg"] * int(os.environ["WORLD_SIZE"]) + int(os.environ["RANK"])
    after_import("random", lambda module: module.seed(seed))
    after_import("numpy.random", lambda module: module.seed(seed))
    after_import("torch", lambda module: module.manual_seed(seed))
    if plan := trial["plan"]:
        after_import("torch", lambda _: __import__("ddpl._adopt.watcher")._adopt.watcher.watch(plan))
