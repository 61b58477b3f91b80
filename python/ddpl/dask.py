"""Runs a function as one data-parallel job over the workers of a Dask cluster.

    results = ddpl.dask.run(client, train, config)

Needs `distributed`, and ddpl in the environment of every Dask worker.
"""

from __future__ import annotations

import secrets
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import cloudpickle
from distributed import Client, Future, Queue

from . import _dask_node
from ._dask_node import Node, NodeCommand, NodeResult

__all__ = ["JobFailed", "run"]

T = TypeVar("T")

_POLL_S = 0.1
# For the nodes of a job that is over to end, and for a nanny to replace a worker that died.
_TIMEOUT_S = 5
# For a nanny to replace a worker that has died, on a machine that may be busy.
_REPLACEMENT_TIMEOUT_S = 30
# Bad input, after which running again would not help.
_FINAL_CODE = 2


class JobFailed(RuntimeError):
    """A rank failed or a Dask worker died, and no restart was left."""


class _AttemptFailed(Exception):
    def __init__(self, message: str, is_final: bool = False) -> None:
        super().__init__(message)
        self.is_final = is_final


def run(
    client: Client,
    function: Callable[..., T],
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    workers: Iterable[str] | None = None,
    max_restarts: int = 0,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    run_dir: str | None = None,
    options: Iterable[str] = (),
) -> list[T]:
    """Calls `function(*args, **kwargs)` once for each GPU, or for each worker that has none.

    Returns each rank's result. `on_log` gets what rank 0 gives to `ddpl.log`, as it comes. `options`
    are more flags for `ddpl run`.
    """
    call = cloudpickle.dumps((function, args, dict(kwargs or {})))
    flags = ["--run-dir", str(run_dir or f"ddpl-runs/dask-{uuid.uuid4().hex[:8]}"), *options]
    flags += ["-m", "ddpl._dask_rank", getattr(function, "__name__", "function")]
    wanted, nodes, restarts = None if workers is None else list(workers), dict[str, Node](), 0
    while True:
        nodes = _choose_nodes(client, wanted, nodes)
        try:
            return _attempt(client, nodes, call, flags, on_log)
        except _AttemptFailed as broken:
            if broken.is_final or restarts >= max_restarts:
                raise JobFailed(str(broken)) from None
            restarts += 1
            print(f"ddpl: {broken}\nddpl: restarting ({restarts} of {max_restarts})", file=sys.stderr)


def _alive(client: Client) -> set[str]:
    return set(client.nthreads())


def _choose_nodes(client: Client, wanted: list[str] | None, earlier: dict[str, Node]) -> dict[str, Node]:
    """One worker for each set of GPUs. Earlier ones keep their order, since the first has rank 0's files."""
    deadline = time.monotonic() + _REPLACEMENT_TIMEOUT_S
    while wanted is None and len(_alive(client)) < len(earlier) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    alive = _alive(client)
    if not earlier and (missing := set(wanted or []) - alive):
        raise ValueError(f"the cluster has no worker at {', '.join(sorted(missing))}")
    present = sorted(alive) if wanted is None else [address for address in wanted if address in alive]
    if not present:
        raise JobFailed("the cluster has no worker to run on\n  help: call client.wait_for_workers(n) first")
    found: dict[str, Node] = client.run(_dask_node.describe, workers=present)
    chosen: dict[object, str] = {}
    for address in [*(address for address in earlier if address in found), *present]:
        chosen.setdefault(found[address].gpus or address, address)
    return {address: found[address] for address in chosen.values()}


def _attempt(
    client: Client,
    nodes: dict[str, Node],
    call: bytes,
    flags: list[str],
    on_log: Callable[[dict[str, Any]], object] | None,
) -> list[Any]:
    leader, name = next(iter(nodes.values())), f"ddpl-{uuid.uuid4().hex}"
    flags = [
        f"--nnodes={len(nodes)}",
        f"--master-addr={leader.host}",
        f"--control-port={leader.port}",
        *flags,
    ]
    news, token = Queue(name, client), secrets.token_hex(32)
    futures: dict[str, Future[NodeResult]] = {
        address: client.submit(
            _dask_node.serve,
            NodeCommand(call, [f"--node-rank={rank}", *flags], token, name),
            key=f"{name}-{rank}",
            workers=[address],
        )
        for rank, address in enumerate(nodes)
    }

    def pass_on_news() -> None:
        for text, reports in news.get(batch=True):
            sys.stderr.write(text)
            if on_log:
                for report in reports:
                    on_log(report)

    try:
        endings = _watch(client, futures, pass_on_news)
    finally:
        client.cancel(list(futures.values()))
        news.close()
    results = {rank: result for ending in endings for rank, result in ending.results.items()}
    return [cloudpickle.loads(results[rank]) for rank in sorted(results)]


def _watch(
    client: Client, futures: dict[str, Future[NodeResult]], pass_on_news: Callable[[], None]
) -> list[NodeResult]:
    """Dask would wait for ever to run a lost worker's task again, so this asks who is alive."""
    endings: dict[str, NodeResult] = {}
    deadline, dead = float("inf"), set[str]()
    while len(endings) + len(dead) < len(futures) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        for address, future in futures.items():
            if address not in endings and future.status in ("finished", "error"):
                try:
                    endings[address] = future.result(timeout=_TIMEOUT_S)
                except Exception:
                    # The result may have gone with its worker.
                    if future.status == "error" and address in _alive(client):
                        raise
        dead = futures.keys() - endings.keys() - _alive(client)
        pass_on_news()
        if dead or any(ending.code for ending in endings.values()):
            deadline = min(deadline, time.monotonic() + _TIMEOUT_S)
    if dead:
        raise _AttemptFailed(f"the Dask worker {min(dead)} is gone")
    failed = [endings[address] for address in futures if address in endings and endings[address].code]
    if failed:
        cause = next((ending for ending in failed if ending.error), failed[0])
        raise _AttemptFailed(cause.error or f"ddpl exited with {cause.code}", cause.code == _FINAL_CODE)
    return list(endings.values())
