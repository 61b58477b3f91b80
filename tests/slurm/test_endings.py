"""The state in which a job ends, on a Slurm and a network that misbehave."""

import os
import signal

import pytest

UNTIL_GO = "chain.py 1 go"


def let_finish(lab):
    (lab.home / "go").touch()


def ending(lab, job):
    return lab.wait_for_end(job), int(lab.field(job, "RestartCnt"))


def wait_for_run(lab, run, count):
    lab.wait(f"run {count} of {run}", lambda: len(lab.events("working", run)) >= count)


def preempt(lab, run):
    count = len(lab.events("working", run))
    lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    wait_for_run(lab, run, count + 1)


def keeps_mark(lab):
    """Whether scontrol requeue leaves a preempted job marked as such."""
    return (24, 5) <= lab.version() < (26, 5)


def test_a_preempted_job_runs_twice_and_ends_as_well_as_slurm_allows(lab):
    options = {"low": "", "scavenge": "", "never": "--requeue never"}
    jobs = {
        run: lab.ddpl_submit(
            f"--gres=gpu:2 --requeue --qos={run.replace('never', 'low')}", run, f"{it} {UNTIL_GO}"
        )
        for run, it in options.items()
    }
    dependant = lab.submit(f"--dependency=afterok:{jobs['low']}", "true")
    lab.wait_for_work(*jobs)
    preempt(lab, "low")
    wait_for_run(lab, "scavenge", 2)
    let_finish(lab)
    assert lab.wait_for_end(dependant) == "COMPLETED"
    assert (ending(lab, jobs["low"]), len(lab.events("run_started", "low"))) == (("COMPLETED", 1), 2)
    assert ending(lab, jobs["scavenge"]) == ("PREEMPTED" if keeps_mark(lab) else "COMPLETED", 1)
    assert ("use afterany" in lab.log("scavenge")) == keeps_mark(lab)
    assert ending(lab, jobs["never"])[1] == 0
    assert [lab.status(run)["state"] for run in jobs] == ["finished", "finished", "failed"]


@pytest.mark.slow
def test_a_job_outlives_more_preemptions_than_slurm_would_allow(lab):
    job = lab.ddpl_submit("--gres=gpu:2 --qos=low", "r", UNTIL_GO)
    lab.wait_for_work("r")
    for _ in range(6):
        preempt(lab, "r")
    let_finish(lab)
    assert (f"scontrol release {job}" in lab.log("r")) == keeps_mark(lab)
    if keeps_mark(lab):
        lab.wait("the hold", lambda: f"scontrol release {job}" in (lab.status("r")["detail"] or ""))
        assert "denied" in lab.shell(f"scontrol release {job}", check=False).stderr
        lab.as_root(f"scontrol release {job}")
    lab.wait("the end", lambda: lab.field(job, "State") == "COMPLETED")


def test_a_range_gets_all_free_nodes_and_completes_without_one(lab):
    job = lab.ddpl_submit("", "r", f"--nnodes 2:3 --node-timeout 25s {UNTIL_GO}")
    dependant = lab.submit(f"--dependency=afterok:{job}", "true")
    lab.wait_for_work("r")
    lab.control("kill-node", "gpu02")
    wait_for_run(lab, "r", 2)
    lab.wait("Slurm to notice", lambda: lab.field(job, "NumNodes") == "2")
    let_finish(lab)
    assert lab.wait_for_end(dependant) == "COMPLETED"
    assert ending(lab, job) == ("COMPLETED", 0)
    assert [start["world_size"] for start in lab.events("workers_started", "r")] == [3, 2]


@pytest.mark.parametrize("settings", ["SlurmdTimeout=300"])
def test_a_link_that_is_down_for_a_while(lab):
    """It costs nothing by default. Past a short --node-timeout, each job's options are obeyed."""
    pair, short = "-N2 -w gpu01,gpu02", "--node-timeout 5s"
    jobs = {
        "fixed": lab.ddpl_submit("-N3", "fixed", UNTIL_GO),
        "elastic": lab.ddpl_submit("", "elastic", f"--nnodes 2:3 {UNTIL_GO}"),
        "shrinks": lab.ddpl_submit("", "shrinks", f"{short} --nnodes 2:3 {UNTIL_GO}"),
        "least": lab.ddpl_submit(pair, "least", f"{short} --nnodes 2:3 {UNTIL_GO}"),
        "zero": lab.ddpl_submit(f"{pair} --requeue", "zero", f"{short} --max-requeues 0 {UNTIL_GO}"),
        "never": lab.ddpl_submit(f"{pair} --requeue", "never", f"{short} --requeue never {UNTIL_GO}"),
    }
    lab.wait_for_work(*jobs)
    lab.control("unplug-node", "gpu02")
    impatient = ["shrinks", "least", "zero", "never"]
    lab.wait("the short timeouts", lambda: all(lab.events("agent_lost", run) for run in impatient))
    lab.control("plug-node", "gpu02")
    lab.wait("a requeue long before Slurm's timeout", lambda: lab.events("run_ended", "least"), 200)
    assert [ending(lab, jobs[run]) for run in ["zero", "never"]] == [("FAILED", 0)] * 2
    let_finish(lab)
    endings = [ending(lab, jobs[run]) for run in ["fixed", "elastic", "shrinks", "least"]]
    assert endings == [*[("COMPLETED", 0)] * 3, ("COMPLETED", 1)]
    assert [len(lab.events("workers_started", run)) for run in ["fixed", "elastic", "shrinks"]] == [1, 1, 2]


def test_a_killed_leader_costs_one_requeue_and_a_cancelled_step_none(lab):
    jobs = {
        "fixed": lab.ddpl_submit("-N3", "fixed", UNTIL_GO),
        "elastic": lab.ddpl_submit("", "elastic", f"--nnodes 2:3 {UNTIL_GO}"),
        "alone": lab.ddpl_submit("", "alone", UNTIL_GO),
        "bare": lab.submit("-N3", f"srun ddpl run --run-dir ddpl-runs/bare {UNTIL_GO}"),
    }
    template = lab.sbatch(f"-N1 -c1 --gres=gpu:1 task-per-node.sbatch run {UNTIL_GO}")
    jobs[f"{template}.0"] = template
    never = lab.ddpl_submit("-N2 --requeue", "never", f"--requeue never {UNTIL_GO}")
    cancelled = lab.ddpl_submit("-N2", "cancelled", UNTIL_GO)
    lab.wait_for_work(*jobs, "never", "cancelled")
    for run in [*jobs, "never"]:
        os.kill(lab.agent(run, 0), signal.SIGKILL)
    # Slurm kills the children first, and on a busy machine an agent would have time to tidy up.
    for rank in [0, 1]:
        os.kill(lab.agent("cancelled", rank), signal.SIGSTOP)
    lab.shell(f"scancel {cancelled}.0")
    assert [ending(lab, job)[1] for job in [never, cancelled]] == [0, 0]
    let_finish(lab)
    assert [ending(lab, job) for job in jobs.values()] == [("COMPLETED", 1)] * len(jobs)
    for run in jobs:
        assert [it["outcome"] for it in lab.status(run)["runs"]] == ["requeued", "finished"]


def test_a_launch_that_fails_on_one_node_is_tried_again(lab):
    run = f"run --run-dir ddpl-runs/r {UNTIL_GO}"
    wait = "touch begun; until [ -e unplugged ]; do sleep 0.1; done"
    job = lab.submit("-N2 -w gpu01,gpu02 --requeue", f"{wait}; srun ddpl {run}; ddpl conclude $? {run}")
    lab.wait("the batch script", (lab.home / "begun").exists)
    lab.control("unplug-node", "gpu02")
    (lab.home / "unplugged").touch()
    output = lab.home / f"slurm-{job}.out"
    lab.wait("the launch to fail", lambda: "Application launch failed" in output.read_text())
    lab.control("plug-node", "gpu02")
    let_finish(lab)
    assert ending(lab, job) == ("COMPLETED", 1)


def test_a_controller_that_is_down_at_the_stop_is_waited_for(lab):
    job = lab.ddpl_submit("-N2 -t10", "r", UNTIL_GO)
    lab.wait("Slurm's first answer", lambda: lab.events("time_limit", "r") and lab.events("working", "r"))
    lab.control("stop-controller")
    os.kill(lab.agent("r", 0), signal.SIGUSR1)
    lab.wait("a failed attempt", lambda: lab.events("requeue_delayed", "r"))
    assert "has yet to answer" in lab.status("r")["detail"]
    lab.control("start-controller")
    wait_for_run(lab, "r", 2)
    let_finish(lab)
    assert ending(lab, job) == ("COMPLETED", 1)


