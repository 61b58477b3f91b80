"""Saves of `ddpl.resume` through its agent's memory, with real crashes."""

import json
import os
import random
import re
import signal
import socket
import time
from pathlib import Path

import pytest
import safetensors
from conftest import descendants
from ddpl import load_weights

PARTS = "run/checkpoints/.ddpl-partial-*/rank-*"
# It needs no optimiser, which would take seconds to import. Every step changes every number.
SCRIPT = """
    import os, random, signal, time, ddpl, numpy, torch, torch.distributed as dist
    from pathlib import Path
    from ddpl._resume.tensor_file import Layout

    dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    model = torch.nn.Module()
    for name in ["shared", "own é", "also shared"]:
        model.register_buffer(name, torch.zeros(int(os.environ.get("NUMBERS", 1000))))
    # As some modules do, it keeps the tensors that it is given.
    model.load_state_dict = lambda state: torch.nn.Module.load_state_dict(model, state, assign=True)
    model.table = torch.nn.Parameter(torch.arange(2000.0))
    torch.manual_seed(rank), random.seed(0), numpy.random.seed(0)
    run = ddpl.resume(model=model)
    run.state["half"] = torch.ones(3, 2, dtype=torch.half).t()
    first, copy_into = run.step, Layout.copy_into

    def copy_or_tear(layout, memory):
        Path(f"copying-{rank}").touch()
        if f"{attempt}-{rank}" in os.environ.get("TEAR", "") and run.step >= first + 3:
            memory[:] = bytes(len(memory))
            Path("torn").write_text(str(run.step))
            os.kill(os.getpid(), signal.SIGKILL)
        copy_into(layout, memory)
        Path(f"copying-{rank}").unlink(missing_ok=True)
        Path(f"copied-{attempt}-{rank}").write_text(str(run.step))

    Layout.copy_into = copy_or_tear
    Path(f"pid-{rank}").write_text(str(os.getpid()))
    for step in run.steps(int(os.environ.get("STEPS", 40))):
        draw = torch.randn(2)
        dist.all_reduce(draw[:1])
        for buffer, added in zip(model.buffers(), draw[[0, 1, 0]]):
            buffer.mul_(0.999).add_(added)
        time.sleep(float(os.environ.get("SLEEP", 0.01)))
    dist.destroy_process_group()
"""


def files_of(checkpoint):
    return {path.name: path.read_bytes() for path in checkpoint.iterdir()}


def contents_of(checkpoint):
    """Without the variables, which record that a load has given this model other tensors."""
    found = {}
    for path in checkpoint.glob("rank-*"):
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in file.keys() if not name.startswith("run.variables")]  # noqa: SIM118
            state = json.loads(file.metadata()["state"]) | {"run.variables": None}
            found[path.name] = state, {name: file.get_tensor(name).tolist() for name in names}
    return found


def status(desk, *flags):
    return desk.finish(desk.spawn(desk.ddpl, "status", "run", *flags))


def test_crashes_in_copies_lose_no_whole_one_and_the_files_are_as_without_memory(desk):
    desk.write(SCRIPT)
    desk.run("--direct-saves main.py", workers=2)
    assert desk.events("copied") == []
    direct = (desk.home / "run").rename(desk.home / "direct")

    desk.run(workers=2)
    unbroken = (desk.home / "run").rename(desk.home / "unbroken")
    assert files_of(unbroken / "checkpoints/step-40") == files_of(direct / "checkpoints/step-40")

    line = "--copy-every=20ms --max-restarts=1 --warm-restart main.py"
    output = desk.run(line, workers=2, code=1, TEAR="0-1 1-0")
    whole = [int((desk.home / name).read_text()) for name in ["copied-0-1", "copied-1-0"]]
    assert f"resuming after step {whole[0]}, from the copy in memory" in output
    assert [event["step"] for event in desk.events("saved")] == whole
    assert 0 < whole[0] < whole[1] < int((desk.home / "torn").read_text())

    assert f"resuming after step {whole[1]}, from {desk.home}" in desk.run(line, workers=2)
    ours, theirs = (contents_of(it / "checkpoints/step-40") for it in [desk.home / "run", direct])
    assert ours == theirs
    assert [name for name in ours["rank-1.safetensors"][1] if "model" in name] == ["model.own é"]
    report = json.loads(status(desk, "--json"))
    assert report["memory_saves"]["copies"] > 3
    assert report["memory_saves"]["write_seconds"] > 0
    assert 0 < report["memory_saves"]["pause_seconds"] <= report["seconds"]["saving"] + 0.02
    assert re.search(r"saves +\d+ through memory, with a pause of", status(desk))


