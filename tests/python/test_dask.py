"""`ddpl.dask` on a real cluster of processes, on loopback."""

import importlib
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

PACKAGE = Path(__file__).resolve().parents[2] / "python"


@pytest.fixture
def dask(ddpl, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PACKAGE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{ddpl.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return importlib.import_module("ddpl.dask")


@pytest.fixture
def client(dask):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


def is_alive(pid):
    return Path(f"/proc/{pid}/cwd").exists()


def make_job():
    """Defined in here, it is pickled by value, as a notebook's function is."""

    def job(steps, pause=0.0):
        import ddpl
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        rank, checkpoints = dist.get_rank(), ddpl.Checkpoints()
        start = int(path.read_text()) if (path := checkpoints.newest()) else 0
        for step in range(start + 1, steps + 1):
            dist.all_reduce(total := torch.tensor([rank + 1, os.getpid() * rank]))
            ddpl.log(step, total=total[0], other=total[1].item())
            time.sleep(pause)
            if ddpl.checkpoint_due(step):
                if rank == 0:
                    with checkpoints.write(step) as path:
                        path.write_text(str(step))
                ddpl.checkpoint_done(step)
        dist.destroy_process_group()
        return rank, total[0].item(), start

    return job


def test_results_come_by_rank_and_metrics_as_they_are_logged(dask, client):
    seen = []
    results = dask.run(
        client, make_job(), 5, kwargs={"pause": 0.3}, on_log=lambda it: seen.append((it, time.time()))
    )
    assert results == [(0, 3, 0), (1, 3, 0)]
    assert [(report["step"], report["total"]) for report, _ in seen] == [(step, 3) for step in range(1, 6)]
    assert seen[-1][1] - seen[0][1] > 0.5


def test_workers_that_see_the_same_gpus_give_one_process_for_each(dask, client):
    for address, order in zip(client.nthreads(), ["0,1,2", "1,2,0"], strict=True):
        client.run(lambda order=order: os.environ.update(CUDA_VISIBLE_DEVICES=order), workers=[address])
    assert dask.run(client, lambda: os.environ["LOCAL_RANK"]) == ["0", "1", "2"]


def test_an_exception_is_raised_with_its_traceback(dask, client):
    with pytest.raises(dask.JobFailed, match=r"(?s)rank 1 on .*ZeroDivisionError"):
        dask.run(client, lambda: 1 / (1 - int(os.environ["RANK"])))


@pytest.mark.parametrize(("victim", "restarts"), [(0, 0), (1, 0), (1, 1)])
def test_a_worker_that_is_killed_costs_a_restart_or_an_error(dask, client, victim, restarts):
    pids, killed = client.run(os.getpid), []

    def kill_once(report):
        if report["step"] == 10 and not killed:
            killed.append(report["other"])
            os.kill(pids[sorted(pids)[victim]], signal.SIGKILL)

    options = {"max_restarts": restarts, "on_log": kill_once, "options": ["--checkpoint-every=100ms"]}
    if restarts:
        [(_, total, start), _] = dask.run(client, make_job(), 60, 0.05, **options)
        assert total == 3
        assert 0 < start < 60
    else:
        with pytest.raises(dask.JobFailed, match=f"the Dask worker {sorted(pids)[victim]} is gone"):
            dask.run(client, make_job(), 10**6, 0.05, **options)
    assert not is_alive(killed[0])


def test_an_interrupted_caller_stops_the_job_with_a_save(dask, client, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dask.run(client, make_job(), 10**6, 0.05, on_log=interrupt, run_dir="run")
    deadline = time.monotonic() + 60
    while "run_ended" not in (tmp_path / "run/events.jsonl").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert [*tmp_path.glob("run/checkpoints/step-*")]


@pytest.mark.slow
def test_a_retry_in_the_prefect_example_resumes_to_the_same_loss(client, desk):
    def start_flow():
        example = [sys.executable, PACKAGE.parent / "examples/with_prefect.py", client.scheduler.address]
        offline = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1", "PREFECT_API_URL": ""}
        home = str(desk.home / "prefect")
        return desk.spawn(*example, "--save-every=1s", PYTHONPATH=str(PACKAGE), PREFECT_HOME=home, **offline)

    flow = start_flow()
    desk.wait_until("a save", lambda: any(desk.home.glob("ddpl-runs/*/checkpoints/step-*")))
    for agent in client.run(lambda: [*map(int, os.popen(f"pgrep -P {os.getpid()} ddpl"))]).popitem()[1]:
        os.kill(agent, signal.SIGKILL)
    broken, unbroken = desk.finish(flow), desk.finish(start_flow())
    assert ("Retry 1/3" in broken, "resuming after step" in broken, "resuming" in unbroken) == (
        True,
        True,
        False,
    )
    assert re.search("final loss: .*", broken)[0] == re.search("final loss: .*", unbroken)[0]
