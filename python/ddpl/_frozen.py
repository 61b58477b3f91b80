"""Has Python read the copies that `ddpl submit --freeze` has made, of the files that have changed since.

The script sees only the project's own paths, so it finds its data, and writes where it would have.
"""

from __future__ import annotations

import _imp
import builtins
import contextlib
import functools
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType
from typing import Any

COPY = os.path.realpath(os.environ["_DDPL_FROZEN"])
TREE = os.path.join(COPY, "tree")
with open(os.path.join(COPY, "roots"), "rb") as file:
    ROOTS = tuple(os.path.join(os.fsdecode(root), "") for root in file.read().split(b"\0"))
_stat, _scandir, _rename_code = os.stat, os.scandir, vars(_imp)["_fix_co_filename"]
# The files that the user has been told of.
_named: set[str] = set()


def original_of(path: str) -> str:
    return path[len(TREE) :] if path.startswith(f"{TREE}/") else path


@functools.lru_cache(maxsize=4096)
def _frozen_in(directory: str) -> dict[str, os.DirEntry[str]]:
    """The copies of earlier releases have links to what is not frozen."""
    real = os.path.realpath(directory)
    if os.path.join(real, "").startswith(ROOTS) and os.path.realpath(TREE + real) == TREE + real:
        with contextlib.suppress(OSError), _scandir(TREE + real) as entries:
            return {it.name: it for it in entries if not it.is_symlink() and it.name != "__pycache__"}
    return {}


def _absolute(path: Any) -> str:
    """It is empty for what is no path, such as a descriptor."""
    with contextlib.suppress(TypeError, ValueError, OSError):
        return original_of(os.path.abspath(os.fsdecode(path))).partition("\0")[0]
    return ""


def copy_of(path: Any) -> str | None:
    directory, name = os.path.split(_absolute(path))
    entry = _frozen_in(directory).get(name) if name else None
    return entry.path if entry else None


def _contents(path: str) -> bytes | None:
    """`_configs.py` passes over a call with O_NOCTTY."""
    with contextlib.suppress(OSError), io.FileIO(os.open(path, os.O_RDONLY | os.O_NOCTTY)) as file:
        return file.readall()
    return None


