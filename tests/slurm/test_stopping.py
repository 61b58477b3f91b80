"""Time limits, preemption and scancel, on two nodes of two workers each."""

import gzip
import shutil
from pathlib import Path

import pytest

TWO_BY_TWO = "-N2 --gres=gpu:2"
TRAIN = "ddpl train train.toml"
# At most 9 steps a second.
SLOW = "8mbit"


def finish_and_compare(lab, job, unbroken, steps=1000):
    lab.finish_requeued(job, steps)
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken


@pytest.mark.parametrize(
    ("tracker", "options", "srun", "cause"),
    [
        ("linuxproc", "", "srun -K", "the time limit is near"),
        ("cgroup", "--ntasks-per-node=2", "srun", "the time limit is near"),
        ("linuxproc", "--signal=USR1@20 --ntasks-per-node=2", "srun", "got SIGUSR1"),
        ("cgroup", "--signal=USR1@20", "srun -K", "got SIGUSR1"),
        ("linuxproc", "--signal=TERM@20", "srun -K", "got SIGTERM"),
    ],
)
def test_a_job_outlives_its_time_limit(lab, unbroken, options, srun, cause):
    lab.control("throttle", SLOW)
    job = lab.submit(f"{TWO_BY_TWO} --qos=short {options}", f"{srun} {TRAIN}")
    finish_and_compare(lab, job, unbroken)
    assert lab.events("stopping")[0]["cause"] == cause
    # Slurm has truncated its own file, but the run directory has kept the first run's output.
    assert "60000 training" in (lab.home / "ddpl-runs/train/logs/run-1/rank-0.log").read_text()


@pytest.fixture
def few_test_images(lab, fashion_mnist):
    """The stand-ins are slow, so a run on them is scored on the first 32."""
    (lab.home / "data").mkdir()
    for path in fashion_mnist.glob("train-*"):
        (lab.home / "data" / path.name).symlink_to(path)
    for path in fashion_mnist.glob("t10k-*"):
        whole = gzip.decompress(path.read_bytes())
        header, size = (16, 28 * 28) if "images" in path.name else (8, 1)
        (lab.home / "data" / path.stem).write_bytes(
            whole[:4] + (32).to_bytes(4) + whole[8 : header + 32 * size]
        )
    return "data.path=data"


@pytest.mark.parametrize(
    ("tracker", "layout", "precision"),
    [("linuxproc", TWO_BY_TWO, "bf16"), ("cgroup", "-N2 --ntasks-per-node=2 --gpus-per-task=1", "f16")],
)
def test_a_job_on_gpus_outlives_its_time_limit(lab, standins, few_test_images, layout, precision):
    """Through the CUDA and NCCL code, on stand-ins. In the second layout each task sees one GPU."""
    keys = ["device=auto", f"precision={precision}", "steps=120", "batch_size=8", "cuda_graph=true"]
    train = " --set train.".join([f"env LD_LIBRARY_PATH={standins} {TRAIN} --set {few_test_images}", *keys])
    alone = "CUDA_VISIBLE_DEVICES=0,1,2,3 NCCL_SOCKET_IFNAME=lo"
    lab.shell(f"{alone} {train} --run-dir unbroken")

    # A step sends over 150 kB each way, so 120 do not fit in the minute.
    lab.control("throttle", "2mbit")
    job = lab.submit(f"{layout} --qos=short", f"srun -K {train} --run-dir ddpl-runs/train")
    finish_and_compare(lab, job, (lab.home / "unbroken/model.safetensors").read_bytes(), steps=120)
    assert lab.events("stopping")[0]["cause"] == "the time limit is near"
    assert f"Stand-in GPU 0 in {precision}" in lab.output(job)


def test_an_augmented_resnet_on_gpus_outlives_its_time_limit(lab, standins, few_test_images):
    """The Fashion-MNIST recipe, on stand-ins."""
    shutil.copy(Path(__file__).parents[2] / "configs/fashion-mnist-resnet.toml", lab.home / "train.toml")
    keys = [few_test_images, "train.steps=30", "train.batch_size=8", "train.log_every=1"]
    train = " --set ".join([f"env LD_LIBRARY_PATH={standins} {TRAIN}", *keys])
    lab.shell(f"CUDA_VISIBLE_DEVICES=0,1,2,3 NCCL_SOCKET_IFNAME=lo {train} --run-dir unbroken")

    # A step sends over 2 MB each way, so 30 do not fit in the minute. After the requeue, a new timing
    # of cuDNN's engines would choose others.
    lab.control("throttle", SLOW)
    script = "[[ $SLURM_RESTART_COUNT ]] && export STANDIN_FAULT=other-timing\n"
    script += f"srun {train} --run-dir ddpl-runs/train"
    job = lab.submit(f"{TWO_BY_TWO} --qos=short", script)
    lab.finish_requeued(job, 30)
    assert lab.events("stopping")[0]["cause"] == "the time limit is near"
    assert "in bf16, with the data on the GPU" in lab.output(job)
    weights = [(lab.home / run / "model.safetensors").read_bytes() for run in ["unbroken", "ddpl-runs/train"]]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(("tracker", "srun"), [("linuxproc", "srun -K"), ("cgroup", "srun")])
