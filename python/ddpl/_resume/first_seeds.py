"""Keeps the seeds that the hook has given the ranks, for their next start."""

from __future__ import annotations

import json
import os

from .._files import PARTIAL_PREFIX, run_dir, sync
from .._first_seed import FILE, FORMAT, VARIABLE, kept_in
from .ranks import Ranks


def keep_first_seeds(ranks: Ranks) -> None:
    seeds = [int(it) for it in ranks.gather(os.environ.get(VARIABLE)) if it]
    if ranks.rank > 0 or not seeds:
        return
    path = run_dir() / FILE
    try:
        kept = kept_in(path.parent)
    except (ValueError, LookupError, TypeError) as error:
        raise RuntimeError(
            f"cannot read {path}: {error}. Restore it, or remove it if the script sets its own seeds"
        ) from None
    if len(kept) < len(seeds):
        partial = path.with_name(PARTIAL_PREFIX + FILE)
        partial.write_text(json.dumps({"format": FORMAT, "seeds": seeds}))
        sync(partial)
        partial.replace(path)
