"""Records which Python runs rank 0, and with which packages."""

from __future__ import annotations

import contextlib
import os
import sys


def packages() -> list[str]:
    """From the names of directories, since importlib.metadata reads a file for each."""
    found: dict[str, str] = {}
    for directory in sys.path:
        with contextlib.suppress(OSError):
            for entry in os.listdir(directory):
                stem, kind = os.path.splitext(entry)
                if kind in (".dist-info", ".egg-info") and "-" in stem:
                    name, version, *_ = stem.split("-")
                    found.setdefault(name, version)
    return [f"{name}=={version}" for name, version in sorted(found.items())]


def record() -> None:
    run = f"run-{os.environ['DDPL_RUN_NUMBER']}"
    lines = [f"# Python {sys.version.split()[0]} at {sys.executable}", *packages(), ""]
    with open(os.path.join(os.environ["DDPL_RUN_DIR"], "logs", run, "packages.txt"), "wb") as file:
        file.write(os.fsencode("\n".join(lines)))
