"""Having ddpl publish and prune the checkpoints that this process writes."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _standalone
from ._channel import connect
from ._files import Series, rank, remove, world_size


def _hex(path: str | Path) -> str:
    """JSON cannot carry a name that is not UTF-8."""
    return os.fsencode(path).hex()


def _path(digits: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(digits)))


class Store:
    def __init__(self, series: Series) -> None:
        self._series = series
        self._address: dict[str, Any] = json.loads(os.environ.get("_DDPL_STORE", "{}"))
        # A job that a worker has submitted inherits the variable.
        if self._address and not _path(self._address["socket"]).exists():
            self._address = {}

    def _sees_the_directory(self) -> bool:
        """Whether there is an agent, and the path means the same to it. In a container it may not."""
        if not self._address:
            return False
        with suppress(OSError):
            if _hex(os.readlink("/proc/self/ns/mnt")) == self._address["mounts"]:
                return True
        return _path(self._address["run_dir"]) in [self._series.directory, *self._series.directory.parents]

    def knows_the_ranks(self) -> bool:
        """Not if the script has started them itself."""
        known = self._address.get("rank"), self._address.get("world_size")
        return self._sees_the_directory() and known == (rank(), world_size())

    def ask(self, action: str, **fields: object) -> dict[str, Any]:
        series = self._series
        name = vars(series) | {"directory": _hex(series.directory), "suffix": _hex(series.suffix)}
        request = {key: self._address[key] for key in ("generation", "rank")}
        request |= {"series": name, "action": action, **fields}
        with connect(str(_path(self._address["socket"]))) as agent, agent.makefile("rb") as answers:
            agent.sendall(json.dumps(request).encode() + b"\n", socket.MSG_NOSIGNAL)
            line = answers.readline()
        if not line:
            raise OSError(f"ddpl has not answered about {series.directory}")
        reply: dict[str, Any] = json.loads(line)
        if reply["errno"]:
            raise OSError(reply["errno"], reply["error"], str(series.directory))
        if reply["error"]:
            raise OSError(f"{series.directory}: {reply['error']}")
        return reply

    def leave(self, step: int, part: Path | None, *, has_failed: bool = False) -> None:
        self.ask("leave", step=step, part=part and _hex(part.name), has_failed=has_failed)

    def publish(self, whole: Path, step: int) -> None:
        """`whole` is hidden and synced. This node may still see that name afterwards, and must not use it."""
        if self._sees_the_directory():
            self.ask("publish", step=step, name=_hex(whole.name))
            return
        claim = (_path(self._address["run_dir"]), self._address["run"]) if self._address else None
        try:
            _standalone.publish(self._series, whole, step, claim)
        except OSError:
            remove(whole)
            raise
