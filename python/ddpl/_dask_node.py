"""The part of `ddpl.dask` that runs in a Dask worker: one `ddpl run`, and passing on what it says."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from distributed import Queue, Worker, get_client, get_worker, secede

POLL_S = 0.1
# For a job that was cancelled to save.
STOP_TIMEOUT_S = 60
ERROR_CHARACTERS = 20_000
# Dask's workers may be in different jobs, whose variables would each tell ddpl that it is alone.
SCHEDULERS = ("SLURM_JOB_ID", "OMPI_COMM_WORLD_", "MPI_LOCAL", "PET_")
# Makes the kernel kill ddpl when the Dask worker dies.
TETHER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass
class Node:
    host: str
    # One that was free.
    port: int
    # Equal for workers that see the same GPUs, and None without any.
    gpus: tuple[object, ...] | None


@dataclass
class NodeCommand:
    call: bytes
    flags: list[str]
    token: str
    queue: str

    def __repr__(self) -> str:
        # Dask logs the arguments of a task that fails.
        return f"NodeCommand({self.flags})"


@dataclass
class NodeResult:
    code: int
    error: str
    results: dict[int, bytes]


def environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(SCHEDULERS)}
    if "SLURM_JOB_ID" in os.environ and "ROCR_VISIBLE_DEVICES" not in env:
        env.setdefault("CUDA_VISIBLE_DEVICES", "")
    return env | {"PYTHON_EXEC": sys.executable}


def binary() -> str:
    found = shutil.which("ddpl", path=sysconfig.get_path("scripts")) or shutil.which("ddpl")
    if not found:
        raise FileNotFoundError(
            f"there is no ddpl command on {socket.gethostname()}: install it for the workers"
        )
    return found


def describe(dask_worker: Worker) -> Node:
    """Dask passes the worker to a parameter of that name."""
    command = [binary(), "plan", "--json"]
    plan = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, check=True, timeout=60)
    # dask-cuda shows each worker all of its node's GPUs, in another order.
    devices = sorted(json.loads(plan.stdout)["visible_devices"])
    gpus = (socket.gethostname(), os.environ.get("SLURM_JOB_ID"), *devices) if devices else None
    with socket.socket() as probe:
        probe.bind(("", 0))
        return Node(dask_worker.ip, probe.getsockname()[1], gpus)


class LogFollower:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._offset = path, 0

    def new_lines(self) -> str:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        return (whole + newline).decode(errors="replace")


def serve(orders: NodeCommand) -> NodeResult:
    worker, news, recent = get_worker(), Queue(orders.queue, get_client()), "\n"
    task = worker.state.tasks[worker.get_current_task()]
    # The ranks may want this worker to run other tasks meanwhile.
    secede()
    with (
        tempfile.TemporaryDirectory(prefix="ddpl-dask-") as scratch,
        Path(scratch, "output").open("ab") as log,
    ):
        Path(scratch, "call").write_bytes(orders.call)
        Path(scratch, "path").write_text(json.dumps(sys.path))
        output, metrics = LogFollower(Path(scratch, "output")), LogFollower(Path(scratch, "metrics"))
        command = [binary(), "run", *orders.flags]
        process = subprocess.Popen(
            [sys.executable, "-IS", "-c", TETHER, *command],
            env=environment() | {"DDPL_TOKEN": orders.token, "_DDPL_DASK_SCRATCH": scratch},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            code = None
            while code is None and task.state != "cancelled":
                time.sleep(POLL_S)
                code, text = process.poll(), output.new_lines()
                reports = [json.loads(line) for line in metrics.new_lines().splitlines()]
                recent = (recent + text)[-ERROR_CHARACTERS:]
                if text or reports:
                    news.put((text, reports))
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_TIMEOUT_S)
            process.kill()
        results = {int(path.suffix[1:]): path.read_bytes() for path in Path(scratch).glob("result.*")}
    _, found, error = recent.rpartition("\nerror: ")
    return NodeResult(process.wait(), error.rstrip() if found else "", results)
