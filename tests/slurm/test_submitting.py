"""`ddpl submit` and `ddpl cancel` among Slurm's options, a site's scripts, and other users."""

import itertools
import json
import os
import signal

import pytest

GPUS = [
    "",
    "--gres=gpu:2",
    "--gpus=3",
    "--gpus-per-node=2",
    "--gpus-per-task=1",
    "--gpus=4 --gpus-per-task=1",
    "--gpus-per-socket=1 --sockets-per-node=1",
    "--tres-per-task=gres/gpu=1",
]
TASKS = [
    "",
    "-N2",
    "-n2",
    "--tasks-per-node=2",
    "--ntasks-per-gpu=1",
    "-n2 --ntasks-per-socket=2",
    "-n16 -N1",
]
CPUS = ["", "-c2", "--cpus-per-gpu=2", "--tres-per-task=cpu=2", "--mem-per-cpu=1500", "--exclusive"]
ALL = [" ".join(parts) for parts in itertools.product(GPUS, TASKS, CPUS)]


@pytest.mark.parametrize("every", [11, pytest.param(1, marks=pytest.mark.slow)])
def test_what_plain_sbatch_runs_ddpl_submit_runs(lab, every):
    (lab.home / "all").write_text("".join(f"{options}\n" for options in ALL[::every]))
    lab.shell("""
        while read -r options; do
            sbatch --test-only $options --wrap true 2>&- || continue
            sbatch -o /dev/null -J "plain $options" $options --wrap 'srun true' >&2
            ddpl submit -J "ddpl $options" --name $((n += 1)) $options -- run true || exit
        done < all
    """)
    states = {}

    def are_over():
        # Asked first, so that the states below are final if the queue is empty.
        is_empty = not lab.queue()
        for line in lab.shell("squeue -h -t all -o %T:%j").stdout.splitlines():
            states[line.partition(":")[2]] = line.partition(":")[0]
        return is_empty

    lab.wait("the jobs", are_over, seconds=3000 if every == 1 else 400)
    ran = [name[5:] for name, state in states.items() if name.startswith("plain") and state == "COMPLETED"]
    assert len(ran) > len(ALL[::every]) / 3
    assert {options: states[f"ddpl{options}"] for options in ran} == dict.fromkeys(ran, "COMPLETED")


def test_a_sites_scripts_work_as_in_a_plain_batch_script(lab):
    (lab.home / "profile").write_text(
        "optional() { test -d /none; }\noptional\nfalse\nset -u\nexport A=set\n"
    )
    wrapper = 'echo Welcome; id=$(PATH=${PATH#*:} sbatch "$@") && echo "Submitted batch job $id"'
    (lab.home / "bin/sbatch").write_text(f"#!/bin/sh\n{wrapper}\n")
    (lab.home / "bin/sbatch").chmod(0o755)
    lines = "--setup '. profile' --setup 'if [ -d /none ]; then' --setup false --setup fi"
    works = lab.ddpl_submit(lines, "works", "printenv A")
    fails = lab.ddpl_submit("--setup true --setup 'module load none'", "fails", "true")
    assert [lab.wait_for_end(job) for job in (works, fails)] == ["COMPLETED", "FAILED"]
    assert "[0] set\n" in lab.log("works")
    assert "set-up line failed with status 127: module load none\n" in lab.log("fails")
    [log] = lab.home.glob("ddpl-runs/fails/logs/*.out")
    assert log.stat().st_mode & 0o077 == 0

    lab.home.chmod(0o755)
    colleague = "setpriv --reuid=65534 --regid=65534 --clear-groups ddpl status --json"
    lab.env["SLURMLAB_USER"] = "root"
    shown = [json.loads(lab.shell(f"{colleague} {name}").stdout) for name in ["works", "fails"]]
    assert [run["state"] for run in shown] == ["finished", "failed"]


def test_cancel_stops_all_of_a_runs_jobs_and_promises_no_save_that_it_cannot_have(lab):
    waiting = [lab.ddpl_submit("--begin=now+999", "twice", "true") for _ in range(2)]
    other = lab.sbatch("--begin=now+999 --wrap true")
    # As after a reset of Slurm's ids.
    (lab.home / "ddpl-runs/twice/submissions/1/job").write_text(f"{waiting[0]}\n{other}\n")
    lab.shell("ddpl cancel twice")
    assert [lab.field(job, "State") for job in [*waiting, other]] == ["CANCELLED", "CANCELLED", "PENDING"]

    awake, asleep = (lab.ddpl_submit("", name, "chain.py 1 gate") for name in ["awake", "asleep"])
    lab.wait_for_work("awake", "asleep")
    lab.as_root(f"scontrol suspend {asleep}")
    said = lab.shell("ddpl cancel awake asleep").stderr
    assert "asleep, which is suspended and so cannot save" in said
    assert f"awake has saved step {lab.events('saved', 'awake')[0]['step']} and stopped" in said
    assert [lab.wait_for_end(job) for job in (awake, asleep)] == ["CANCELLED"] * 2


COUNTER = """import ddpl
checkpoints = ddpl.Checkpoints()
first = int(checkpoints.newest().read_text()) if checkpoints.newest() else 0
print("after", first)
for step in range(first + 1, 10):
    if ddpl.checkpoint_due(step):
        with checkpoints.write(step) as path:
            path.write_text(str(step))
        ddpl.checkpoint_done(step)
"""


def test_a_sweep_of_branches_outlasts_its_parent_and_its_values_stay_text(lab):
    (lab.home / "count.py").write_text(COUNTER)
    lab.shell("ddpl run --run-dir ddpl-runs/parent --keep-every 3 count.py")
    assert lab.shell("ddpl submit -p none --name no --from parent -- run count.py", check=False).returncode
    assert not (lab.home / "ddpl-runs/no").exists()
    sweep = "--hold -c1 --name tries --sweep step=3,6 --sweep 'word=$(id);x'"
    command = "run --from parent@{step} --on-end 'echo {word} {outcome} >> ends' count.py"
    job = lab.shell(f"ddpl submit {sweep} -- {command}").stdout.strip()
    lab.shell(f"rm -r ddpl-runs/parent; scontrol release {job}; ddpl status tries --watch")
    lab.wait("the jobs to end", lambda: not lab.queue())
    assert sorted(line for line in lab.log("tries").splitlines() if "after" in line) == [
        "[0] after 3",
        "[0] after 6",
    ]
    assert (lab.home / "ends").read_text() == "$(id);x finished\n" * 2


def test_the_end_is_told_once_after_requeues_chains_and_a_killed_leader(lab):
    told = "--on-end 'echo {outcome} >> {run_dir}/ends' chain.py 1 gate"
    requeued = lab.ddpl_submit("", "requeued", told)
    chained = lab.ddpl_submit("--chain 2", "chained", told)
    killed = lab.ddpl_submit("", "killed", f"--requeue never {told}")
    lab.wait_for_work("requeued", "chained", "killed")
    os.kill(lab.agent("killed", 0), signal.SIGKILL)
    lab.shell(f"scancel --signal=USR1 {requeued} {int(chained) - 1}")
    lab.wait("the stops", lambda: all(lab.events("run_ended", run) for run in ["requeued", "chained"]))
    (lab.home / "gate").touch()
    assert [lab.wait_for_end(job) for job in (requeued, chained, killed)] == [
        "COMPLETED",
        "COMPLETED",
        "FAILED",
    ]
    ends = [(lab.home / f"ddpl-runs/{run}/ends").read_text() for run in ["requeued", "chained", "killed"]]
    assert ends == ["finished\n", "finished\n", "failed\n"]