def test_a_job_outlives_a_preemption(lab, unbroken, srun):
    lab.control("throttle", SLOW)
    job = lab.submit(f"{TWO_BY_TWO} --qos=low", f"{srun} {TRAIN}")
    lab.wait_for_steps()
    lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    finish_and_compare(lab, job, unbroken)


def test_a_requeue_by_someone_else_loses_no_step(lab, unbroken):
    lab.control("throttle", SLOW)
    job = lab.submit(TWO_BY_TWO, f"srun {TRAIN}")
    lab.wait_for_steps()
    lab.shell(f"scontrol requeue {job}")
    finish_and_compare(lab, job, unbroken)


@pytest.mark.parametrize(("tracker", "srun"), [("linuxproc", "srun"), ("cgroup", "srun -K")])
def test_scancel_leaves_a_checkpoint_and_a_cancelled_job(lab, unbroken, srun):
    lab.control("throttle", SLOW)
    job = lab.submit(f"{TWO_BY_TWO} --qos=short", f"{srun} {TRAIN}")
    lab.wait_for_steps()
    lab.shell(f"scancel {job}")
    assert lab.wait_for_end(job) == "CANCELLED"
    [end] = lab.events("run_ended")
    assert (end["outcome"], end["exit_code"]) == ("cancelled", 143)
    assert (lab.home / f"ddpl-runs/train/checkpoints/step-{end['steps']['last']}.safetensors").exists()

    lab.wait_until_gone(job)
    lab.control("throttle", "off")
    assert lab.wait_for_end(lab.submit(TWO_BY_TWO, f"srun {TRAIN}")) == "COMPLETED"
    assert (lab.field(job, "State"), lab.field(job, "RestartCnt")) == ("CANCELLED", "0")
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken


def test_scancel_during_the_save_wins_over_the_requeue(lab):
    worker = "trap 'echo saving; trap \"\" TERM; sleep 6; exit 0' USR1; echo up; while :; do sleep 0.1; done"
    (lab.home / "slow.sh").write_text(worker)
    job = lab.submit("-N2", "srun ddpl run sh slow.sh")
    for rank in [0, 1]:
        lab.wait_for_output(job, f"[{rank}] up")
    lab.shell(f"scancel -s USR1 {job}")
    lab.wait_for_output(job, "saving")
    lab.shell(f"scancel {job}")
    assert lab.wait_for_end(job) == "CANCELLED"
    lab.wait_until_gone(job)
    assert (lab.field(job, "State"), lab.field(job, "RestartCnt")) == ("CANCELLED", "0")
    assert lab.output(job).count("saving") == 2


def test_only_the_element_of_an_array_that_stops_is_requeued(lab):
    worker = "trap 'exit 0' USR1; echo up $SLURM_RESTART_COUNT.; while :; do sleep 0.1; done"
    (lab.home / "worker.sh").write_text(worker)
    job = lab.submit("--array=0-1", "srun ddpl run sh worker.sh")
    for index in [0, 1]:
        lab.wait_for_output(f"{job}_{index}", "up .")
    # The last element has the id of the whole array.
    assert lab.field(f"{job}_1", "JobID") == job
    lab.shell(f"scancel -s USR1 {job}_1")
    lab.wait_for_output(f"{job}_1", "up 1.")
    assert lab.field(f"{job}_0", "RestartCnt") == "0"
    lab.shell(f"scancel -s USR1 {job}_0")
    lab.wait_for_output(f"{job}_0", "up 1.")
    assert lab.field(f"{job}_1", "RestartCnt") == "1"


