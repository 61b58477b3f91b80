"""The time that a requeued job asks for, and what it has had from the cluster."""

import contextlib
import os
import re
import signal
import time

import pytest

# Its save takes no time, and it has a forecast.
COUNTER = """import sys, time, ddpl
saved = ddpl.run_dir() / "saved"
step, total = int(saved.read_text()) if saved.exists() else 0, int(sys.argv[1])
ddpl.begin(step, total)
while step < total:
    step += 1
    time.sleep(0.25)
    if ddpl.checkpoint_due(step):
        saved.write_text(str(step))
        ddpl.checkpoint_done(step)
"""


def leave_a_gap(lab):
    """Until all nodes are reserved, in 40 minutes. Older Slurm gives a job only its --time-min."""
    lab.as_root("scontrol create reservation=r nodes=ALL starttime=now+2400 duration=9000 users=root")


def minutes_of(lab, run, number):
    """The limit of that run, counted from 1."""
    lab.wait(f"run {number} of {run}", lambda: len(lab.events("time_limit", run)) >= number)
    return round(lab.events("time_limit", run)[number - 1]["seconds"] / 60)


@contextlib.contextmanager
def nothing_starts(lab):
    """A requeued job then shows what it asks for. Backfill would cut that again, even on idle nodes."""
    lab.as_root("scontrol update PartitionName=gpu State=DOWN")
    yield
    lab.as_root("scontrol update PartitionName=gpu State=UP")


def asks(lab, job):
    """The limit and the shortest gap in minutes, once the job waits again."""
    lab.wait(f"job {job} to wait", lambda: lab.field(job, "State") == "PENDING")
    times = [re.split("[-:]", lab.field(job, name))[-2::-1] for name in ["TimeLimit", "MinTime"]]
    return tuple(sum(int(n) * unit for n, unit in zip(time, [1, 60, 1440], strict=False)) for time in times)


def stop(lab, job, run, number):
    lab.wait(f"steps in run {number} of {run}", lambda: steps_in(lab, run, number))
    lab.shell(f"scancel --signal=USR1 {job}")


def steps_in(lab, run, number):
    progress = lab.lines("progress.json", run)
    return progress and progress[0]["run"] == number


def test_a_job_asks_for_its_whole_limit_after_a_gap_whoever_requeues_it(lab):
    leave_a_gap(lab)
    ask, work = "--time=10:00:00 --time-min=9", "--max-requeues=1 chain.py 1 gate"
    jobs = {name: lab.ddpl_submit(ask, name, work) for name in ["own", "slurm", "script"]}
    template = f"-N1 -c1 --gres=gpu:1 {ask} task-per-node.sbatch"
    jobs["template"] = lab.sbatch(f"{template} run --run-dir ddpl-runs/template {work} --time=3")
    sweep = lab.shell(f"ddpl submit -c1 --name s --sweep x=1,2 {ask} -- run {work} {{x}}").stdout.strip()
    jobs |= {"s/x-1": f"{sweep}_0", "s/x-2": f"{sweep}_1"}
    assert max(minutes_of(lab, run, 1) for run in jobs) <= 40
    lab.wait_for_work(*jobs)
    lab.wait("accounting to be asked", lambda: lab.events("whole_request", "template"))

    with nothing_starts(lab):
        lab.as_root(f"scontrol requeue {jobs['slurm']}")
        os.kill(lab.agent("script", 0), signal.SIGKILL)
        for run in ["own", "template", "s/x-1", "s/x-2"]:
            stop(lab, jobs[run], run, 1)
        assert {run: asks(lab, job) for run, job in jobs.items()} == dict.fromkeys(jobs, (600, 9))

    # The gap has not used up the one requeue.
    stop(lab, jobs["own"], "own", 2)
    assert minutes_of(lab, "own", 3) <= 40
    assert "USR1" not in (lab.home / "ddpl-runs/own/submissions/1/job.sbatch").read_text().split("trap")[0]


