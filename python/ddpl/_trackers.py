"""Keeps a job one run in Weights & Biases and MLflow, and one directory in Hydra, across its restarts."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

# Read now, since the script may change them.
RUN_DIR, RANK = os.environ["DDPL_RUN_DIR"], os.environ.get("RANK")
START = f"{os.environ.get('DDPL_RUN_NUMBER')}.{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
RESUME_WORDS = os.environ.get("_DDPL_RESUME_WORDS", "").split("\n")
CHANGED = ".changed-"


def _path(name: str) -> str:
    return os.path.join(RUN_DIR, "logs", "trackers", name)


def _recall(name: str) -> str | None:
    try:
        with open(_path(name)) as file:
            return file.read().strip()
    except OSError:
        return None


def _remember(name: str, value: str) -> str:
    """Returns the value of whichever rank was first."""
    partial = _path(f".{os.urandom(8).hex()}")
    # A full disk is no reason to end the script.
    with contextlib.suppress(OSError):
        with open(partial, "w") as file:
            file.write(f"{value}\n")
        try:
            os.link(partial, _path(name))
        finally:
            os.unlink(partial)
    return _recall(name) or value


def _name_of_run(tracker: str, *identity: object) -> str:
    """A rank may have several runs: in one process or in many, with the same arguments or others."""
    import zlib

    # A frozen or staged file is in another directory each time.
    words = [os.path.basename(word) for word in sys.argv if word not in RESUME_WORDS]
    name, count = f"{tracker}-{zlib.crc32(ascii([words, identity]).encode()):08x}", 1
    while True:
        try:
            os.makedirs(_path(f"starts/{START}-{RANK}-{name}-{count}"))
        except FileExistsError:
            count += 1
        except OSError:
            return f"{name}-{os.urandom(4).hex()}"
        else:
            return f"{name}-{count}"


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function with one that gets the original as its first argument."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(
            owner, name, functools.wraps(original)(lambda *words, **named: wrapper(original, *words, **named))
        )

    return replace


def _adjust_wandb(wandb: Any) -> None:
    resumed: list[str] = []

    @_wrap(wandb, "init")
    def _(init: Any, *words: Any, **named: Any) -> Any:
        settings = named.get("settings")
        settings = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
        is_chosen = len(words) > 3 or any(
            named.get(key) or settings.get(key) or os.environ.get(f"WANDB_{key.upper()}")
            for key in ("id", "run_id", "resume_from", "fork_from", "sweep_id")
        )
        resume = named.get("resume") or settings.get("resume") or os.environ.get("WANDB_RESUME")
        if is_chosen or resume not in (None, "allow"):
            return init(*words, **named)
        name = _name_of_run("wandb", RANK, named.get("project"), named.get("job_type"))
        resumed.extend(filter(None, [_recall(name)]))
        return init(*words, **{**named, "id": _remember(name, os.urandom(6).hex()), "resume": "allow"})

    # A resumed run has its old config, in which the script would not be let change `--resume`.
    @_wrap(wandb.sdk.wandb_config.Config, "_sanitize")
    def _(sanitize: Any, config: Any, key: Any, value: Any, allow_val_change: Any = None) -> Any:
        return sanitize(config, key, value, allow_val_change or bool(resumed))


def _adjust_mlflow(module: Any) -> None:
    """Both `mlflow.start_run` and the loggers of frameworks come through this class."""
    kept_params: dict[str, Any] = {}

    @_wrap(module.TrackingServiceClient, "create_run")
    def _(create: Any, client: Any, experiment_id: Any, *words: Any, **named: Any) -> Any:
        tags = named.get("tags") or next(iter(words[1:]), None) or {}
        # A nested run is most likely a new piece of work.
        if "mlflow.parentRunId" in tags:
            return create(client, experiment_id, *words, **named)
        name = _name_of_run("mlflow", RANK, str(experiment_id))
        if known := _recall(name):
            # It may have been deleted, or be in another store.
            with contextlib.suppress(module.MlflowException):
                client.update_run(known, status="RUNNING")
                run = client.get_run(known)
                kept_params[known] = run.data.params
                return run
            os.unlink(_path(name))
        run = create(client, experiment_id, *words, **named)
        _remember(name, run.info.run_id)
        return run

    def key_for(run_id: str, key: str, value: Any) -> str | None:
        """MLflow refuses to change a parameter, so a new value gets a new key. An old one needs none."""
        kept = kept_params.get(run_id, {})
        if key not in kept:
            return key
        later = sorted(it for it in kept if it.startswith(f"{key}{CHANGED}"))
        return None if kept[[key, *later][-1]] == str(value) else f"{key}{CHANGED}{len(later) + 1:03}"

    @_wrap(module.TrackingServiceClient, "log_param")
    def _(log: Any, client: Any, run_id: str, key: str, value: Any, *words: Any, **named: Any) -> Any:
        if new_key := key_for(run_id, key, value):
            return log(client, run_id, new_key, value, *words, **named)
        # The caller may wait for the answer.
        return log(client, run_id, key, kept_params[run_id][key], *words, **named)

    @_wrap(module.TrackingServiceClient, "log_batch")
    def _(
        log: Any, client: Any, run_id: str, metrics: Any = (), params: Any = (), *words: Any, **named: Any
    ) -> Any:
        keyed = ((key_for(run_id, param.key, param.value), param) for param in params)
        params = [type(param)(key, param.value) for key, param in keyed if key]
        return log(client, run_id, metrics, params, *words, **named)


def _free_second() -> int:
    """The points of a sweep start together, and must not share a directory for good."""
    second, taken = int(time.time()), os.path.join(os.path.dirname(RUN_DIR), ".hydra")
    while True:
        try:
            os.makedirs(os.path.join(taken, str(second)))
        except FileExistsError:
            second += 1
            continue
        except OSError:
            pass
        return second


def _adjust_hydra(utils: Any) -> None:
    register = utils.OmegaConf.register_new_resolver

    @functools.cache
    def start() -> Any:
        import datetime

        name = _name_of_run("hydra")
        return datetime.datetime.fromtimestamp(int(_recall(name) or _remember(name, str(_free_second()))))

    @_wrap(utils, "setup_globals")
    def _(set_up: Any) -> None:
        set_up()
        register("now", lambda form: start().strftime(form), use_cache=True, replace=True)


def install() -> None:
    after_import = __import__("_ddpl_after_import").after_import
    after_import("wandb", _adjust_wandb)
    after_import("mlflow.tracking._tracking_service.client", _adjust_mlflow)
    after_import("hydra.core.utils", _adjust_hydra)
