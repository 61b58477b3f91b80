"""100 short jobs share one cluster, and each meets a seeded fate."""

import collections
import concurrent.futures
import hashlib
import os
import random
import signal
import threading
import time

import pytest

JOBS, AT_ONCE = 100, 14
SHORT, PAST_THE_LIMIT = 80, 240
# What sacct and ddpl status must say in the end, and how often the job is requeued: "some" is 1 or more.
EXPECTED = {
    "nothing": ("COMPLETED", "finished", 0),
    "time limit": ("COMPLETED", "finished", "some"),
    "time limit, never requeued": ("FAILED", "failed", 0),
    "warning signal": ("COMPLETED", "finished", 1),
    "preemption": ("COMPLETED", "finished", 1),
    "cancel": ("CANCELLED", "cancelled", 0),
    "worker killed": ("FAILED", "failed", 0),
    "worker killed, with restarts": ("COMPLETED", "finished", 0),
    "leader killed": ("COMPLETED", "finished", 1),
    "leader killed, never requeued": ("FAILED", "killed", 0),
    "follower killed": ("COMPLETED", "finished", 1),
    "follower killed, may shrink": ("COMPLETED", "finished", 0),
    "link paused": ("COMPLETED", "finished", 0),
    "controller restarted at the stop": ("COMPLETED", "finished", 1),
}
ON_NFS = {
    "disk stalled": ("COMPLETED", "finished", 0),
    "disk stalled at the stop": ("COMPLETED", "finished", 1),
    "disk stalled at the end": ("COMPLETED", "finished", 0),
}
OPTIONS = {
    "never requeued": "--requeue never",
    "with restarts": "--max-restarts 1",
    "may shrink": "--nnodes 1:2",
}
# One outage at a time. Preemptions take turns too, since each needs GPUs that no other job holds.
OUTAGE, GPUS = threading.Lock(), threading.Lock()


def unbroken_result(steps):
    state = "0"
    for step in range(1, steps + 1):
        state = hashlib.sha256(f"{state} {step} 2".encode()).hexdigest()
    return state


def insist(lab, line):
    """The controller may be down."""
    return lab.wait(
        line, lambda: (done := lab.shell(line, check=False)).returncode == 0 and done
    ).stdout.strip()


def launches(lab, run):
    """Without those that failed in another job's outage."""
    return len({event["run"] for event in lab.events("workers_started", run)})


def strike(lab, fate, job, run, gate):
    match fate.split(",")[0]:
        case "warning signal":
            os.kill(lab.agent(run, 1), signal.SIGUSR1)
        case "preemption":
            lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
        case "cancel":
            insist(lab, f"scancel {job}")
        case "worker killed":
            keeper = lab.shell(f"pgrep -x worker-keeper -P {lab.agent(run, 1)}").stdout
            os.kill(int(lab.shell(f"pgrep -P {keeper}").stdout), signal.SIGKILL)
        case "leader killed":
            os.kill(lab.agent(run, 0), signal.SIGKILL)
        case "follower killed":
            os.kill(lab.agent(run, 1), signal.SIGKILL)
        case "link paused":
            node = lab.events("run_started", run)[-1]["nodes"][1]
            lab.control("unplug-node", node)
            time.sleep(8)
            lab.control("plug-node", node)
            # TCP's next retry must not fall into the next pause, or the two add up.
            time.sleep(8)
        case "controller restarted at the stop":
            lab.control("stop-controller")
            os.kill(lab.agent(run, 0), signal.SIGUSR1)
            time.sleep(15)
            lab.control("start-controller")
        case "disk stalled" | "disk stalled at the stop" | "disk stalled at the end":
            leader = lab.agent(run, 0)
            with lab.stalled():
                if fate.endswith("stop"):
                    os.kill(leader, signal.SIGUSR1)
                elif fate.endswith("end"):
                    gate.touch()
                time.sleep(12)
            # As after a pause of a link.
            time.sleep(8)


