"""Ranks, failures and run directories across real nodes."""

import json
import os
import random
import re
import signal

import pytest

SHOW = "ddpl run sh -c 'echo $SLURMD_NODENAME:$LOCAL_RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT'"
FULL = "gpu01:0 gpu01:1 gpu02:0 gpu02:1"
BOUND = "gpu01:0 gpu01:0 gpu02:0 gpu02:0"
PAIR = "-N2 -w gpu01,gpu02"

# Options of sbatch and of srun, and each rank's node and local rank.
LAYOUTS = [
    (f"{PAIR} --gres=gpu:2", "", FULL),
    (f"{PAIR} --gres=gpu:2 --ntasks-per-node=2", "--distribution=cyclic", FULL),
    (f"{PAIR} --gres=gpu:2 --ntasks-per-node=3", "", FULL),
    (f"{PAIR} --gres=gpu:2 -n3", "", FULL),
    (f"{PAIR} --gpus-per-task=1 --ntasks-per-node=2", "", BOUND),
    (f"{PAIR} --gpus-per-task=1 --ntasks-per-node=2", "--gpu-bind=none", FULL),
    (f"{PAIR} --gres=gpu:2 --ntasks-per-node=2 --gpu-bind=single:1", "", BOUND),
    (f"{PAIR} --gpus=3", "", "gpu01:0 gpu01:1 gpu02:0"),
    (f"{PAIR} -n3", "", "gpu01:0 gpu01:1 gpu02:0"),
    ("-N3 --gres=gpu:1", "-N2 -n2 -w gpu03,gpu02", "gpu02:0 gpu03:0"),
    (
        "-N1 -w gpu01 --gres=gpu:2 : -N2 -w gpu02,gpu03 --gres=gpu:1",
        "--het-group=0,1",
        "gpu01:0 gpu01:1 gpu02:0 gpu03:0",
    ),
    # The first component is on the last node.
    ("-N1 -n2 -w gpu03 : -N1 -n1 -w gpu01", "--het-group=0,1", "gpu01:0 gpu03:0 gpu03:1"),
]


@pytest.mark.parametrize("tracker", ["linuxproc", "cgroup"])
def test_every_layout_gets_one_worker_for_each_gpu(lab):
    for options, srun, expected in LAYOUTS:
        job = lab.submit(options, f"srun {srun} {SHOW}")
        assert lab.wait_for_end(job) == "COMPLETED", options
        ranks = sorted(re.findall(r"^\[(\d)\] (\S+) (\d) (\S+)$", lab.output(job), re.MULTILINE))
        assert " ".join(place for _, place, _, _ in ranks) == expected, (options, srun)
        [(world_size, master)] = {(world_size, master) for _, _, world_size, master in ranks}
        assert [int(rank) for rank, *_ in ranks] == [*range(int(world_size))]
        assert master.startswith(f"10.77.0.1{expected[4]}:")
        assert ("each task sees only its own GPUs" in lab.output(job)) == (expected == BOUND)


def test_templates_train_to_the_same_bits(lab, unbroken):
    lab_sizes = "--gres=gpu:2 --cpus-per-task=2 --qos=normal"
    for name, tasks in [("task-per-node", 1), ("task-per-gpu", 2), ("jean-zay", 2)]:
        job = lab.sbatch(
            f"{lab_sizes} --ntasks-per-node={tasks} {name}.sbatch train train.toml --run-dir 'a {name}'"
        )
        assert lab.wait_for_end(job) == "COMPLETED"
        assert (lab.home / f"a {name}/model.safetensors").read_bytes() == unbroken
    assert lab.wait_for_end(lab.sbatch(f"{lab_sizes} task-per-node.sbatch run false")) == "FAILED"


def test_steps_and_array_elements_that_share_nodes_stay_apart(lab):
    step = "srun --exact -N2 -n2 --ntasks-per-node=1 --overlap ddpl train train.toml --set train.steps=100"
    script = f"{step} --set seed=1 & first=$!; {step} --set seed=2 && wait $first"
    job = lab.submit(f"{PAIR} --array=0-1", script)
    assert [lab.wait_for_end(f"{job}_{index}") for index in [0, 1]] == ["COMPLETED"] * 2
    models = [path.read_bytes() for path in lab.home.glob("ddpl-runs/*/model.safetensors")]
    assert (len(models), len(set(models))) == (4, 2)


