"""Starting ddpl from the places where users are: inside jobs, over ssh, and in odd directories."""

import re
import shlex

import pytest

SHOW = "#!/bin/bash\nenv; grep Cpus_allowed_list /proc/self/status | tr : =\n"
# These differ between any two jobs.
VARYING = re.compile(
    r"PORT|JOB_?ID|SLUID|_TIME|_PID|RUN_(ID|DIR)|ERROR_FILE|SOCKET$|_ADDED|_STORE|_SAVES"
    r"|SUBMIT_HOST|JOB_NAME|SHLVL|PWD|^_$"
)


@pytest.mark.parametrize("settings", ["TaskPlugin=task/affinity"])
def test_a_job_submitted_from_a_job_is_the_same_as_one_from_the_login_node(lab):
    (lab.home / "show").write_text(SHOW)
    (lab.home / "show").chmod(0o755)

    def environment(name, start):
        submit = f"ddpl submit -w gpu03 -c2 -- run --run-dir ddpl-runs/{name} ./show > {name}.id"
        own = "MINE=1 SBATCH_QOS=low SLURM_MINE=2 PYTHONPATH=/mine"
        lab.shell(f"{own} {start} {shlex.quote(submit)}")
        assert lab.wait_for_end((lab.home / f"{name}.id").read_text().strip()) == "COMPLETED"
        found = dict(re.findall(r"^\[0\] (\w+)=(.*)", lab.log(name), re.M))
        found["PYTHONPATH"] = found["PYTHONPATH"].split(":")[2:]
        return {name: value for name, value in found.items() if not VARYING.search(name)}

    direct = environment("direct", "sh -c")
    assert [direct[name] for name in ["MINE", "SLURM_JOB_QOS", "SLURM_MINE"]] == ["1", "low", "2"]
    outer = "-w gpu01 --mem=100 --gres=gpu:1"
    for name, start in [
        ("bound", f"srun {outer} --cpu-bind=mask_cpu:0x1 --mpi=pmi2 -lu sh -c"),
        ("element", f"sbatch -W {outer} --array=3 --ntasks-per-node=2 --wrap"),
        ("shell", "salloc -w gpu01 --gpus=1 --cpus-per-gpu=2 sh -c"),
        ("worker", f"srun {outer} -c1 ddpl run sh -c"),
    ]:
        assert environment(name, start) == direct, name


@pytest.mark.parametrize(
    ("signal", "tracker"), [("HUP", "linuxproc"), ("XCPU", "linuxproc"), ("TERM", "cgroup")]
)
def test_the_signal_named_as_the_notice_saves_and_requeues(lab, signal):
    job = lab.ddpl_submit("-N2", "r", f"--notice-signal {signal} chain.py 2 gate")
    lab.wait_for_work("r")
    lab.shell(f"scancel --signal={signal} {job}")
    lab.wait("the second run", lambda: len(lab.events("working", "r")) == 2)
    assert lab.events("working", "r")[1]["step"] == lab.events("saved", "r")[0]["step"] + 1
    lab.shell(f"scancel {job}")
    assert lab.wait_for_end(job) == "CANCELLED"
    assert [end["outcome"] for end in lab.events("run_ended", "r")] == ["requeued", "cancelled"]


def test_a_master_address_that_cannot_work_is_replaced_at_once(lab):
    for given in ["localhost", "127.0.1.1", "gpu03", "gpu01:29500", "gpu[01-03]", "10.77.0.99", "gpu01"]:
        done = lab.shell(f"srun -N3 ddpl run --master_addr '{given}' --join-timeout 1m printenv MASTER_ADDR")
        is_right = given == "gpu01"
        assert set(re.findall(r"\] (.*)", done.stdout)) == {"gpu01" if is_right else "10.77.0.11"}
        assert done.stderr.count("ignoring --master-addr") == (not is_right)
    by_hand = lab.shell("ddpl run --nnodes=2 --node-rank=1 --master-addr=gpu01:29500 true", check=False)
    assert (by_hand.returncode, "is not one host" in by_hand.stderr) == (2, True)


def test_ranks_follow_tasks_that_the_user_has_placed(lab, unbroken):
    show = "ddpl run --keep-slurm-env sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME $GROUP_RANK $MASTER_ADDR'"
    for option, hosts, groups in [("-m arbitrary", "312", "012"), ("", "2121", "0101")]:
        (lab.home / "hosts").write_text("".join(f"gpu0{host}\n" for host in hosts))
        srun = f"SLURM_HOSTFILE=hosts srun -n{len(hosts)} {option}"
        assert sorted(lab.shell(f"{srun} {show}").stdout.splitlines()) == [
            f"[{rank}] {rank} gpu0{host} {groups[rank]} 10.77.0.1{hosts[0]}"
            for rank, host in enumerate(hosts)
        ]
    lab.shell(f"{srun} ddpl train train.toml")
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken


def test_a_login_to_a_node_gets_the_jobs_share_of_it_and_leaves_the_job_alone(lab):
    other = lab.submit("-w gpu02 --gres=gpu:1", "echo up; sleep 300")
    lab.wait_for_output(other, "up")
    job = lab.submit("-w gpu01,gpu02 --gres=gpu:1", "echo up; sleep 300")
    lab.wait_for_output(job, "up")
    # All that pam_slurm_adopt sets.
    login = f"SLURM_JOB_ID={job} ddpl run sh -c"
    show = f"{login} 'echo $WORLD_SIZE $CUDA_VISIBLE_DEVICES'"
    assert [lab.shell(show, node=node).stdout for node in ["gpu01", "gpu02"]] == ["[0] 1 0\n", "[0] 1 1\n"]
    assert "not on a node of job" in lab.shell(show, check=False, node="gpu03").stderr

    saves = "'trap \"exit 0\" USR1; kill -USR1 $(ps -o ppid= $PPID); while sleep 0.1; do :; done'"
    stopped = lab.shell(f"{login} {saves}", check=False, node="gpu01")
    assert (stopped.returncode, lab.field(job, "State"), lab.field(job, "RestartCnt")) == (75, "RUNNING", "0")


def test_paths_that_slurm_reads_in_its_own_way_work_or_are_refused(lab):
    def submit(directory, options="", flags=""):
        line = f"mkdir -p {directory} && cd {directory} && ddpl submit {options} -- run {flags} echo ran"
        done = lab.shell(line, check=False)
        return done.stderr if done.returncode == 2 else lab.wait_for_end(done.stdout.strip())

    assert "has a backslash" in submit(r"'a\b'")
    assert "has a backslash" in submit(".", flags=r"--run-dir 'c\d'")
    assert "has a backslash" in submit(r"'a\b'", "-o out")
    assert "is not UTF-8" in submit(r"$'bad\xff'")
    assert submit(r"'a\b'", f"-o {lab.home}/new/out") == submit("p%j", "-o deep/out -e err") == "COMPLETED"
    assert all("[0] ran" in (lab.home / name).read_text() for name in ["new/out", "p%j/deep/out"])
    assert (lab.home / "p%j/err").exists()