def test_a_job_is_not_misled_by_the_variables_of_the_job_that_submitted_it(lab):
    parent = lab.submit("--array=7", "sleep 200")
    inherited = f"SLURM_ARRAY_JOB_ID={parent} SLURM_ARRAY_TASK_ID=7 SLURM_RESTART_COUNT=2"
    (lab.home / "worker.sh").write_text("trap 'exit 0' USR1; while :; do sleep 0.1; done")
    run = "ddpl run --lead 55s --max-requeues 1 sh worker.sh"
    job = lab.shell(f"{inherited} sbatch --parsable --qos=short --wrap 'srun {run}'").stdout.strip()
    assert lab.wait_for_end(job) == "FAILED"
    assert "has had its 1 requeue(s)" in lab.output(job)
    assert (lab.field(job, "RestartCnt"), lab.field(parent, "RestartCnt")) == ("1", "0")


def test_a_script_that_dies_of_a_preemptions_term_is_still_requeued(lab):
    # Slurm signals the child first, and the script must not take that for the end of its work.
    worker = "trap 'exit 0' USR1; echo up $SLURM_RESTART_COUNT.; while :; do sleep 200 & wait; done"
    (lab.home / "worker.sh").write_text(worker)
    job = lab.submit("--qos=low --gres=gpu:1 --open-mode=append", "srun ddpl run sh worker.sh")
    lab.wait_for_output(job, "up .")
    lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    lab.wait_for_output(job, "up 1.")
    assert "rank 0 was killed by SIGTERM before it could save" in lab.output(job)


@pytest.mark.parametrize("tracker", ["linuxproc", "cgroup"])
def test_the_template_survives_signals_to_its_shell(lab):
    lab.control("throttle", SLOW)
    job = lab.sbatch("--gres=gpu:2 task-per-node.sbatch train train.toml")
    lab.wait_for_steps()
    lab.shell(f"scancel --batch -s USR1 {job}; scancel -s USR1 {job}")
    lab.wait_for_output(job, "resuming after step")
    lab.shell(f"scancel {job}")
    assert lab.wait_for_end(job) == "CANCELLED"
    assert [end["outcome"] for end in lab.events("run_ended")] == ["requeued", "cancelled"]
    assert lab.field(job, "RestartCnt") == "1"
    assert f"requeued job {job}" in lab.output(job)
    assert "stopped by SIGTERM" in lab.output(job)


def test_a_job_that_saves_nothing_new_is_not_requeued_for_ever(lab):
    # Reports the same step in every run, and has Slurm warn the job at once.
    (lab.home / "stuck.pl").write_text(r"""
        use IO::Socket::UNIX;
        $SIG{USR1} = 'IGNORE';
        my $channel = IO::Socket::UNIX->new($ENV{DDPL_SOCKET});
        print $channel qq({"type":"begin","step":0}\n);
        system "scancel -s USR1 $ENV{SLURM_JOB_ID}; sleep 2";
        for my $type ('step', 'saved') { print $channel qq({"type":"$type","step":1}\n); <$channel> }
    """)
    job = lab.submit("", "srun ddpl run --run-dir ddpl-runs/stuck perl stuck.pl")
    assert lab.wait_for_end(job) == "FAILED"
    assert [end["outcome"] for end in lab.events("run_ended", "stuck")] == [*["requeued"] * 3, "failed"]
    assert "3 runs in a row saved no new step" in lab.output(job)


def test_a_job_that_cannot_be_requeued_is_told_at_the_start(lab):
    lab.control("throttle", SLOW)
    job = lab.submit(f"{TWO_BY_TWO} --no-requeue", f"srun {TRAIN}")
    lab.wait_for_output(job, f"scontrol update JobId={job} Requeue=1")
    lab.wait_for_steps()
    lab.shell(f"scancel -s USR1 {job}")
    assert lab.wait_for_end(job) == "FAILED"
    assert [(end["outcome"], end["exit_code"]) for end in lab.events("run_ended")] == [("unfinished", 75)]
    assert "not a batch job" in lab.shell("srun --qos=short ddpl run sleep 5").stderr


def test_without_scontrol_the_template_requeues(lab, unbroken):
    # As in a container: the tasks have no Slurm commands.
    real = (lab.home / "bin/ddpl").rename(lab.home / "bin/real")
    (lab.home / "bin/ddpl").write_text(f'#!/bin/sh\n[ "$1" = conclude ] || PATH=/nowhere\nexec {real} "$@"\n')
    (lab.home / "bin/ddpl").chmod(0o755)
    lab.control("throttle", SLOW)
    job = lab.sbatch("--gres=gpu:2 task-per-node.sbatch train train.toml")
    lab.wait_for_steps()
    lab.shell(f"scancel -s USR1 {job}")
    lab.wait("the stop", lambda: lab.events("run_ended"))
    lab.control("throttle", "off")
    assert lab.wait_for_end(job) == "COMPLETED"
    assert [end["outcome"] for end in lab.events("run_ended")] == ["unfinished", "finished"]
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken
