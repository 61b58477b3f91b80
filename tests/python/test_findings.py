"""What ddpl sees of scripts that never call it. tests/slurm/test_findings.py has one fault at a time."""

import json
import os
import re
import signal
import struct
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TRAIN = ROOT / "tests/findings/train.py"


def command(desk, *words, code=0):
    return desk.finish(desk.spawn(desk.ddpl, *words), code)


def test_a_slow_rank_and_bad_gpus_are_found_and_the_stacks_are_shown(desk, build_nvml):
    # A later driver, with a new name for one function and no figure for the power.
    nvml = build_nvml(CurrentClocksThrottleReasons="CurrentClocksEventReasons", GetPowerUsage="Gone")
    gpus = {"CUDA_VISIBLE_DEVICES": "GPU-1,0", "NVML_GPUS": "faulty hot idle", "LD_LIBRARY_PATH": str(nvml)}
    job = desk.start(f"{TRAIN} --sleeps --slower=3 --steps=200", workers=2, **gpus)
    record = desk.home / "run/logs/performance.json"
    desk.wait_until("steps", lambda: record.exists() and json.loads(record.read_text())["steps"])
    stacks = command(desk, "stacks", "run")
    assert sorted(re.findall(r"^ranks? ([-01]+) on .*, innermost", stacks, re.M)) in (["0", "1"], ["0-1"])
    assert f'File "{TRAIN}", line' in stacks

    log = desk.finish(job)
    status = json.loads(command(desk, "status", "--json", "run"))
    assert [it["kind"] for it in status["findings"]] == ["slow_rank", "throttled_gpu", "gpu_errors"], log
    assert (status["slow_ranks"], status["step"], status["saved_step"]) == ([1], 200, None)
    assert min(it["split"]["steps"] for it in json.loads(record.read_text())["ranks"]) > 180
    assert 0 < status["steps_per_s"] < 1 / 0.075
    assert [event["event"] for event in desk.lines("events.jsonl")] == [
        "run_started",
        "workers_started",
        "steps_seen",
        "run_ended",
    ]
    assert status["seconds"]["start_up"] > 0.5
    text = command(desk, "status", "run", "--html=page.html")
    for said in [log, text, (desk.home / "page.html").read_text()]:
        assert re.search(r"rank 1 on \S+ keeps the others waiting", said)
        assert re.search(r"by heat, to 25% of its clock in 100% of the samples: GPU GPU-1 on", said)
        assert "2 uncorrected ECC error(s), Xid 48 for GPU 0 on" in said
    assert re.search(r"GPUs +2, 80% busy; up to 20.0 GiB of 80.0 GiB$", text, re.M)
    assert "is not running" in command(desk, "stacks", "run", code=2)


def test_equal_stacks_are_folded_and_only_the_owner_may_ask(desk):
    desk.write("""
        import os, pathlib, time
        def rest(): pathlib.Path(os.environ["RANK"]).touch(), time.sleep(100)
        def rest_elsewhere(): rest()
        rest_elsewhere() if os.environ["RANK"] == "2" else rest()
    """)
    job = desk.start(workers=4)
    desk.wait_for("0", "1", "2", "3")
    strangers = desk.home / "run/claims/stacks-1-stranger.request"
    strangers.with_suffix("").touch()
    os.chown(strangers.with_suffix(""), 65534, 65534)
    strangers.with_suffix("").rename(strangers)
    groups = command(desk, "stacks", "run").split("\n\n")
    assert [(it.partition(" on ")[0], "rest_elsewhere" in it) for it in groups] == [
        ("ranks 0-1, 3", False),
        ("rank 2", True),
    ]
    assert [*desk.home.glob("run/claims/stacks-*")] == [strangers]
    assert job.poll() is None
    job.send_signal(signal.SIGTERM)
    desk.finish(job, 143)


COMPILED = """
    import sys, torch
    from torch._dynamo.utils import counters
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo")
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model = torch.nn.parallel.DistributedDataParallel(net)
    first, second = (torch.optim.SGD([it], 0.1) for it in net[0].parameters())
    batches = iter(torch.utils.data.DataLoader(torch.rand(40, 4), 4))

    @torch.compile(backend="aot_eager")
    def step():
        loss = model(next(batches)).sin().sum()
        loss.backward()
        torch.distributed.all_reduce(loss.detach())
        second.step()
        return loss

    print([(step().item(), first.step()) for _ in range(10)], dict(counters["stats"]))
    # A thread of Gloo's that still holds a tensor when Python ends aborts the process.
    torch.distributed.barrier()
"""


def test_compiled_steps_are_counted_and_compiled_as_without_the_hook(desk):
    desk.write(COMPILED)
    with_hook = desk.run()
    assert json.loads(command(desk, "status", "--json", "run"))["step"] == 10
    (desk.home / "run").rename(desk.home / "with")
    without = desk.run("--no-python-hook main.py")
    assert json.loads(command(desk, "status", "--json", "run"))["step"] is None
    [results] = [line for line in without.splitlines() if "unique_graphs" in line]
    assert results in with_hook
    assert "_ddpl" not in with_hook


def test_threads_pipelines_and_optimisers_that_take_turns_come_to_no_harm(desk):
    desk.write("""
        import threading, torch
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        torch.distributed.init_process_group("gloo")
        sharded, plain = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.ones(1))
        fully_shard(sharded, mesh=torch.distributed.init_device_mesh("cpu", [1]))
        stage = PipelineStage(sharded, 0, 1, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=lambda a, b: (a - b).sum())
        optimizers = [torch.optim.SGD(it, 0.1) for it in [sharded.parameters(), [plain], [plain]]]

        def train(optimizer):
            for _ in range(25):
                schedule.step(torch.ones(4, 4), target=torch.ones(4, 4))
                optimizer.step()

        for optimizer in optimizers:
            (thread := threading.Thread(target=train, args=[optimizer])).start()
            thread.join()
        print("hooks:", len(plain._post_accumulate_grad_hooks or "1"))
    """)
    output = desk.run()
    assert "Traceback" not in output
    assert "hooks: 1" in output
    assert json.loads(command(desk, "status", "--json", "run"))["step"] >= 25


def test_the_hook_imports_no_pytorch(desk):
    desk.write("import sys; print([it for it in sys.modules if it.startswith(('torch', 'numpy'))])")
    assert desk.run().endswith("[0] []\n")


def test_a_gpus_waits_are_counted_once_their_events_have_passed(tmp_path, monkeypatch):
    """On a stand-in for torch.cuda that has nothing with which to wait."""
    monkeypatch.setitem(sys.modules, "_ddpl_after_import", types.SimpleNamespace(after_import=None))
    monkeypatch.setenv("DDPL_SOCKET", str(tmp_path / "0"))
    from ddpl._steps import RECORD, StepTimer, as_wait_for_peers

    gpu = types.SimpleNamespace(queued=0, done=0, is_capturing=False)

    class Event:
        def __init__(self, enable_timing):
            self.record = lambda: setattr(self, "at", gpu.queued)
            self.query = lambda: self.at <= gpu.done
            self.elapsed_time = lambda end: 1e3 * (end.at - self.at)

    cuda = types.SimpleNamespace(
        Event=Event, current_device=lambda: 1, is_current_stream_capturing=lambda: gpu.is_capturing
    )
    timer = StepTimer(types.SimpleNamespace(cuda=cuda, compiler=types.SimpleNamespace(is_compiling=bool)))
    wait = as_wait_for_peers(timer, lambda seconds: setattr(gpu, "queued", gpu.queued + seconds))
    timer.stepped(None)
    timer.gpu = 1
    for gpu.done, gpu.is_capturing in [(0, False), (2, False), (99, True), (99, False)]:
        wait(2)
        timer.stepped(None)
    records = struct.iter_unpack(RECORD.format, (tmp_path / "0.steps").read_bytes())
    assert [record[5] for record in records][2:] == [0, 2, 0, 4]