@pytest.mark.parametrize(
    ("limit", "env", "cause"),
    [
        (
            "unlimited",
            {"SLURM_MEM_PER_NODE": "50"},
            r"its copies need \d+ KiB on .*, where 0 KiB can be spared",
        ),
        # A slot counts as a file, and is larger than this checkpoint.
        ("64", {}, r"rank 0 cannot have the memory \(.*File too large"),
    ],
    ids=["the job's limit", "ulimit"],
)
def test_without_room_it_saves_directly_and_says_so_once(desk, limit, env, cause):
    desk.write(SCRIPT)
    command = f'ulimit -f {limit}; exec "$0" run --run-dir=run --checkpoint-every=50ms main.py'
    output = desk.finish(desk.spawn("bash", "-c", command, desk.ddpl, **env))
    assert len(re.findall(f"will write its saves directly.*{cause}", output)) == 1, output
    assert len(desk.events("saved")) > 1
    assert desk.events("copied") == []
    assert load_weights(desk.home / "run")["shared"].any()


def test_a_full_disk_is_reported_and_training_goes_on(desk):
    """The disk has room again before the end."""
    desk.write(
        SCRIPT.replace(
            "        draw = ",
            "        step == 30 and Path('run/checkpoints/filler').unlink()\n        draw = ",
        )
    )
    (desk.home / "run/checkpoints").mkdir(parents=True)
    command = (
        "mount -t tmpfs -o size=1m tmpfs run/checkpoints; head -c 1m /dev/zero >run/checkpoints/filler;"
        ' "$0" run --run-dir=run --allow-changes --checkpoint-every=50ms main.py && ls -A run/checkpoints'
    )
    output = desk.finish(
        desk.spawn("unshare", "--map-root-user", "--mount", "bash", "-c", command, desk.ddpl)
    )
    assert re.search(r"could not save step \d+: No space left on device", output), output
    assert "step-40" in output
    assert "partial" not in output


def processes_in(directory):
    """A slot has no name, so it is gone when they are."""
    links = Path("/proc").glob("[0-9]*/cwd")
    return [link.parent.name for link in links if os.path.realpath(link) == str(directory)]


@pytest.mark.parametrize(
    ("flag", "kills"),
    [
        ("--warm-restart", 8),
        pytest.param("--warm-restart", 100, marks=pytest.mark.slow),
        pytest.param("", 100, marks=pytest.mark.slow),
    ],
    ids=["a few", "warm", "cold"],
)
def test_random_kills_of_workers_and_agents_change_no_bit(desk, flag, kills):
    desk.write(SCRIPT)
    chance, env, hits = (
        random.Random(len(flag)),
        {"NUMBERS": "3000000", "SLEEP": "0"},
        {"copy": 0, "write": 0},
    )

    def start(steps):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            line = f"--nnodes=2 --master-addr=127.0.0.1 --control-port={probe.getsockname()[1]} {flag}"
        line += " --copy-every=5ms --checkpoint-every=100ms --max-restarts=999"
        return [desk.start(f"{line} --node-rank={node} main.py", STEPS=str(steps), **env) for node in (0, 1)]

    def remove(pattern):
        for path in desk.home.glob(pattern):
            path.unlink(missing_ok=True)

    def is_held_in_a_copy(pid, rank):
        if not (mark := desk.home / f"copying-{rank}").exists():
            return False
        os.kill(pid, signal.SIGSTOP)
        if not (is_in_it := mark.exists()):
            os.kill(pid, signal.SIGCONT)
        return is_in_it

    agents = start(10**9)
    for count in range(1, kills + 1):
        desk.wait_for("pid-0", "pid-1")
        time.sleep(chance.uniform(0, 0.6))
        victim = chance.randrange(2)
        is_agent = count % 8 == 0 or count == kills
        pid = agents[victim].pid if is_agent else int((desk.home / f"pid-{victim}").read_text())
        assert pid in [agents[victim].pid, *descendants(agents[victim].pid)]
        # Chance alone seldom hits a copy. A worker that is held still cannot leave it before the kill.
        deadline = time.monotonic() + 60
        while count % 3 == 0 and not is_agent and not is_held_in_a_copy(pid, victim):
            assert time.monotonic() < deadline, "waited a minute for a copy"
        while not (is_writing := any(desk.home.glob(PARTS))) and count % 3 == 1:
            assert time.monotonic() < deadline, "waited a minute for a write"
        hits["copy"] += any(desk.home.glob("copying-*"))
        hits["write"] += is_writing
        remove("pid-*")
        os.kill(pid, signal.SIGKILL)
        remove("copying-*")
        if is_agent:
            outputs = [agent.communicate(timeout=100)[0] for agent in agents]
            assert not re.search("start cold|damaged|could not save|directly", "".join(outputs)), outputs
            deadline = time.monotonic() + 10
            while left := processes_in(desk.home):
                assert time.monotonic() < deadline, f"{left} are still there"
            if count < kills:
                agents = start(10**9)
    steps = max(event["step"] for event in desk.events("saved")) + 200
    for agent in start(steps):
        desk.finish(agent)
    assert processes_in(desk.home) == []
    broken = (desk.home / "run").rename(desk.home / "broken")
    desk.run(workers=2, STEPS=str(steps), **env)
    assert contents_of(broken / f"checkpoints/step-{steps}") == contents_of(
        desk.home / f"run/checkpoints/step-{steps}"
    )
    print(f"{kills} kills in {steps} steps; in a copy or a write: {hits}")
    assert min(hits.values()) >= kills // 5, hits
