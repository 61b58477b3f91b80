"""Which imports a warm Python may make ahead of the workers, and whether that changes nothing for them.

A worker lists the heavy libraries' modules as it imports them, and the warm Python follows that list.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

# Not Lightning or torchmetrics, which read the rank as they are imported. They find PyTorch there.
LIBRARIES = {
    "accelerate", "numpy", "pandas", "PIL", "scipy", "sklearn", "sympy", "timm", "torch", "torchaudio",
    "torchvision", "transformers",
}  # fmt: skip
# Native code reads these as it is loaded, unseen by Python.
NATIVE = (
    "ATEN_",
    "DNNL_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "NPY_",
    "OMP_",
    "ONEDNN_",
    "OPENBLAS_",
    "PYTORCH_",
    "TORCH_",
)
# With these, OpenMP ties itself to the CPUs that it finds as it is loaded.
BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# It starts again in a child by itself.
HARMLESS_THREAD = "jemalloc_bg_thd"


class NotSafe(Exception):
    pass


def list_imports(path: str) -> None:
    """In a worker. Each line has a module, and what the script had by then added to environment and path."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    worker, environment = os.getpid(), vars(os.environ)["_data"]
    at_start, path_at_start = dict(environment), set(sys.path)

    class Lister:
        @staticmethod
        def find_spec(name: str, path: Any = None, target: Any = None) -> None:
            # Libraries look for others that they never import.
            is_import = getattr(sys._getframe(1).f_back, "f_code", None) is _IMPORT
            if is_import and name.partition(".")[0] in LIBRARIES and os.getpid() == worker:
                changed = {
                    os.fsdecode(key): os.fsdecode(it) for key, it in environment.items() - at_start.items()
                }
                first = [*map(str, itertools.takewhile(lambda it: it not in path_at_start, sys.path))]
                with contextlib.suppress(OSError):
                    os.write(file, f"{json.dumps([name, changed, first])}\n".encode())

    sys.meta_path.insert(0, Lister)


_IMPORT = sys.modules["_frozen_importlib"]._find_and_load_unlocked.__code__


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    """A copy of the whole environment does not count, since it is nearly always for a child process."""
    kind: Any = type(os.environ)
    read, go_through = kind.__getitem__, kind.__iter__
    being_copied: list[Any] = []

    def noting_iter(environment: Any) -> Any:
        being_copied[:] = [*go_through(environment)][::-1]
        return go_through(environment)

    def noting_read(environment: Any, name: Any) -> Any:
        if being_copied[-1:] == [name]:
            being_copied.pop()
        else:
            names.add(os.fsdecode(name))
        return read(environment, name)

    kind.__getitem__, kind.__iter__ = noting_read, noting_iter
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = read, go_through


class Preloader:
    def __init__(self, path: str) -> None:
        self._list = open(os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))  # noqa: SIM115
        self._unread = ""
        self._at_start, self._modules_at_start = dict(os.environ), set(sys.modules)
        # The variables that the imports have read.
        self._read: set[str] = set()
        # Where a cold worker would look for a module first.
        self._directories: set[str] = set()
        for name in set(BINDING) & self._at_start.keys():
            raise NotSafe(f"{name} is set, so PyTorch takes its CPUs when it is imported")

    def close(self) -> None:
        self._list.close()

    def catch_up(self) -> None:
        *lines, self._unread = (self._unread + self._list.read()).split("\n")
        count = len(sys.modules)
        for name, changed, first in map(json.loads, lines):
            self._directories.update(first)
            if name not in sys.modules:
                self._import(name, changed)
        if len(sys.modules) != count:
            self._check_imports()

    def _import(self, name: str, changed: dict[str, str]) -> None:
        differing = {key for key, value in changed.items() if os.environ.get(key) != value}
        read: set[str] = set()
        try:
            with _noting_reads(read), contextlib.suppress(ImportError):
                __import__(name)
        except Exception as error:
            raise NotSafe(f"importing {name} by itself fails: {error!r}") from error
        self._read |= read
        for key in differing:
            if key in read or (key.startswith(NATIVE) and name in ("numpy", "torch")):
                raise NotSafe(f"the script sets {key} before it imports {name}; set it in the job instead")

    def _check_imports(self) -> None:
        installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
        for name, file in self._files().items():
            if not file.startswith(installed) and "-packages/" not in file:
                raise NotSafe(f"a library imports {name} from {file}, which may be your own code")
        for descriptor in os.listdir("/proc/self/fd"):
            if os.path.realpath(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia", "/dev/kfd")):
                raise NotSafe("a library opens the GPU when it is imported")
        # OpenBLAS ends its threads at a fork. Any that is left would be missing in a worker.
        os.waitpid(os.fork() or os._exit(0), 0)
        for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat") as stat:
                name, _, fields = stat.read().partition("(")[2].rpartition(")")
                is_exiting = int(fields.split()[6]) & 4
                if name != HARMLESS_THREAD and not is_exiting:
                    raise NotSafe(f"a library starts the thread `{name}` when it is imported")

    def _files(self) -> dict[str, str]:
        """Asking a lazy module for an attribute could import more."""
        new = {name: it for name, it in sys.modules.items() if name not in self._modules_at_start}
        specs: dict[str, Any] = {
            name: getattr(it, "__dict__", {}).get("__spec__") for name, it in new.items() if "." not in name
        }
        return {name: it.origin for name, it in specs.items() if getattr(it, "has_location", False)}

    def check_worker(self, changes: dict[str, str | None]) -> None:
        for key in changes:
            if key in self._read or key.startswith(NATIVE):
                raise NotSafe(f"a library reads {key} when it is imported, and that differs between workers")
        for directory, name in itertools.product(self._directories, self._files()):
            for own in (f"{name}.py", f"{name}/__init__.py"):
                if os.path.exists(os.path.join(directory, own)):
                    raise NotSafe(f"your {own} has the name of a module that is imported with the libraries")

    def changes_for(self, environment: dict[str, str | None]) -> dict[str, str | None]:
        """What the imports have set stays, as it would in a cold worker."""
        return {key: value for key, value in environment.items() if self._at_start.get(key) != value}
