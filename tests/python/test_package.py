"""`import ddpl`, with nothing installed."""

import math
import os
import signal
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[2]
COUNTS = """
    import os, sys, time, ddpl
    from pathlib import Path

    checkpoints, rank = ddpl.Checkpoints(keep=2), os.environ.get("RANK", "0")
    start = int(path.read_text()) if (path := checkpoints.newest()) else 0
    # In place of the collective that keeps a real script's ranks together.
    Path(f"from-{start}-{rank}").touch()
    while len(list(Path().glob(f"from-{start}-*"))) < int(os.environ.get("WORLD_SIZE", 1)):
        time.sleep(0.01)
    for step in range(start + 1, int(sys.argv[1]) + 1):
        time.sleep(0.001 * int(rank))
        ddpl.log(step, {"a/b": step}, zero=0.0, note="text")
        with open(f"steps-{rank}", "a") as file:
            print(step, file=file)
        if ddpl.checkpoint_due(step):
            if rank == "0":
                with checkpoints.write(step) as path:
                    path.write_text(str(step))
            ddpl.checkpoint_done(step)
        if step == start + 20:
            Path(f"up-{rank}").touch()
"""


def scalars(desk, tag):
    return EventAccumulator(str(desk.home / "run/tensorboard")).Reload().Scalars(tag)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGUSR1, 75), (signal.SIGTERM, 143)], ids=["USR1", "TERM"]
)
def test_all_ranks_stop_at_one_step_and_go_on_from_it(desk, number, code):
    desk.write(COUNTS)
    line = "--checkpoint-every=100ms main.py 1000"
    process = desk.start(line, workers=3)
    desk.wait_for("up-0", "up-1", "up-2")
    desk.signal_all(process, number)
    desk.finish(process, code)
    desk.run(line, workers=3)
    steps = [*range(1, 1001)]
    for rank in range(3):
        assert [*map(int, (desk.home / f"steps-{rank}").read_text().split())] == steps
    assert [(line["a/b"], line["note"]) for line in desk.lines("metrics.jsonl")] == [
        (n, "text") for n in steps
    ]
    assert [(each.step, each.value) for each in scalars(desk, "zero")] == [(step, 0) for step in steps]
    assert len(os.listdir(desk.home / "run/checkpoints")) == 2


def test_steps_that_were_lost_leave_the_metrics_and_tensorboard(desk):
    desk.write(COUNTS)
    desk.run("main.py 30")
    desk.write("10", "run/checkpoints/step-10.pt")
    desk.run("--allow-changes main.py 15")
    assert [line["step"] for line in desk.lines("metrics.jsonl")] == [*range(1, 16)]
    assert [each.value for each in scalars(desk, "a/b")] == [*range(1, 16)]


def test_without_ddpl_it_is_harmless(desk):
    desk.write(COUNTS + "    import signal; print(ddpl.run_dir(), signal.getsignal(signal.SIGTERM).name)")
    # -S leaves only the standard library.
    process = desk.spawn(sys.executable, "-SB", "main.py", "30", PYTHONPATH=str(ROOT / "python"))
    assert desk.finish(process) == f"{desk.home}/ddpl-runs/main SIG_DFL\n"
    assert not os.listdir(desk.home / "ddpl-runs/main")


def test_values_come_as_tensors_and_phases_are_recorded(desk):
    desk.write("""
        import ddpl, numpy, torch
        with ddpl.phase("outer"), ddpl.phase("inner"):
            ddpl.log(numpy.int64(3), loss=torch.ones(1, requires_grad=True) / 2, bad=numpy.float32("nan"))
    """)
    assert "Warning" not in desk.run()
    [line] = desk.lines("metrics.jsonl")
    assert (line["step"], line["loss"], line["bad"]) == (3, 0.5, None)
    assert math.isnan(scalars(desk, "bad")[0].value)
    assert [event["name"] for event in desk.events("phase")] == ["outer", "inner", "outer", None]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_leave_the_channel_to_the_rank(desk, method):
    desk.write(f"""
        import ddpl, multiprocessing, subprocess, sys
        if __name__ == "__main__":
            for step in [1, 2]:
                with multiprocessing.get_context("{method}").Pool(1) as pool:
                    assert pool.apply(ddpl.checkpoint_due, [9]) is False
                    assert not ddpl.checkpoint_due(step)
            subprocess.run([sys.executable, "-c", "import ddpl; ddpl.checkpoint_due(9)"], check=True)
    """)
    assert "no checkpoint is ever due in a child" in desk.run()
    assert desk.events("run_ended")[0]["steps"] == {"first": 1, "last": 2, "count": 2}