def live(lab, seed, fate):
    """Returns what became of the job, in the form of EXPECTED, and whether its result is right."""
    dice, run = random.Random(seed), f"job{seed}"
    steps = PAST_THE_LIMIT if fate.startswith("time limit") else SHORT
    sbatch = {"time limit": "-t1", "preemption": "--qos=low --gres=gpu:1"}.get(fate.split(",")[0], "-t20")
    options = f"--checkpoint-every {dice.choice([1, 3, 600])}s {OPTIONS.get(fate.split(', ')[-1], '')}"
    # The job cannot finish before its fate has struck.
    gate = lab.directory / f"struck{seed}"
    with GPUS if fate == "preemption" else threading.Lock():
        # A launch fails during an outage, which is the end of a job that is never requeued.
        # On NFS, outages in a row could take up all the time of a job of one minute.
        with OUTAGE:
            job = lab.ddpl_submit(f"-N2 {sbatch}", run, f"{options} chain.py {steps} {gate}")
            if fate.endswith(("never requeued", "time limit")):
                lab.wait_for_work(run)
        lab.wait_for_work(run)
        ended = len(lab.events("run_ended", run))
        time.sleep(dice.uniform(0, 8))
        if fate.endswith("at the end"):
            # Its steps are over by then, and it only waits for its gate.
            time.sleep(steps / 4)
        needs_quiet = fate.split()[0] in ["link", "controller", "disk", "preemption", "cancel"]
        with OUTAGE if needs_quiet else threading.Lock():
            strike(lab, fate, job, run, gate)
        if fate.split()[0] in ["warning", "preemption"] or fate.endswith("at the stop"):
            # In a second outage, Slurm may kill a requeued job before it has recorded its end.
            lab.wait("the stop", lambda: len(lab.events("run_ended", run)) > ended or launches(lab, run) > 1)
        if fate != "cancel":
            gate.touch()

        def last_record():
            [state, *_] = insist(lab, f"sacct -nXP -j {job} -o State").split() or [""]
            is_over = state in ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"]
            return is_over and job not in insist(lab, "squeue -h -o %i").split() and state

        state = lab.wait(f"job {job} to end", lambda: time.sleep(3) or last_record(), 900)
    requeues = launches(lab, run) - 1
    result = lab.home / f"ddpl-runs/{run}/result"
    has_shrunk = len({start["world_size"] for start in lab.events("workers_started", run)}) > 1
    assert has_shrunk == fate.endswith("may shrink")
    is_right = state != "COMPLETED" or has_shrunk or result.read_text() == unbroken_result(steps)
    shown = lab.wait("its heartbeat to age", lambda: {lab.status(run)["state"]} - {"running"}).pop()
    return (state, shown, "some" if requeues and steps > SHORT else requeues), is_right


# A step that ends while the controller is down lingers for a minute, and Slurm would drain its nodes.
@pytest.mark.slow
@pytest.mark.parametrize("settings", ["SlurmdTimeout=300 UnkillableStepTimeout=600"])
@pytest.mark.parametrize("nfs", ["", "3"], ids=["local disk", "NFS"])
def test_each_job_ends_as_the_table_says(lab, nfs):
    expected = EXPECTED | (ON_NFS if nfs else {})
    fates = [*expected] * (JOBS // len(expected) + 1)
    fates = random.Random(0).sample(fates[:JOBS], JOBS)
    with concurrent.futures.ThreadPoolExecutor(AT_ONCE) as pool:
        lives = [pool.submit(live, lab, *each) for each in enumerate(fates)]
    found = [repr(it.exception()) if it.exception() else it.result() for it in lives]
    print(*sorted(collections.Counter(zip(fates, found, strict=True)).items(), key=str), sep="\n")

    def is_right(seed, fate):
        # Another job's stall may last until this one's time is up. It has then nothing to wait for.
        if fate == "time limit, never requeued" and "does not answer; waiting" in lab.log(f"job{seed}"):
            return found[seed] in [(expected[fate], True), (("TIMEOUT", "failed", 0), True)]
        return found[seed] == (expected[fate], True)

    wrong = [(seed, fate, found[seed]) for seed, fate in enumerate(fates) if not is_right(seed, fate)]
    assert not wrong
    names = ["ddpl", "slurm-caller", "worker-keeper", "python3"]
    assert not [process for name in names for process in lab.processes(name)]
