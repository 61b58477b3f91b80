"""What a crash costs, beside torchrun; and the launcher's own cost, from idle to 4,096 agents."""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from harness import BUILD, DDPL, HERE, TORCHRUN, Row, build, descendants, print_ratios, run

T = TypeVar("T")
# A command, and what to add to its environment.
Launcher = tuple[list[object], dict[str, str]]


def wait_for(what: str, find: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + 120
    while not (found := find()):
        if time.monotonic() > deadline:
            sys.exit(f"waited 120 s for {what}")
        time.sleep(0.002)
    return found


def is_alive(pid: int) -> bool:
    """The first thread is a zombie while the last one still frees the memory."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status


def lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (path.read_text() if path.exists() else "").split("\n")[:-1]]


def times(path: Path, event: str | None = None) -> list[float]:
    found = [line["time"] for line in lines(path) if line.get("event") == event]
    return [datetime.fromisoformat(text).timestamp() for text in found]


@contextmanager
def running(*launchers: Launcher) -> Iterator[tuple[Path, list[int]]]:
    with tempfile.TemporaryDirectory() as home:
        common = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        quiet = subprocess.DEVNULL
        processes = [
            subprocess.Popen(list(map(str, command)), cwd=home, env=common | env, stdout=quiet, stderr=quiet)
            for command, env in launchers
        ]
        try:
            yield Path(home), [process.pid for process in processes]
        finally:
            for process in processes:
                for pid in [process.pid, *descendants(process.pid)]:
                    if is_alive(pid):
                        os.kill(pid, signal.SIGKILL)
                process.wait()
            time.sleep(1)


def ddpl_nodes(*command: object) -> list[Launcher]:
    step = {"JOB_ID": str(os.getpid()), "STEP_ID": "0", "LOCALID": "0"}
    step |= {"STEP_NODELIST": "127.0.0.[1-2]", "STEP_TASKS_PER_NODE": "1(x2)"}
    env = {f"SLURM_{name}": value for name, value in step.items()} | {"PATH": "/nonexistent"}
    words = [DDPL, "run", "--nproc-per-node=2", *command]
    return [(words, env | {"SLURM_NODEID": str(node)}) for node in range(2)]


def torchrun_nodes(*command: object) -> list[Launcher]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-port={probe.getsockname()[1]}", "--no-python"]
    return [([*TORCHRUN, *flags, f"--node-rank={node}", *command], {}) for node in range(2)]


def ddpl_new_step() -> float:
    keys = [f"--set={key}" for key in ["train.log_every=1", "train.steps=100000"]]
    flags = ["--nproc-per-node=2", "--run-dir=.", "--checkpoint-every=1s", "--set=train.batch_size=128"]
    with running(([DDPL, "train", HERE / "net-a.toml", *keys, *flags], {})) as (home, [launcher]):
        wait_for("a checkpoint", partial(times, home / "events.jsonl", "saved"))
        crash = time.time()
        os.kill(descendants(launcher)[-1], signal.SIGKILL)
        time.sleep(3)
        restart = times(home / "events.jsonl", "workers_started")[1]
        return 1e3 * (min(at for at in times(home / "metrics.jsonl") if at > restart) - crash)


def script_new_step(*launcher: object) -> float:
    flags = ["--nproc-per-node=2", "--max-restarts=1", HERE / "torch_victim.py"]
    with running(([*launcher, *flags], {"PYTHON_EXEC": sys.executable})) as (home, _):
        victim = wait_for("a step", partial(lines, home / "attempt-0-rank-1"))[0]["pid"]
        # A warm Python follows the first workers' imports.
        time.sleep(8)
        crash = time.time()
        os.kill(victim, signal.SIGKILL)
        [step] = wait_for("a new step", partial(lines, home / "attempt-1-rank-0"))
        return 1e3 * (float(step["time"]) - crash)


def all_gone(nodes: Callable[..., list[Launcher]], *arguments: object, victims: int = 1) -> float:
    with running(*nodes(sys.executable, HERE / "torch_victim.py", *arguments)) as (home, _):
        files = [home / f"attempt-0-rank-{rank}" for rank in range(4)]
        pids = [wait_for("a step", partial(lines, file))[0]["pid"] for file in files]
        # Children count too: one that outlives its worker can hold a GPU.
        pids += [child for pid in pids for child in descendants(pid)]
        crash = time.perf_counter()
        for pid in pids[4 - victims : 4]:
            os.kill(pid, signal.SIGKILL)
        wait_for("the workers to go", lambda: not any(map(is_alive, pids)))
        return 1e3 * (time.perf_counter() - crash)


def crashes() -> Iterator[Row]:
    theirs = partial(script_new_step, *TORCHRUN)
    yield "crash to first new step; torchrun", "ms", False, ddpl_new_step, theirs
    for name, flags in [("cold", []), ("warm", ["--warm-restart"])]:
        ours = partial(script_new_step, DDPL, "run", "--run-dir=run", *flags)
        yield f"the same for a DDP script, {name}; torchrun", "ms", False, ours, theirs
    for name, flags in [
        ("", []),
        (", with a DataLoader child", ["--loader-child"]),
        (", with that and a TERM handler", ["--loader-child", "--handle-term"]),
    ]:
        ours, theirs = (partial(all_gone, nodes, *flags) for nodes in (ddpl_nodes, torchrun_nodes))
        yield f"crash to all workers gone{name}; torchrun", "ms", False, ours, theirs
    ours, floor = partial(all_gone, ddpl_nodes), partial(all_gone, ddpl_nodes, victims=4)
    yield "crash to all workers gone; KILL to all four at once", "ms", False, ours, floor


def print_scaling(rounds: int) -> None:
    print("\n| Agents | Start-up | Stop agreement | Leader's peak RSS |\n|---|---|---|---|")
    for agents in [64, 512, 4096]:
        runs = [map(float, run(2, BUILD / "examples/agents", DDPL, agents).split()) for _ in range(rounds)]
        start, stop, memory = map(statistics.median, zip(*runs, strict=True))
        print(f"| {agents:,} | {start:.0f} ms | {stop:.1f} ms | {memory:.1f} MiB |", flush=True)


def print_idling(seconds: int = 30) -> None:
    def busy_seconds(agent: int) -> float:
        threads = [
            path for pid in [agent, *descendants(agent)] for path in Path(f"/proc/{pid}/task").iterdir()
        ]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    with running(*ddpl_nodes("/bin/sleep", 1000)) as (_, agents):
        time.sleep(2)
        before = list(map(busy_seconds, agents))
        time.sleep(seconds)
        for role, agent, earlier in zip(["leader", "follower"], agents, before, strict=True):
            print(f"\nAn idle {role}: {(busy_seconds(agent) - earlier) / seconds:.4%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the crashes whose names have this text")
    arguments = parser.parse_args()
    build()
    print_ratios((row for row in crashes() if arguments.only in row[0]), arguments.rounds)
    if not arguments.only:
        print_scaling(arguments.rounds)
        print_idling()


if __name__ == "__main__":
    main()
