"""Sweeps, chains, and the commands that take a run's name."""

import json
import shlex

import pytest
from test_soak import unbroken_result

POINT = """import sys, helper
if sys.argv[1] == "bad":
    raise ValueError(helper.WORD)
sys.argv[1:] = ["4", f"gate-{sys.argv[1]}"]
print("running", helper.WORD)
import chain
"""


def states(lab, words=""):
    return {run["name"]: run["state"] for run in json.loads(lab.shell(f"ddpl ls --json {words}").stdout)}


def test_a_frozen_sweep_with_a_requeue_a_cancel_and_a_failure(lab):
    (lab.home / "point.py").write_text(POINT)
    (lab.home / "helper.py").write_text("WORD = 'old'")
    sweep = "--name s --freeze --sweep 'x=a,b c,bad,d' --max-parallel 3 -c1 -N2"
    job = lab.shell(f"ddpl submit {sweep} -H -- run point.py {{x}}").stdout.strip()
    (lab.home / "helper.py").write_text("WORD = 'new'")
    (lab.home / "bin/squeue").write_text('#!/bin/sh\necho >> asked; PATH=${PATH#*:} exec squeue "$@"')
    (lab.home / "bin/squeue").chmod(0o755)
    assert states(lab) == dict.fromkeys(["s/x-a", "s/x-b_c", "s/x-bad", "s/x-d"], "queued")
    assert lab.shell("PATH=~/bin:$PATH ddpl ls").stdout.count("JobHeldUser") == 4
    assert (lab.home / "asked").read_text() == "\n"
    lab.shell(f"ddpl cancel {job}_3; scontrol release {job}_0,{job}_1,{job}_2")

    lab.wait_for_work("s/x-a", "s/x-b_c")
    lab.shell(f"scancel --signal=USR1 {job}_0; ddpl cancel x-b_c")
    assert lab.wait_for_end(f"{job}_1") == "CANCELLED"
    lab.wait("the requeue", lambda: len(lab.events("working", "s/x-a")) == 2)
    lab.shell("touch gate-a 'gate-b c' gate-d")
    lab.wait("the sweep to end", lambda: not lab.queue())
    assert [*states(lab, job).values()] == ["finished", "cancelled", "failed", "cancelled"]
    assert "error in s/x-bad: ValueError: old" in lab.shell("ddpl status s").stdout
    assert lab.shell(f"ddpl logs {job}_0").stdout.count("[0] running old") == 2

    again = lab.shell("ddpl resume s --time=20m").stdout.strip()
    assert lab.field(f"{again}_3", "TimeLimit") == "20:00"
    assert "running old" in lab.shell("ddpl logs s/x-d --follow").stdout
    lab.wait("the sweep to end", lambda: not lab.queue())
    assert [*states(lab).values()] == ["finished", "finished", "failed", "finished"]
    assert [len(lab.events("run_started", f"s/x-{x}")) for x in ["a", "b_c", "bad", "d"]] == [2, 2, 2, 1]
    assert lab.events("working", "s/x-b_c")[1]["step"] == lab.events("saved", "s/x-b_c")[0]["step"] + 1
    assert {it.read_text() for it in lab.home.glob("ddpl-runs/s/*/result")} == {unbroken_result(4)}

    values = ",".join(map(str, range(40)))
    large = lab.shell(
        f"ddpl submit --sweep a={values} --sweep b={values} -- run echo {{a}}{{b}}", check=False
    )
    assert "1600 points, and this site allows 1001" in large.stderr


