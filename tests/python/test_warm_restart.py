"""`--warm-restart`: a warm worker is like a cold one, or else it starts cold and says why."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from conftest import descendants

RESTARTS = "--warm-restart --max-restarts=2"
# Each attempt but the last ends in a crash, once all ranks have described themselves.
DESCRIBE = """
    import json, os, random, signal, sys, time
    was_imported = "numpy" in sys.modules
    FIRST
    import numpy.random, own
    from pathlib import Path
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    status = dict(line.split(":") for line in open("/proc/self/status"))
    sys.stdout.reconfigure(encoding="utf-8"), sys.stderr.reconfigure(encoding="utf-8")
    print("out", attempt), print("err", attempt, file=sys.stderr)
    Path(f"{attempt}-{own.RANK}.json").write_text(json.dumps({
        "is_warm": was_imported,
        "draws": [random.random(), numpy.random.rand(), *EXTRA],
        "environment": dict(os.environ),
        "same": {
            "argv": sys.argv, "path": sys.path, "name": __name__, "rank": own.RANK,
            "signals": [status[name] for name in ["SigBlk", "SigIgn", "SigCgt", "Cpus_allowed"]],
            "descriptors": len(os.listdir("/proc/self/fd")),
            "tree": [os.getpgrp() == os.getpid(), os.getsid(0) == os.getppid()],
            "input": os.path.realpath("/proc/self/fd/0").partition(":")[0].rpartition("/")[2],
        },
    }))
    while attempt < 2 and len([*Path().glob(f"{attempt}-*.json")]) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    sys.exit(attempt < 2)
"""


def describe(desk, line="main.py a é", first="", extra="[]", workers=1, **env):
    desk.write(DESCRIBE.replace("FIRST", first).replace("EXTRA", extra))
    desk.write("import os; RANK = os.environ['RANK']", "own.py")
    output = desk.run(f"{RESTARTS} {line}", workers=workers, **env)
    return output, [json.loads(path.read_text()) for path in sorted(desk.home.glob("?-?.json"))]


@pytest.mark.parametrize(
    ("line", "first", "extra"),
    [("main.py a é", "import torch", "torch.rand(1, dtype=torch.double).tolist()"), ("-m main -m", "", "[]")],
    ids=["script", "module"],
)
def test_a_warm_worker_is_like_a_cold_one(desk, line, first, extra):
    output, seen = describe(desk, line, first, extra, workers=2)
    assert [it["is_warm"] for it in seen] == [False] * 2 + [True] * 4, output
    draws = [draw for it in seen for draw in it["draws"]]
    assert len(set(draws)) == len(draws)
    for cold, warm in zip(seen[:2], seen[4:], strict=True):
        assert warm["same"] == cold["same"]
        differing = {name for name, _ in cold["environment"].items() ^ warm["environment"].items()}
        assert differing == {
            "DDPL_SOCKET",
            "MASTER_PORT",
            "TORCHELASTIC_ERROR_FILE",
            "TORCHELASTIC_RESTART_COUNT",
            "_DDPL_ADDED",
            "_DDPL_FIRST_SEED",
            "_DDPL_STORE",
        }
    assert "out 2\n" in (desk.home / "run/logs/run-1/rank-1.log").read_text()
    assert output.count("err 2") == 2


def fake_library(desk, source):
    """An installed package with the name of one that the warm Python imports."""
    (desk.home / "site-packages").mkdir()
    desk.write(source, "site-packages/timm.py")
    return {"first": "import timm", "PYTHONPATH": str(desk.home / "site-packages")}


def test_a_library_may_copy_the_whole_environment(desk):
    output, seen = describe(
        desk, **fake_library(desk, "import os; dict(os.environ), os.environ.copy()\nimport numpy")
    )
    assert [it["is_warm"] for it in seen] == [False, True, True], output


@pytest.mark.parametrize(
    ("library", "why"),
    [
        ("import os; os.environ.get('MASTER_PORT')", "a library reads MASTER_PORT"),
        (
            "import _thread, time; _thread.start_new_thread(time.sleep, (99,))",
            "starts the thread",
        ),
        ("import colorsys", "your colorsys.py has the name"),
        ("import sys; sys.path.append('.'); import own", "imports own from"),
    ],
    ids=["variable", "thread", "shadowed", "own code"],
)
def test_a_library_that_cannot_be_shared_means_a_cold_start(desk, library, why):
    desk.write("", "colorsys.py")
    output, seen = describe(desk, **fake_library(desk, library))
    assert [it["is_warm"] for it in seen] == [False] * 3
    assert [why in line for line in output.splitlines() if "will start cold" in line] == [True], output


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (
            {"first": "os.environ['OPENBLAS_NUM_THREADS'] = '3'"},
            "the script sets OPENBLAS_NUM_THREADS before it imports numpy",
        ),
        ({"OMP_PROC_BIND": "true"}, "OMP_PROC_BIND is set"),
        ({"line": f"env {sys.executable} main.py"}, "with no wrapper"),
        ({"line": "--no-python-hook main.py"}, "--no-python-hook is given"),
    ],
    ids=["set early", "bound", "wrapper", "no hook"],
)
def test_other_reasons_for_a_cold_start(desk, options, why):
    output, seen = describe(desk, **options)
    assert [it["is_warm"] for it in seen] == [False] * 3
    assert [why in line for line in output.splitlines() if "will start cold" in line] == [True], output


def test_a_library_of_the_users_own_means_a_cold_start(desk):
    desk.write("", "vendor/timm.py")
    options = fake_library(desk, "") | {"first": "sys.path.insert(0, 'vendor'); import timm"}
    assert "your timm.py has the name" in describe(desk, **options)[0]


def test_a_warm_python_that_fails_does_not_run_the_script(desk):
    spoil = "open(os.path.dirname(os.environ['DDPL_SOCKET']) + '/imports', 'a').write('[\\n'); time.sleep(1)"
    output, _ = describe(desk, first=f"open('starts', 'a').write('x'); {spoil}")
    assert "warm Python has ended" in output
    assert (desk.home / "starts").read_text() == "xxx"


def test_a_warm_worker_takes_the_notice_and_a_dead_warm_python_is_no_harm(desk):
    desk.write("""
        import os, signal, sys, time
        from pathlib import Path
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(75))
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        Path(f"{attempt}-{'warm' if 'numpy' in sys.modules else 'cold'}").write_text(str(os.getpid()))
        import numpy
        Path(f"ready-{attempt}").touch()
        time.sleep(100)
    """)
    for run in ["run", "again"]:
        agent = desk.start(f"{RESTARTS} main.py")
        desk.wait_for("ready-0")
        worker = int((desk.home / "0-cold").read_text())
        if run == "again":
            [warm] = [pid for pid in descendants(agent.pid) if os.getsid(pid) != os.getsid(worker)]
            os.kill(warm, signal.SIGKILL)
            desk.wait_until("its end", lambda pid=warm: "Z" in Path(f"/proc/{pid}/stat").read_text().split())
        os.kill(worker, signal.SIGKILL)
        desk.wait_for("ready-1", "1-warm" if run == "run" else "1-cold")
        desk.signal_all(agent, signal.SIGUSR1)
        assert ("warm Python has ended" in desk.finish(agent, 75)) == (run == "again")
        for path in desk.home.glob("ready-*"):
            path.unlink()