def test_a_job_that_is_cancelled_between_two_runs_shows_as_cancelled(lab):
    job = lab.ddpl_submit("", "r", UNTIL_GO)
    lab.wait_for_work("r")
    lab.shell(f"scontrol requeuehold {job}")
    lab.wait("the hold", lambda: lab.field(job, "State") in ["PENDING", "REQUEUE_HOLD"])
    assert lab.status("r")["state"] == "queued"
    lab.shell(f"scancel {job}")
    assert lab.status("r")["state"] == "cancelled"


def wrap(lab, commands, before="", after=""):
    """Returns a prefix for a line, and for the jobs that it submits."""
    (lab.home / "site").mkdir()
    for command in commands:
        real = lab.shell(f"command -v {command}").stdout.strip()
        (lab.home / "site" / command).write_text(f'#!/bin/sh\n{before}\n{real} "$@" || exit\n{after}\n')
        (lab.home / "site" / command).chmod(0o755)
    return f"PATH={lab.home}/site:$PATH"


def test_status_gives_the_way_on_if_the_controller_never_answers(lab):
    site = wrap(lab, ["squeue", "scontrol"], before="[ -e down ] && exit 1")
    submit = f"{site} ddpl submit -c1 --qos=short -- run --run-dir ddpl-runs/r {UNTIL_GO}"
    job = lab.shell(submit).stdout.strip()
    lab.wait("Slurm's first answer", lambda: lab.events("time_limit", "r"))
    (lab.home / "down").touch()
    assert ending(lab, job) == ("TIMEOUT", 0)
    status = lab.wait("the heartbeat to age", lambda: (now := lab.status("r"))["state"] != "running" and now)
    assert (status["state"], "Slurm did not answer" in status["detail"]) == ("unfinished", True)
    let_finish(lab)
    again = lab.shell(status["detail"].split("run: ")[1]).stdout.split()[-1]
    assert lab.wait_for_end(again) == "COMPLETED"
    assert lab.status("r")["state"] == "finished"


def test_commands_that_talk_much_or_name_a_cluster(lab):
    chatter = r"head -c 70000 /dev/zero | tr '\0' x; echo"
    site = wrap(lab, ["sbatch", "squeue"], f"({chatter}) >&2", f"{chatter}; [ ! -e lost ] || exec sh lost")
    submit = f"{site} ddpl submit -c1 -t5 -M lab --hold -- run --run-dir ddpl-runs/r {UNTIL_GO}"
    job = lab.shell(submit).stdout.strip()
    assert (lab.home / "ddpl-runs/r/submissions/1/cluster").read_text().strip() == "lab"
    assert lab.status("r")["state"] == "queued"
    # A cluster that cannot be asked must not be mistaken for this one.
    (lab.home / "ddpl-runs/r/submissions/1/cluster").write_text("other\n")
    assert "cannot be asked" in lab.status("r")["detail"]
    lab.shell(f"scontrol release {job}")
    lab.wait("the time limit", lambda: lab.events("time_limit", "r"))

    (lab.home / "lost").write_text("echo 'Socket timed out on send/recv operation' >&2; exit 1")
    assert "not known whether the job was submitted" in lab.shell(submit, check=False).stderr
    assert (lab.home / "ddpl-runs/r/submissions/2/job.sbatch").exists()


@pytest.mark.parametrize("settings", ["PrivateData=jobs"])
def test_another_users_hidden_job_is_not_taken_for_dead(lab):
    (lab.home / "root.sh").write_text(
        f"cd {lab.home}; umask 0; chmod 777 .\n"
        f"ddpl submit -w gpu01 -- run --run-dir ddpl-runs/live {UNTIL_GO}\n"
        f"ddpl submit --hold -- run --run-dir ddpl-runs/held {UNTIL_GO}\n"
    )
    lab.as_root(f"sh -e {lab.home}/root.sh")
    lab.wait_for_work("live")
    assert not lab.shell("squeue -h").stdout
    assert lab.status("held")["state"] == "queued"
    command = f"srun -w gpu02 ddpl run --run-dir ddpl-runs/live {UNTIL_GO}"
    assert "live is another user's" in lab.shell(command, check=False).stderr
    lab.as_root(f"chmod -R a+rwX {lab.home}/ddpl-runs/live")
    second = lab.shell(command, check=False)
    assert (second.returncode, "is in use by job" in second.stderr) == (2, True)