def test_a_preempted_job_gets_its_whole_limit_back_at_its_next_requeue(lab):
    leave_a_gap(lab)
    job = lab.ddpl_submit("--qos=low --gres=gpu:1 --time=10:00:00 --time-min=9", "a", "chain.py 1 gate")
    assert minutes_of(lab, "a", 1) <= 40
    lab.wait_for_work("a")
    lab.as_root("scontrol delete reservation=r")
    lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    assert minutes_of(lab, "a", 2) <= 40
    with nothing_starts(lab):
        stop(lab, job, "a", 2)
        assert asks(lab, job) == (600, 9)
    assert "keeps its time limit" not in lab.log("a")


def test_a_refused_update_is_told_once_and_the_job_goes_on(lab):
    leave_a_gap(lab)
    job = lab.ddpl_submit("--time=10:00:00 --time-min=9", "a", "chain.py 1 gate")
    lab.wait("the job to know its request", lambda: lab.events("whole_request", "a"))
    lab.as_root("scontrol update PartitionName=gpu MaxTime=60")
    for number in [1, 2]:
        stop(lab, job, "a", number)
        assert minutes_of(lab, "a", number + 1) <= 40
    assert lab.log("a").count("the job keeps its time limit") == 1


def test_a_gap_that_ends_during_start_up_is_followed_by_a_longer_one(lab):
    leave_a_gap(lab)
    job = lab.ddpl_submit("--time=10:00:00 --time-min=2", "a", "sleep 9999")
    lab.wait("the job to know its request", lambda: lab.events("whole_request", "a"))
    with nothing_starts(lab):
        # The same on every version, though a newer Slurm gives it the whole gap.
        lab.as_root(f"scontrol update JobId={job} TimeLimit=2")
        lab.shell(f"scancel --signal=USR1 {job}")
        assert asks(lab, job) == (600, 4)


def test_a_limit_that_the_site_lowers_at_the_submission_is_not_raised_again(lab):
    lowers = (
        'id=$(PATH=${PATH#*:} sbatch "$@") && [ "$id" ] && scontrol update JobId=$id TimeLimit=300; echo $id'
    )
    (lab.home / "bin/sbatch").write_text(f"#!/bin/sh\n{lowers}\n")
    (lab.home / "bin/sbatch").chmod(0o755)
    leave_a_gap(lab)
    submit = "ddpl submit -c1 -H --name a --time=10:00:00 --time-min=9 -- run chain.py 1 gate"
    job = lab.shell(f"PATH=~/bin:$PATH {submit}").stdout.strip()
    lab.shell(f"scontrol release {job}")
    stop(lab, job, "a", 1)
    assert lab.wait("the requeue", lambda: lab.events("time_requested", "a"))[0]["limit"] == 300


def test_auto_follows_what_is_measured_and_the_last_run_asks_for_what_is_left(lab):
    (lab.home / "counter.py").write_text(COUNTER)
    ask = "--time=100:00:00 --time-min=auto --gres=gpu:2"
    jobs = {
        run: lab.ddpl_submit(ask, run, f"--nproc-per-node=1 counter.py {steps}")
        for run, steps in [("long", 10**8), ("short", 2400)]
    }
    assert lab.field(jobs["long"], "MinTime") == "0:00", "it is not known yet to save"
    lab.wait_for_work(*jobs)
    with nothing_starts(lab):
        for run, job in jobs.items():
            stop(lab, job, run, 1)
        assert asks(lab, jobs["long"]) == (6000, lab.events("shortest_gap", "long")[0]["minutes"])
        # Ten minutes of work are left, if this machine keeps up.
        assert 24 <= asks(lab, jobs["short"])[0] <= 600
        assert lab.status("long")["state"] == "queued"
    lab.wait("the next run", lambda: steps_in(lab, "long", 2))

    lab.shell("ddpl cancel long short")
    status = lab.status("long")
    used = sum(run["seconds"] for run in status["runs"])
    assert status["gpu_hours"] == pytest.approx(2 * used / 3600)
    assert 0 < status["gpu_hours_kept"] < status["gpu_hours"]
    first, second = status["runs"][:2]
    assert 0 < second["queued_seconds"] <= second["started"] - first["started"] - first["seconds"]
    assert status["queued_seconds"] >= second["queued_seconds"]
    assert "GPU hours used" in lab.shell("ddpl status long short").stdout

    again = lab.shell("ddpl resume long --hold").stdout.strip()
    minutes = lab.events("shortest_gap", "long")[-1]["minutes"]
    script = (lab.home / "ddpl-runs/long/submissions/2/job.sbatch").read_text()
    assert f"#SBATCH --time-min={minutes}\n#DDPL --time-min=auto\n" in script
    assert lab.field(again, "MinTime") != "0:00"


