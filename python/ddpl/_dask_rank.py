"""One rank of `ddpl.dask.run`. Its argument, the function's name, only identifies the experiment."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import cloudpickle

from . import _listeners


def main(scratch: Path) -> None:
    # It has the modules that were uploaded to the worker.
    sys.path += [entry for entry in json.loads((scratch / "path").read_text()) if entry not in sys.path]
    with (scratch / "metrics").open("a", buffering=1) as metrics:
        _listeners.append(lambda report: print(json.dumps(report), file=metrics))
        function, args, kwargs = cloudpickle.loads((scratch / "call").read_bytes())
        result = function(*args, **kwargs)
    (scratch / f"result.{os.environ['RANK']}").write_bytes(cloudpickle.dumps(result))


if __name__ == "__main__":
    main(Path(os.environ["_DDPL_DASK_SCRATCH"]))
