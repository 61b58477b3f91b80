"""When what a script writes becomes a checkpoint, with ddpl and without."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from ddpl import _standalone
from ddpl._files import Series

ROOT = Path(__file__).resolve().parents[2]
CASES = json.loads((ROOT / "tests/fixtures/publishing.json").read_text())
PRELUDE = """
    import os, signal, sys, threading, time, ddpl
    from pathlib import Path
    rank, checkpoints = int(os.environ["RANK"]), ddpl.Checkpoints("saves", suffix="", keep=1)

    def save(step, **options):
        with checkpoints.write(step, **options) as path:
            path.mkdir()
            (path / f"of-{rank}").touch()

    def wait_for(name):
        while not Path(name).exists():
            time.sleep(0.01)

    def barrier(name):
        Path(f"{name}-{rank}").touch()
        wait_for(f"{name}-{1 - rank}")
"""
BOTH = ["of-0", "of-1"]


def saves(desk):
    return {path.name: sorted(os.listdir(path)) for path in (desk.home / "saves").iterdir()}


@pytest.mark.parametrize("case", CASES, ids=[case["about"] for case in CASES])
def test_without_ddpl_it_publishes_and_prunes_as_ddpl_does(tmp_path, case):
    directory = tmp_path / "checkpoints"
    for mark in case.get("marks", []):
        (tmp_path / "kept").mkdir(exist_ok=True)
        (tmp_path / "kept" / mark).touch()

    def make(name, text):
        path = directory / (f"{name}{text}" if name.endswith("/") else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    for claim in case["claims"]:
        make(f"../claims/{claim}", "")
    for name in case["before"]:
        make(name, "old")
    make("partial/" if case["is_directory"] else "partial", "new")
    series = Series(directory, case["suffix"], case["keep"], case["numbers_repeats"])
    arguments = series, directory / "partial", case["step"], (tmp_path, 1)
    if case["published"]:
        _standalone.publish(*arguments)
        new = directory / case["published"]
        assert os.listdir(new) == ["new"] if case["is_directory"] else new.read_text() == "new"
    else:
        with pytest.raises(OSError, match="taken over"):
            _standalone.publish(*arguments)
    assert sorted(os.listdir(directory)) == case["after"]


@pytest.mark.parametrize("steps", ["", "ddpl.checkpoint_due(1)"], ids=["no steps", "steps"])
@pytest.mark.parametrize("is_first", [False, True], ids=["after a whole one", "in a new run"])
def test_half_a_directory_replaces_no_whole_one(desk, steps, is_first):
    desk.write(f"""{PRELUDE}
    if not Path("saves/step-1").exists():
        save(1)
        barrier("saved")
        if {is_first}:
            sys.exit()
    {steps}
    if rank == 0:
        save(2)
        Path("half").touch()
        time.sleep(100)
    wait_for("half")
    os.kill(os.getpid(), signal.SIGKILL)
    """)
    if is_first:
        desk.run(workers=2)
    assert "step 2 is not kept, since rank 1" in desk.run(workers=2, code=1)
    assert saves(desk) == {"step-1": BOTH}


def test_a_lone_writers_directory_is_published_when_the_others_have_gone_on(desk):
    desk.write(f"""{PRELUDE}
    ddpl.checkpoint_due(1)
    if rank == 0:
        save(1)
        assert not Path("saves/step-1").exists()
    barrier("written")
    ddpl.checkpoint_due(2)
    wait_for("saves/step-1")
    barrier("seen")
    if rank == 0:
        save(2, alone=True)
        assert os.listdir("saves") == ["step-2"]
    barrier("end")
    """)
    desk.run(workers=2)


def test_without_steps_a_lone_writer_is_known_by_its_second_save(desk):
    desk.write(f"""{PRELUDE}
    if rank == 0:
        save(1)
        save(2)
        assert os.listdir("saves") == ["step-2"]
    barrier("end")
    """)
    desk.run(workers=2)


def test_ranks_that_all_ask_get_what_one_has_just_written(desk):
    desk.write(f"""{PRELUDE}
    rank or save(1)
    barrier("written")
    assert checkpoints.newest().name == "step-1"
    """)
    assert "warning" not in desk.run(workers=2)


def test_a_save_that_was_due_is_recorded_only_once_it_is_published(desk):
    desk.write(f"""{PRELUDE}
    step = 0
    while not ddpl.checkpoint_due(step := step + 1):
        time.sleep(0.01)
    rank or save(step)
    ddpl.checkpoint_done(step)
    assert os.listdir("saves") == [f"step-{{step}}"]
    while not ddpl.checkpoint_due(step := step + 1):
        time.sleep(0.01)
    rank or save(step)
    ddpl.checkpoint_done(step, error="it never began" if rank else None)
    """)
    desk.run("--checkpoint-every=100ms main.py", workers=2)
    [saved] = desk.events("saved")
    assert saves(desk) == {f"step-{saved['step']}": ["of-0"]}


def test_a_part_that_comes_late_from_a_thread_joins_the_others(desk):
    desk.write(f"""{PRELUDE}
    ddpl.checkpoint_due(1)
    rank or save(1)
    barrier("written")
    ddpl.checkpoint_due(2)
    wait_for("saves/step-1")
    if rank == 1:
        threading.Thread(target=save, args=[1]).start()
    """)
    desk.run(workers=2)
    assert saves(desk) == {"step-1": BOTH}


@pytest.mark.parametrize("keep", [1, 3])
def test_a_rank_may_be_several_checkpoints_behind(desk, keep):
    desk.write(f"""{PRELUDE.replace("keep=1", f"keep={keep}")}
    rank and wait_for("saves/step-3")
    for step in [1, 2, 3]:
        save(step)
    """)
    desk.run(workers=2)
    assert saves(desk) == {f"step-{step}": BOTH for step in [1, 2, 3][-keep:]}


def test_a_rank_that_a_stop_has_killed_may_have_had_a_part(desk):
    desk.write(f"""{PRELUDE}
    if not Path("saves/step-1").exists():
        sys.exit(save(1))
    rank or save(2)
    barrier("half")
    time.sleep(100)
    """)
    desk.run(workers=2)
    job = desk.start(workers=2)
    desk.wait_for("half-0", "half-1")
    job.send_signal(signal.SIGTERM)
    job.wait(60)
    assert saves(desk) == {"step-1": BOTH}


@pytest.mark.parametrize("is_first", [False, True], ids=["after a whole one", "in a new run"])
def test_a_rank_that_has_gone_on_may_have_left_its_part_to_a_thread(desk, is_first):
    desk.write(f"""{PRELUDE}
    if not Path("saves/step-1").exists():
        save(1)
        barrier("saved")
        if {is_first}:
            sys.exit()
    ddpl.checkpoint_due(2)
    rank or save(2)
    barrier("half")
    ddpl.checkpoint_due(3)
    wait_for("saves/step-2") if {is_first} else time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
    """)
    if is_first:
        desk.run(workers=2)
    desk.run(workers=2, code=1)
    assert saves(desk)["step-1"] == BOTH
    assert is_first or "step-2" not in saves(desk)


def test_a_rank_with_nothing_to_add_may_come_first(desk):
    desk.write(f"""{PRELUDE}
    rank or wait_for("left")
    with checkpoints.write(1) as path:
        rank or (path / "of-0").mkdir(parents=True)
    Path("left").touch()
    """)
    desk.run(workers=2)
    assert saves(desk) == {"step-1": ["of-0"]}


@pytest.mark.parametrize("writers", [[0, 1], [0]])
def test_ranks_may_save_in_a_signals_handler(desk, writers):
    desk.write(f"""{PRELUDE}
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(save(7) if rank in {writers} else 0))
    barrier("up")
    while True:
        ddpl.log(1, x=1)
        time.sleep(0.01)
    """)
    job = desk.start(workers=2)
    desk.wait_for("up-0", "up-1")
    job.send_signal(signal.SIGUSR1)
    desk.finish(job, 75)
    assert saves(desk) == {"step-7": [f"of-{rank}" for rank in writers]}


def test_a_job_that_has_lost_its_claim_changes_no_checkpoint(desk):
    desk.write(f"""{PRELUDE}
    save(1)
    (ddpl.run_dir() / "claims/2").write_text("{{}}")
    save(2)
    """)
    assert "another job has taken over" in desk.run(code=1)
    assert [path.name for path in desk.home.glob("saves/step-*")] == ["step-1"]


def test_in_a_container_a_path_may_mean_another_directory(desk):
    desk.write(f"{PRELUDE}\n    save(1)\n    assert checkpoints.newest().name == 'step-1'")
    desk.write(f"mount --bind real saves && exec {sys.executable} main.py", "inside.sh")
    for name in ["real", "saves"]:
        (desk.home / name).mkdir()
    desk.run("unshare --mount sh inside.sh", workers=2)
    assert sorted(os.listdir(desk.home / "real/step-1")) == BOTH


def test_without_ddpl_a_directory_waits_for_every_rank(desk):
    desk.write(f"""{PRELUDE}
    save(1)
    if rank == 0:
        save(2)
    time.sleep(0.5)
    assert [path.name for path in Path("saves").glob("step-*")] == ["step-1"]
    with checkpoints.write(2) as path:
        raise SystemExit(3)
    """)
    env = {"PYTHONPATH": str(ROOT / "python"), "WORLD_SIZE": "2"}
    first, second = (desk.spawn(sys.executable, "-B", "main.py", RANK=rank, **env) for rank in "01")
    desk.finish(second, 3)
    assert "another rank could not write its part" in desk.finish(first, 1)
    assert [sorted(os.listdir(path)) for path in desk.home.glob("saves/step-*")] == [BOTH]


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("ddpl.checkpoint_due(22 if rank else 1)", "began with step"),
        ("ddpl.begin(9 * rank, 9); rank or ddpl.checkpoint_due(1)", "began after step"),
    ],
)
def test_ranks_that_begin_at_different_steps_are_an_error(desk, script, complaint):
    desk.write(f"{PRELUDE}\n    {script}")
    assert complaint in desk.run("--max-restarts=1 main.py", workers=2, code=1)
    assert not desk.events("restarting")


def test_a_directory_need_not_have_a_name_in_utf_8(desk):
    desk.write(r"""
        import os, ddpl
        checkpoints = ddpl.Checkpoints(os.fsdecode(b"caf\xe9"))
        with checkpoints.write(1) as path:
            path.touch()
        assert checkpoints.newest().name == "step-1.pt"
    """)
    desk.run()