def test_one_call_requeues_all_of_a_sweep_that_is_ready(lab):
    """scontrol answers nobody, as under rl_enable, until the last point asks too."""
    gate = '[ "$1" != requeue ] || [ $SLURM_ARRAY_TASK_ID = 5 ] || { echo Socket timed out >&2; exit 1; }'
    (lab.home / "bin/scontrol").write_text(f'#!/bin/sh\n{gate}\nPATH=${{PATH#*:}} exec scontrol "$@"\n')
    (lab.home / "bin/scontrol").chmod(0o755)
    job = lab.shell(
        "PATH=~/bin:$PATH ddpl submit -c1 --name s --sweep x=0,1,2,3,4,5 -- run chain.py 1 gate {x}"
    ).stdout.strip()
    runs = [f"s/x-{x}" for x in range(6)]
    lab.wait_for_work(*runs)
    lab.shell(f"scancel --signal=USR1 {job}_[0-3]")
    lab.wait("four to ask in vain", lambda: all(lab.events("requeue_delayed", run) for run in runs[:4]))
    lab.shell(f"scancel --signal=USR1 {job}_5")
    lab.wait(
        "five to go on", lambda: all(len(lab.events("working", run)) == 2 for run in runs if run != "s/x-4")
    )
    assert [lab.field(f"{job}_{x}", "RestartCnt") for x in range(6)] == [*"111101"]
    assert [lab.events("run_ended", run)[0]["outcome"] for run in runs[:4]] == ["requeued"] * 4


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["SlurmctldParameters=rl_enable KillWait=30"], ids=["rl_enable"])
def test_a_sweep_of_200_that_reaches_its_limit_together_misses_no_requeue(lab):
    assert lab.version() >= (23, 2), "this Slurm has no rl_enable"
    lab.as_root("scontrol update PartitionName=gpu OverSubscribe=FORCE:5")
    point = '[ "$SLURM_RESTART_COUNT" ] || { trap "exit 0" USR1; sleep 9999 & wait; }'
    (lab.home / "point.sh").write_text(f"#!/bin/sh\n{point}\n")
    (lab.home / "point.sh").chmod(0o755)
    # Slurm takes minutes to answer the 200 sruns alone.
    sweep = f"--name s --sweep x={','.join(map(str, range(200)))} -c1 --time=15"
    lab.shell(f"ddpl submit {sweep} -- run ./point.sh {{x}}")
    lab.wait("all to run at once", lambda: len(lab.queue("-r -t running -O JobID")) == 200)

    def requeues():
        words = lab.queue("-r -t all -O ArrayTaskID,RestartCnt,State")
        assert "TIMEOUT" not in words
        return sum(count != "0" for count in words[1::3])

    lab.wait("all to be requeued", lambda: time.sleep(5) or requeues() == 200, seconds=900)
    assert "RPC rate limit exceeded" in (lab.directory / "log/slurmctld.log").read_text()
    lab.wait("the first runs to be over", lambda: not lab.queue("-t completing -O JobID"))
    # A few are killed while their own call still waits, and record no end.
    ends = [end for x in range(200) for end in lab.events("run_ended", f"s/x-{x}") if end["run"] == 1]
    assert {end["outcome"] for end in ends} == {"requeued"}