def test_bad_input_gets_one_message_for_the_whole_job(lab):
    for command, message in [
        ("train missing.toml", "cannot read the config"),
        ("train train.toml --set train.epoch=1", "did you mean `epochs`"),
        ("train train.toml --set data.path=/nowhere", "cannot read the data /nowhere"),
        ("train train.toml --set model.layers.7.features=3", "does not fit the data"),
        ("train train.toml --set train.device=auto", "this job has GPUs"),
        ("train train.toml --run-dir /proc/nowhere", "cannot write to the run directory"),
        ("train train.toml --lead 10", "has no unit"),
        ("run no-such-program", "could not start"),
    ]:
        done = lab.shell(f"srun -N2 --ntasks-per-node=2 --gres=gpu:2 ddpl {command}", check=False)
        assert (done.returncode, done.stderr.count(message)) == (2, 1), done

    job = lab.submit("-N2", "ddpl train train.toml")
    assert lab.wait_for_end(job) == "FAILED"
    assert "start it with srun" in lab.output(job)


def test_a_kill_ends_the_job_with_one_report_and_a_second_job_resumes(lab, unbroken):
    lab.control("throttle", "8mbit")
    train = "srun ddpl train train.toml --checkpoint-every 1s --max-restarts 0"
    job = lab.submit(f"{PAIR} --gres=gpu:2", train)
    lab.wait("a checkpoint", lambda: lab.events("saved"))

    refused = lab.shell("srun -w gpu03 ddpl train train.toml", check=False)
    assert refused.returncode == 2
    assert f"is in use by job {job}" in refused.stderr

    os.kill(max(lab.processes("ddpl-trainer"))[1], signal.SIGKILL)
    assert lab.wait_for_end(job) == "FAILED"
    lines = [line for line in lab.output(job).splitlines() if not line.startswith(("srun:", "  "))]
    assert "on gpu02 was killed by SIGKILL" in lines[-1]
    assert sum(line.startswith("error") or "] error" in line for line in lines) == 1
    assert not lab.processes("ddpl-trainer")

    lab.control("throttle", "off")
    assert lab.wait_for_end(lab.submit("-N2 -w gpu02,gpu03 --gres=gpu:2", train)) == "COMPLETED"
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken
    reported = [report["step"] for report in lab.lines("metrics.jsonl")]
    assert reported == sorted(set(reported))


def test_a_job_that_was_killed_outright_does_not_block_its_directory(lab):
    job = lab.submit("-w gpu01", "srun ddpl run --run-dir shared sh -c 'echo up; sleep 100'")
    lab.wait_for_output(job, "up")
    # Slurm kills the children first, and on a busy machine the agent would have time to tidy up.
    [(_, agent)] = lab.processes("ddpl")
    os.kill(agent, signal.SIGSTOP)
    lab.shell(f"scancel {job}.0")
    lab.wait_for_end(job)
    assert "released" not in (lab.home / "shared/claims/1").read_text()
    assert "[0] again" in lab.shell("srun -w gpu02 ddpl run --run-dir shared echo again").stdout


def test_a_run_directory_that_the_nodes_do_not_share_needs_a_token(lab):
    line = "srun -K -N2 sh -c 'exec ddpl run --run-dir $SLURMD_NODENAME printenv WORLD_SIZE'"
    assert "DDPL_TOKEN" in lab.shell(line, check=False).stderr
    assert sorted(lab.shell(f"DDPL_TOKEN=secret {line}").stdout.splitlines()) == ["[0] 2", "[1] 2"]


def random_host_list(dice):
    def span():
        low, width = dice.choice([0, 7, 9, 98, 999]) + dice.randrange(2), dice.randrange(5)
        return f"{low:0{width}}" + dice.choice(["", f"-{low + dice.randrange(4):0{dice.choice([0, width])}}"])

    def name():
        return dice.choice(["n", "gpu", "r1i", "jean-zay-", "a.b", "x_"])

    def item():
        brackets = (",".join(span() for _ in range(dice.randint(1, 2))) for _ in range(dice.randrange(4)))
        return "".join(f"{name()}[{ranges}]" for ranges in brackets) or name() + dice.choice(["", "7", "007"])

    return ",".join(item() for _ in range(dice.randint(1, 3)))


def test_host_lists_expand_as_in_scontrol(lab):
    dice = random.Random(0)
    lists = ["n[9,010],m[8-010]", "a[1-2]b[3-4]c[5-6]d[7-8]", *(random_host_list(dice) for _ in range(300))]
    (lab.home / "lists").write_text("".join(f"{hosts}\n" for hosts in lists))
    both = lab.shell("""while read -r list; do
        hosts=$(scontrol show hostnames "$list"); echo $hosts
        SLURM_STEP_NODELIST=$list SLURM_STEP_TASKS_PER_NODE="1(x$(wc -l <<< "$hosts"))" \\
            SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_NODEID=0 SLURM_LOCALID=0 ddpl plan --json
    done < lists""").stdout.splitlines()
    for hosts, expected, plan in zip(lists, both[::2], both[1::2], strict=True):
        assert json.loads(plan)["nodes"] == expected.split(), hosts