def _stamp(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = _stat(path)
        return found.st_size, found.st_mtime_ns
    return None


def changed_copy_of(path: Any) -> str | None:
    """Nothing if the project's own file will do: it is the same, or the job has written it."""
    if not (copy := copy_of(path)) or _stamp(copy) == _stamp(original := _absolute(path)):
        return None
    frozen, now = _contents(copy), _contents(original)
    if frozen is None or frozen == now:
        return None
    # Compiled code writes weights and the like, unseen.
    is_data = b"\0" in frozen and not copy.endswith(".so")
    if now is not None and (is_data or __import__("_ddpl_configs").is_written(original)):
        return None
    return copy


def _open(plain: Callable[..., Any], file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    if mode in ("r", "rb", "rt") and (copy := changed_copy_of(file)):
        if copy not in _named and not copy.endswith(".py") and os.environ.get("RANK") == "0":
            _named.add(copy)
            print(f"ddpl: {os.fsdecode(file)} has changed, and is read as it was frozen", file=sys.stderr)
        file = copy
    return plain(file, mode, *arguments, **options)


def _or_the_copy(plain: Callable[..., Any], path: Any = ".", *arguments: Any, **options: Any) -> Any:
    """A file that has been removed from the project is still there for the job."""
    try:
        return plain(path, *arguments, **options)
    except FileNotFoundError:
        if options.get("dir_fd") is not None or not (copy := copy_of(path)) or _is_removed_by_job(path):
            raise
    if stat.S_ISDIR(_stat(copy).st_mode):
        # Compiled code may be about to write there.
        os.makedirs(os.path.dirname(copy := _absolute(path)), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.mkdir(copy)
    return plain(copy, *arguments, **options)


def _is_removed_by_job(path: Any) -> bool:
    return bool(__import__("_ddpl_configs").is_written(_absolute(path)))


def _removed_from(path: Any) -> list[os.DirEntry[str]]:
    directory = _absolute(path) if not isinstance(path, bytes) else ""
    frozen = _frozen_in(directory).items() if directory else ()
    gone = ((os.path.join(directory, name), entry) for name, entry in frozen)
    return [entry for it, entry in gone if not _stamp(it) and not _is_removed_by_job(it)]


def _listdir(plain: Callable[..., Any], path: Any = ".") -> Any:
    return _or_the_copy(plain, path) + [it.name for it in _removed_from(path)]


class _Entries(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        return self

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        pass

    close = __exit__


def _scan(plain: Callable[..., Any], path: Any = ".") -> Any:
    entries, removed = _or_the_copy(plain, path), _removed_from(path)
    return _Entries([*entries, *removed]) if removed else entries


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Like a built-in function, a partial does not become a method in a class."""
    plain = getattr(owner, name)
    setattr(owner, name, new := functools.update_wrapper(functools.partial(wrapper, plain), plain))
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if plain in abilities:
            abilities.add(new)


def _load_changed_modules_from_the_copy() -> None:
    plain = SourceFileLoader.get_code

    def get_code(loader: Any, name: str) -> CodeType | None:
        if not (copy := changed_copy_of(loader.path)):
            return plain(loader, name)
        twin = object.__new__(type(loader))
        vars(twin).update(vars(loader), path=copy)
        if code := plain(twin, name):
            _rename_code(code, loader.path)
        return code

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


class Finder(FileFinder):
    """Finds a module where it was frozen, and gives it the path that it had in the project."""

    def __init__(self, entry: str) -> None:
        self._entry = _absolute(entry)
        if not _frozen_in(self._entry):
            raise ImportError
        super().__init__(TREE + os.path.realpath(self._entry), *_loaders())
        self._own = FileFinder(self._entry, *_loaders())

    def invalidate_caches(self) -> None:
        self._own.invalidate_caches()

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        frozen = super().find_spec(name, target)
        if not frozen or not frozen.origin:
            own = self._own.find_spec(name, target)
            if own or not frozen:
                return own
            frozen.submodule_search_locations = [os.path.join(self._entry, name.rpartition(".")[2])]
            return frozen
        path = self._entry + frozen.origin[len(self.path) :]
        is_compiled = not isinstance(frozen.loader, SourceFileLoader)
        return spec_from_file_location(name, (is_compiled and changed_copy_of(path)) or path)


def _loaders() -> Any:
    return sys.modules["_frozen_importlib_external"]._get_supported_file_loaders()


def _run_the_copy_as_the_original(words: list[str]) -> None:
    script = sys.argv[0] if getattr(sys, "argv", None) else ""
    if script not in words[1:] or script in ("", "-c", "-m"):
        return
    if not (running := os.path.abspath(script)).startswith(f"{TREE}/"):
        # A wrapper has started Python on the project's own file.
        if copy := changed_copy_of(os.path.realpath(script)):
            words[len(words) - len(sys.argv)] = copy
            os.execv(sys.executable, words)
        return
    original, names = original_of(running), {script, running, os.path.join(os.getcwd(), script)}

    def rename(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec" and getattr(arguments[0], "co_filename", None) in names:
            _rename_code(arguments[0], original)
            sys.modules["__main__"].__file__ = original
            sys.path[:], sys.argv[:] = map(original_of, sys.path), [it.replace(TREE, "") for it in sys.argv]

    sys.addaudithook(rename)


def install(words: list[str]) -> None:
    _run_the_copy_as_the_original(words)
    # A wrapper that runs from the copy passes on paths in it.
    sys.argv[1:] = [it.replace(TREE, "") for it in sys.argv[1:]]
    with contextlib.suppress(OSError):
        if (here := original_of(os.getcwd())) != os.getcwd():
            os.chdir(here)
    _replace(io, "open", _open)
    builtins.open = io.open
    if "tokenize" in sys.modules:
        vars(sys.modules["tokenize"])["_builtin_open"] = io.open
    _replace(io, "open_code", lambda plain, path: plain(changed_copy_of(path) or path))
    for name, wrapper in [
        ("stat", _or_the_copy),
        ("lstat", _or_the_copy),
        ("listdir", _listdir),
        ("scandir", _scan),
    ]:
        _replace(os, name, wrapper)
    _load_changed_modules_from_the_copy()
    sys.path_hooks.insert(0, Finder)
    sys.path_importer_cache.clear()