def test_the_trainer_gives_the_same_split(desk):
    config = ["train", ROOT / "configs/quickstart.toml", "--nproc-per-node=2", "--run-dir=run"]
    command(desk, *config, "--set=train.epochs=1")
    record = json.loads((desk.home / "run/logs/performance.json").read_text())
    assert record["steps"] == desk.events("run_ended")[0]["steps"]["count"]
    assert [min(rank["split"].values()) > 0 for rank in record["ranks"]] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_job_on_a_busy_machine_has_no_slow_rank(desk, seed):
    for _ in range(1 + seed % 3):
        desk.spawn("setsid", "sh", "-c", "while :; do :; done")
    desk.run(f"{TRAIN} --evaluations={seed} --steps=160", workers=2 + seed % 2)
    record = json.loads((desk.home / "run/logs/performance.json").read_text())
    seconds = [sum(rank["split"].values()) - rank["split"]["steps"] for rank in record["ranks"]]
    assert [each > 8 for each in seconds] == [True] * (2 + seed % 2)
    print(record["findings"])
    assert record["slow_ranks"] == []


@pytest.fixture
def small_cgroup():
    """Below this process's own. It needs root, and version 1's memory controller."""
    own = re.search(r":memory:(.*)", Path("/proc/self/cgroup").read_text())[1]
    group = Path(f"/sys/fs/cgroup/memory{own}/ddpl-test-{os.getpid()}")
    group.mkdir()
    (group / "memory.limit_in_bytes").write_text(str(700 << 20))
    yield ["sh", "-c", f'echo $$ >{group}/cgroup.procs; exec "$@"', "sh"]
    group.rmdir()


@pytest.mark.slow
def test_a_death_by_the_oom_killer_is_named(desk, small_cgroup):
    desk.write("kept = [b'x' * (1 << 20) for _ in range(2000)]")
    output = desk.finish(desk.spawn(*small_cgroup, desk.ddpl, "run", "--run-dir=run", "main.py"), 1)
    assert "the kernel's OOM killer ended it" in output
    assert [it["kind"] for it in json.loads(command(desk, "status", "--json", "run"))["findings"]] == [
        "out_of_memory"
    ]
    desk.write("import os; os.kill(os.getpid(), 9)")
    assert "OOM" not in desk.finish(
        desk.spawn(*small_cgroup, desk.ddpl, "run", "--run-dir=run", "main.py"), 1
    )


@pytest.mark.slow
def test_a_save_that_would_not_fit_in_the_cgroup_is_direct(desk, small_cgroup):
    desk.write("""
        import ddpl, torch
        run = ddpl.resume()
        run.state["parts"] = [torch.ones(1 << 20) for _ in range(80)]
        for step in run.steps(2): pass
    """)
    output = desk.finish(desk.spawn(*small_cgroup, desk.ddpl, "run", "--run-dir=run", "main.py"))
    assert "will write its saves directly" in output
    assert (desk.home / "run/checkpoints/step-2/rank-0.safetensors").stat().st_size > 320 << 20


@pytest.mark.slow
def test_a_restart_with_no_room_to_load_from_memory_loads_from_the_disk(desk, small_cgroup):
    """The state fits three times less a little: in the script, in the slot, and not in a load too."""
    desk.write("""
        import ddpl, os, time, torch
        class State:
            def __init__(self): self.tensors = {"a": torch.ones(145 << 18)}
            def state_dict(self): return self.tensors
            def load_state_dict(self, tensors): self.tensors = tensors
        run = ddpl.resume(state=State())
        for step in run.steps(9):
            time.sleep(0.5)
            assert step < 6 or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """)
    line = ["run", "--run-dir=run", "--checkpoint-every=2s", "--max-restarts=1", "main.py"]
    output = desk.finish(desk.spawn(*small_cgroup, desk.ddpl, *line))
    assert re.search(r"resuming after step \d, from /", output), output
    assert desk.events("copied")[0]["step"] < 7
    assert "OOM" not in output
