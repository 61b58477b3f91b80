"""Jobs that get away from a bad node, and errors that are not a node's."""

import pytest

# Reading this file fails with a real I/O error.
UNREADABLE = "/proc/self/mem"
WORKER = f"""import os, resource, sys, time
if {{os.environ["SLURMD_NODENAME"], os.environ["RANK"]}} & {{*sys.argv[2:]}}:
    if sys.argv[1] == "fork":
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
        os.fork()
    open("{UNREADABLE}").read() if sys.argv[1] == "io" else 1 / 0
time.sleep(0 if len(sys.argv) == 2 else 20)
"""


@pytest.fixture(autouse=True)
def programs(lab):
    (lab.home / "worker.py").write_text(WORKER)
    for name, line in [
        ("check", '[ "$SLURMD_NODENAME" != gpu02 ] || { echo no GPU >&2; exit 1; }'),
        ("stuck", '[ "$SLURMD_NODENAME" != gpu02 ] || sleep 999'),
    ]:
        (lab.home / name).write_text(f"#!/bin/sh\n{line}\n")
        (lab.home / name).chmod(0o755)


def start_together(lab):
    """A job that is ending would keep the others off its nodes."""
    jobs = ",".join(lab.queue("-o %i"))
    lab.as_root("scontrol update PartitionName=gpu State=DOWN")
    lab.shell(f"scontrol release {jobs}")
    lab.as_root("scontrol update PartitionName=gpu State=UP")


def outcome(lab, job):
    """The job's state, its requeues, and the nodes that it excludes."""
    state = lab.wait_for_end(job)
    excluded = lab.shell(f"squeue -h -t all -j {job} -o %x").stdout.strip()
    return state, int(lab.field(job, "RestartCnt")), excluded


def test_a_job_gets_away_from_a_node_whose_workers_fail(lab):
    alone = lab.ddpl_submit("-H -x gpu03", "alone", "worker.py io gpu01")
    elastic = lab.ddpl_submit("-H", "elastic", "--nnodes 2:3 worker.py io gpu02")
    forks = lab.ddpl_submit("-H -N2", "forks", "worker.py fork gpu02")
    everywhere = lab.ddpl_submit("-H -N2", "everywhere", "worker.py io gpu01 gpu02 gpu03")
    crashes = lab.ddpl_submit("-H -N2", "crashes", "--max-restarts 2 worker.py crash gpu02")
    buggy = lab.ddpl_submit("-H -N2", "buggy", "--max-restarts 2 worker.py crash gpu01 gpu02 gpu03")
    follows = lab.ddpl_submit("-H -N2", "follows", "worker.py io 0")
    start_together(lab)
    assert outcome(lab, follows)[:2] == ("FAILED", 1)
    assert lab.status("follows")["bad_nodes"] == []
    assert outcome(lab, alone) == ("COMPLETED", 1, "gpu[01,03]")
    assert outcome(lab, elastic) == ("COMPLETED", 0, "")
    assert outcome(lab, everywhere) == outcome(lab, buggy) == ("FAILED", 0, "")
    assert outcome(lab, crashes) == outcome(lab, forks) == ("COMPLETED", 1, "gpu02")
    named = {"node": "gpu01", "run": 1, "reason": "it had an I/O error", "excluded": True}
    assert lab.status("alone")["bad_nodes"] == [named]
    assert "gpu02, in run 1: it had an I/O error" in lab.shell("ddpl status ddpl-runs/elastic").stdout


def test_a_job_gets_away_from_a_node_before_its_workers_start(lab):
    work = "worker.py none"
    fails = lab.ddpl_submit("-H -N2", "fails", f"--node-check check {work}")
    stuck = lab.ddpl_submit("-H", "stuck", f"--nnodes 2:3 --node-check stuck --node-timeout 8s {work}")
    every = lab.ddpl_submit("-H -N2", "every", f"--node-check false {work}")
    too_few = lab.ddpl_submit("-H -N3", "too-few", f"--max-requeues 1 --node-check check {work}")
    config = f"$([ $SLURMD_NODENAME = gpu02 ] && echo {UNREADABLE} || echo train.toml)"
    mount = lab.submit("-H -N2", f"srun -K sh -c 'exec ddpl train {config} --set train.steps=2'")
    start_together(lab)
    assert outcome(lab, fails) == outcome(lab, mount) == ("COMPLETED", 1, "gpu02")
    assert "no GPU" in lab.log("fails")
    assert outcome(lab, stuck) == ("COMPLETED", 0, "")
    assert outcome(lab, every) == ("FAILED", 0, "")
    assert outcome(lab, too_few) == ("FAILED", 1, "")
    assert "not excluding gpu02: too few nodes" in lab.log("too-few")
    assert not lab.processes("sleep")