@pytest.mark.parametrize("settings", ["JobRequeue=0"])
def test_a_chain_goes_on_until_its_work_has_ended(lab):
    chain = "--chain 4 -N2"
    lasts = {run: lab.ddpl_submit(chain, run, f"chain.py 4 gate-{run}") for run in ["finishes", "cancelled"]}
    lasts["fails"] = lab.ddpl_submit(chain, "fails", "false")
    lab.wait_for_work("finishes", "cancelled")
    first = {run: lab.status(run)["job"] for run in ["finishes", "cancelled"]}
    lab.shell(f"scancel --signal=USR1 {first['finishes']}; scancel {first['cancelled']}")
    lab.wait("the second job", lambda: len(lab.events("working", "finishes")) == 2)
    lab.shell("touch gate-finishes gate-cancelled")
    assert [lab.wait_for_end(job) for job in lasts.values()] == ["COMPLETED", "FAILED", "FAILED"]
    assert [len(lab.events("run_started", run)) for run in lasts] == [2, 1, 1]
    assert [*states(lab).values()] == ["finished", "cancelled", "failed"]
    assert "warning" not in lab.log("finishes")
    assert lab.wait_for_end(lab.shell("ddpl resume cancelled").stdout.strip()) == "COMPLETED"
    assert {it.read_text() for it in lab.home.glob("ddpl-runs/*/result")} == {unbroken_result(4)}


def test_an_array_resumes_its_unfinished_elements_and_a_slow_save_outlasts_a_cancel(lab):
    slow = "'trap \"sleep 15; echo saved; exit 0\" USR1; echo up; while sleep 0.2; do :; done'"
    job = lab.ddpl_submit("", "slow", f"sh -c {slow}")
    lab.ddpl_submit("--array=1-5:2", "array", "sh -c '[ -e go -o $SLURM_ARRAY_TASK_ID = 3 ]'")
    lab.wait("the job", lambda: "up" in lab.log("slow"))
    lab.shell("ddpl cancel slow")
    assert (lab.wait_for_end(job), "saved" in lab.shell("ddpl logs slow").stdout) == ("CANCELLED", True)
    lab.wait("the array to end", lambda: not lab.queue())
    lab.shell("touch go; ddpl resume array/1; ddpl resume array; ddpl ls array --watch")
    assert [len(lab.events("run_ended", f"array/{index}")) for index in [1, 3, 5]] == [2, 1, 2]


def test_what_is_left_of_a_replaced_chain_or_a_resumed_array_is_known(lab):
    last = int(lab.ddpl_submit("--chain 2 -H", "chain", "sh -c '[ -e go ]'"))
    array = lab.ddpl_submit("--array=0-1 -H", "array", "false")
    lab.shell(f"scontrol hold {last}; scontrol release {last - 1},{array}_0")
    assert lab.wait_for_end(last - 1) == lab.wait_for_end(f"{array}_0") == "FAILED"
    lab.shell(f"touch go; ddpl resume chain -H; ddpl resume array -H; scontrol release {last}")
    assert (lab.wait_for_end(last), len(lab.events("run_started", "chain"))) == ("FAILED", 1)
    assert lab.status("array/1")["job"] == f"{array}_1"
    lab.shell("ddpl cancel chain array")
    lab.wait("an empty queue", lambda: not lab.queue())
    assert set(states(lab).values()) == {"cancelled"}


def test_data_is_staged_once_for_each_node_and_again_after_a_requeue(lab):
    lab.shell("mkdir d; echo one > d/a; tar cf d.tar d")
    idle = "[ -e go ] || while sleep 0.2; do :; done"
    work = shlex.quote(f"trap 'exit 0' USR1; echo $DDPL_STAGED $(cat {{staged}}/d/a); {idle}")
    job = lab.ddpl_submit("-N2 --ntasks-per-node=2", "r", f"--stage d.tar sh -c {work}")
    lab.wait("the workers", lambda: lab.log("r").count(" one\n") == 4)
    lab.shell(f"echo two > d/a; tar cf d.tar d; touch go; scancel --signal=USR1 {job}")
    assert lab.wait_for_end(job) == "COMPLETED"
    copies = [line.split()[1] for line in lab.log("r").splitlines() if line.endswith(" two")]
    assert (len(copies), len(set(copies))) == (4, 2)
    lab.shell(" && ".join(f"[ ! -e {copy} ]" for copy in copies))
