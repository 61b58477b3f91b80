"""What belongs to an experiment besides its command, and workers that do not go on from their save."""

import signal

import pytest

READS = {
    "named": ("main.py --config=c.json", "open('c.json').read()"),
    "by a fixed path": ("main.py", "import pathlib; pathlib.Path('c.json').read_text()"),
    "by a shell": ("sh main.py c.json", "cat $1"),
}
LEAVES_A_RESULT = "import ddpl; (ddpl.run_dir() / 'result').touch()\n"


@pytest.mark.parametrize("how", READS)
def test_an_edited_config_is_another_experiment(desk, how):
    line, source = READS[how]
    desk.write(("touch $DDPL_RUN_DIR/result; " if "shell" in how else LEAVES_A_RESULT) + source)
    desk.write("1", "c.json")
    desk.run(line), desk.run(line)
    desk.write("2", "c.json")
    assert "c.json has changed; what the job had read is in run/logs/configs/" in desk.run(line, 2)
    assert (desk.home / "run/logs/configs/read-c.json").read_text() == "1"
    assert "going on with the changed c.json" in desk.run(f"--allow-changes {line}")
    desk.run(line)


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("main.py s.json", "n = open('s.json').read(); open('s.json', 'w').write(n + '1')"),
        (
            "main.py",
            "import os; open('t', 'w').write(open('s.json').read() + '1'); os.replace('t', 's.json')",
        ),
        ("main.py", "import os; os.system('date +%N > made.yaml'); open('made.yaml').read()"),
        ("sh main.py s.json", "date +%N > $1; cat $1"),
        ("main.py s.json", "import os; os.system('date +%N > s.json')"),
    ],
)
def test_a_file_that_the_job_writes_is_no_config(desk, line, source):
    desk.write(("touch $DDPL_RUN_DIR/result; " if line.startswith("sh") else LEAVES_A_RESULT) + source)
    desk.write("1", "s.json")
    for _ in range(3):
        desk.run(line)


def test_a_restart_does_not_read_a_config_that_was_edited_meanwhile(desk):
    desk.write("import sys; print('read', open('c.yaml').read()); open('up', 'w'); sys.exit(input())")
    desk.write("old", "c.yaml")
    job = desk.start("--max-restarts=1 main.py")
    desk.wait_for("up")
    desk.write("new", "c.yaml")
    output = desk.finish(job, 2)
    assert "c.yaml has changed since this job first read it" in output
    assert "read new" not in output


FORGETFUL = """
    import os, time, ddpl
    for step in range(1, 10 if os.environ["DDPL_RUN_NUMBER"] > "1" else 10**6):
        time.sleep(0.05)
        open(f"step-{step}", "w")
        if ddpl.checkpoint_due(step):
            ddpl.checkpoint_done(step)
"""


@pytest.mark.parametrize(("next_job", "code"), [("7", 1), ("8", 0)])
def test_workers_that_start_again_from_the_beginning_are_not_passed_over(desk, next_job, code):
    desk.write(FORGETFUL)
    job = desk.start(SLURM_JOB_ID="7", SLURMD_NODENAME="n")
    desk.wait_for("step-3")
    job.send_signal(signal.SIGUSR1)
    desk.finish(job, 75)
    output = desk.run(code=code, SLURM_JOB_ID=next_job, SLURMD_NODENAME="n", SLURM_RESTART_COUNT="1")
    assert "started again with step 1, although there is a save of step" in output