def test_a_rank_that_the_script_spawns_says_what_to_change(desk):
    desk.write("""
        import ddpl, torch
        def main(rank):
            ddpl.checkpoint_due(1)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=1)
    """)
    assert "in place of spawn(main, ...), call main(" in desk.run(code=1)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("for step in range(10**6): ddpl.checkpoint_due(step)", "did not call ddpl.checkpoint_done("),
        ("ddpl.checkpoint_due(2); ddpl.checkpoint_due(0)", "reported step 0 after step 2"),
        ("ddpl.checkpoint_due(-1)", "-1 cannot be one"),
        ("ddpl.checkpoint_due(1.5)", "cannot be interpreted as an integer"),
    ],
)
def test_a_mistake_is_named(desk, source, complaint):
    desk.write(f"import ddpl\n{source}")
    assert complaint in desk.run("--checkpoint-every=200ms main.py", code=1)


def test_nothing_that_is_logged_ends_the_job_or_spoils_a_line(desk):
    desk.write(r"""
        import ddpl, os
        name = os.fsdecode(b"caf\xe9.jpg")
        for step in [1, 2]:
            ddpl.log(step, {name: name, (1, 2): 3, "step": 9, "time": 0.25, "time_": 1, "a\nb": None})
            ddpl.log(step, losses=[1, 2], label=b"SHIP", huge=10**5000, text="\0" * 10**5, step=step, after=1)
            with ddpl.phase(name * 10**4):
                ddpl.checkpoint_due(step)
    """)
    output = desk.run()
    assert (output.count("`losses` is left out"), output.count("`text` is cut short")) == (1, 1)
    first, second = desk.lines("metrics.jsonl")[2:]
    assert first.pop("time").endswith("Z")
    name = r"caf\udce9.jpg"
    assert first == {"step": 2, name: name, "(1, 2)": 3, "step_": 9, "time_": 0.25, "time__": 1, "a\nb": None}
    assert [*second] == ["step", "time", "huge", "text", "after"]
    assert (second["huge"], set(second["text"])) == (None, {"\0"})


def test_a_second_model_counts_on_from_the_first(desk):
    desk.write("""
        import ddpl
        for _ in range(2):
            ddpl.begin(0, 3)
            for step in [1, 2, 3]:
                ddpl.log(step, {f"{index:0100}": 1 for index in range(700)})
                ddpl.checkpoint_due(step)
    """)
    desk.run()
    assert desk.events("run_ended")[0]["steps"] == {"first": 1, "last": 6, "count": 6}
    assert sum(len(line) - 2 for line in desk.lines("metrics.jsonl") if line["step"] == 6) == 700


def test_a_checkpoint_may_be_a_directory(desk):
    desk.write("""
        import ddpl
        for step in [1, 2, 3, 3]:
            with ddpl.Checkpoints(suffix="", keep=2).write(step) as path:
                path.mkdir()
                (path / "shard").touch()
    """)
    desk.run()
    assert sorted(os.listdir(desk.home / "run/checkpoints")) == ["step-2", "step-3"]


def test_a_kill_in_the_middle_of_a_save_leaves_the_previous_checkpoint(desk):
    desk.write("""
        import ddpl, os
        checkpoints = ddpl.Checkpoints(keep=1)
        if path := checkpoints.newest():
            raise SystemExit(print(os.listdir(checkpoints.directory), path.read_text()))
        for step in [9, 10, 11]:
            with checkpoints.write(step) as path:
                path.write_text(f"of {step}")
                if step == 11:
                    os.kill(os.getpid(), 9)
    """)
    desk.run(code=1)
    assert "['step-10.pt'] of 10" in desk.run()


def test_the_wheel_has_the_binary_and_the_package(desk):
    desk.finish(desk.spawn(sys.executable, "-m", "venv", "venv"))
    install = desk.spawn("venv/bin/pip", "install", "--quiet", ROOT)
    assert install.wait(1500) == 0, install.stdout.read()
    desk.write("import ddpl, pathlib; print(pathlib.Path(ddpl.__file__).with_name('py.typed').exists())")
    assert desk.finish(desk.spawn("venv/bin/python", "main.py")) == "True\n"
    desk.write(COUNTS + "    print(sys.prefix)")
    del desk.env["PYTHON_EXEC"]
    output = desk.finish(desk.spawn("venv/bin/ddpl", "run", "--run-dir=run", "main.py", "3"))
    assert f"[0] {desk.home}/venv" in output
    assert len(desk.lines("metrics.jsonl")) == 3
    desk.finish(desk.spawn("venv/bin/ddpl", "init", "mlp"))
    assert "test accuracy" in desk.finish(desk.spawn("venv/bin/ddpl", "train", "config.toml"))
