"""The seeds that a script without its own gets by chance.

If ddpl restores its generators, it gets the same ones at each start. What it draws before it trains, such
as a split of its data, then stays the same. Any other script would repeat its shuffles, so it gets new ones.
"""

from __future__ import annotations

import os
from typing import Any

FILE = "seeds.json"
FORMAT = 1
VARIABLE = "_DDPL_FIRST_SEED"


def kept_in(run_dir: str | os.PathLike[str]) -> list[int]:
    # Unlike a look for a name, a listing is not answered from this node's cache.
    if FILE not in os.listdir(run_dir):
        return []
    import json

    with open(os.path.join(run_dir, FILE)) as file:
        kept = json.load(file)
    if kept["format"] > FORMAT:
        raise ValueError("it was written by a newer ddpl")
    return [*map(int, kept["seeds"])]


def install(by_chance: int) -> None:
    """In the hook. `ddpl.resume` reads the file again, and reports one that is damaged."""
    try:
        seed = kept_in(os.environ["DDPL_RUN_DIR"])[int(os.environ["RANK"])]
    except (OSError, ValueError, LookupError, TypeError):
        seed = by_chance
    os.environ[VARIABLE] = str(seed)

    def seed_torch(torch: Any) -> None:
        # In some versions `torch.manual_seed` imports the compiler.
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)

    after_import = __import__("_ddpl_after_import").after_import
    after_import("random", lambda module: module.seed(seed))
    # With the same key, it would draw the same numbers as Python.
    after_import("numpy.random", lambda module: module.seed([*seed.to_bytes(8, "little")]))
    after_import("torch", seed_torch)
