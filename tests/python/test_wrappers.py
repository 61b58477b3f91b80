"""Workers behind programs that do not `exec` them."""

import signal
import sys

import pytest

ON_NOTICE = """
    import os, signal, time
    told = []
    signal.signal(signal.SIGUSR1, lambda *_: told.append(1))
    open("up", "w").close()
    while not told:
        time.sleep(0.02)
    time.sleep(1.5)
    print("saving")
    open("saved", "w").write(str(len(told)))
"""
ON_CHANNEL = """
    import ddpl, itertools, time
    for step in itertools.count(1):
        if ddpl.checkpoint_due(step):
            time.sleep(1.5)
            print("saving")
            open("saved", "w").write("1")
            ddpl.checkpoint_done(step)
        open("up", "w").close()
        time.sleep(0.02)
"""
PYTHON = f"{sys.executable} main.py"
SCRIPTS = {
    "plain": f"{PYTHON}\necho over",
    "tee": f"{PYTHON} 2>&1 | tee log",
    "exit trap": f"trap 'echo tidy' EXIT\n{PYTHON}",
    "forwarding": f"trap 'kill -USR1 $!; wait $!; exit' USR1\n{PYTHON} & wait",
    "lasting tee": f"trap 'echo term' TERM\n{PYTHON} | tee log",
    "monitored": f"{PYTHON} & sh -c 'trap \"sleep 0.2; exit\" TERM; while sleep 0.1; do :; done' & wait %1",
    "leaving": f"trap 'exit 0' TERM\n{PYTHON} & wait",
}


@pytest.fixture
def command(desk, tools, wrapper):
    if wrapper == "pixi":
        desk.write(
            '[workspace]\nname = "a"\nchannels = []\nplatforms = ["linux-64", "linux-aarch64"]', "pixi.toml"
        )
    desk.write(f"#!/bin/bash\n{SCRIPTS.get(wrapper)}\n", "wrapper")
    (desk.home / "wrapper").chmod(0o755)
    return {
        "conda": f"{tools}/conda run -p {tools.parent} {PYTHON}",
        "uv": f"{tools}/uv run --offline --no-project --python {sys.executable} python main.py",
        "pixi": f"{tools}/pixi run --as-is {PYTHON}",
    }.get(wrapper, "./wrapper")


@pytest.mark.parametrize("wrapper", [*SCRIPTS, "conda", "uv", "pixi"])
@pytest.mark.parametrize(
    ("source", "is_for_all"),
    [(ON_NOTICE, False), (ON_NOTICE, True), (ON_CHANNEL, True)],
    ids=["notice", "term", "channel"],
)
def test_the_real_worker_is_told_once_and_has_its_time(desk, command, source, is_for_all):
    desk.write(source)
    job = desk.start(command)
    desk.wait_for("up")
    if is_for_all:
        desk.signal_all(job, signal.SIGTERM)
    else:
        job.send_signal(signal.SIGUSR1)
    output = desk.finish(job, 143 if is_for_all else 75)
    assert (desk.home / "saved").read_text() == "1", output
    assert "warning" not in output


def test_a_script_whose_shell_is_killed_has_not_finished_with_its_first_program(desk):
    desk.write("""
        import ddpl, os, time
        ddpl.begin(0, 0)
        open("up", "w").close()
        while not os.path.exists("end"):
            time.sleep(0.02)
    """)
    desk.write(SCRIPTS["plain"], "wrapper")
    job = desk.start("bash wrapper")
    desk.wait_for("up")
    desk.signal_all(job, signal.SIGTERM)
    (desk.home / "end").touch()
    desk.finish(job, 143)


def test_a_copy_before_the_program_does_not_use_up_the_notice(desk):
    desk.write(ON_NOTICE)
    desk.write(f"touch copying; sleep 2 | dd of=/dev/null; exec {PYTHON}", "wrapper")
    job = desk.start("bash wrapper")
    desk.wait_for("copying")
    job.send_signal(signal.SIGUSR1)
    desk.finish(job, 75)


def test_a_wrapper_that_hides_a_crash_in_a_stop_has_not_finished(desk):
    desk.write("""
        import ddpl, os, time
        ddpl.begin(0, 9)
        open("up", "w").close()
        while not os.path.exists("crash"):
            time.sleep(0.02)
        os.abort()
    """)
    desk.write(SCRIPTS["plain"], "wrapper")
    job = desk.start("sh wrapper")
    desk.wait_for("up")
    job.send_signal(signal.SIGUSR1)
    desk.wait_until("the stop", lambda: desk.events("stopping"))
    (desk.home / "crash").touch()
    desk.finish(job, 75)
