"""Real Apptainer, as an ordinary user, with an image that has Python and nothing of ddpl's."""

import hashlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

PYTHON = Path("/usr/bin/python3").resolve()
SEARCH = """import ddpl, os, shutil, inside
print(os.getcwd(), shutil.which('scontrol'), inside.WORD, os.environ['DDPL_GPU'])"""


@pytest.fixture
def image(lab, tools):
    (lab.home / "bin/apptainer").write_text(f'#!/bin/sh\nPATH={tools}:$PATH exec apptainer "$@"\n')
    (lab.home / "bin/apptainer").chmod(0o755)
    image, library = lab.home / "image", Path("/usr/lib", PYTHON.name)
    programs = ["/bin/sh", "/usr/bin/python3"]
    linked = [*programs, lab.home / "bin/ddpl", *library.glob("lib-dynload/_hashlib*")]
    needed = re.findall(r"\s(/\S+) \(", subprocess.check_output(["ldd", *linked], text=True))
    for file in {*programs, *needed}:
        (image / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, image / file[1:])
    shutil.copytree(
        library, image / library.relative_to("/"), ignore=shutil.ignore_patterns("config-*", "test")
    )
    for name, text in [
        ("opt/inside.py", "WORD = 'inside'"),
        (".singularity.d/env/90-environment.sh", "export PYTHONPATH=/opt"),
        ("etc/passwd", ""),
        ("etc/group", ""),
    ]:
        (image / name).parent.mkdir(parents=True, exist_ok=True)
        (image / name).write_text(text)
    lab.shell("apptainer build --sandbox built image")
    return "built"


@pytest.mark.parametrize("tracker", ["linuxproc", "cgroup"])
def test_a_script_in_a_container_outlives_a_time_limit_and_a_preemption_and_stays_cancelled(lab, image):
    options = f"--container {image} -N2 -w gpu01,gpu02 --qos=low --time=1"
    job = lab.ddpl_submit(options, "r", "--lead 40s chain.py 20 gate")
    lab.wait("the run after the time limit", lambda: len(lab.events("working", "r")) == 2)
    lab.submit("--qos=high -N2 -w gpu01,gpu02 --exclusive", "true")
    lab.wait("the run after the preemption", lambda: len(lab.events("working", "r")) == 3)
    lab.shell(f"scancel {job}")
    assert lab.wait_for_end(job) == "CANCELLED"
    causes = [stop["cause"] for stop in lab.events("stopping", "r")]
    assert causes == ["the time limit is near", "got SIGTERM", "got SIGTERM"]
    assert [end["outcome"] for end in lab.events("run_ended", "r")] == ["requeued", "requeued", "cancelled"]

    (lab.home / "gate").touch()
    assert lab.wait_for_end(lab.ddpl_submit(options, "r", "chain.py 20 gate")) == "COMPLETED"
    saved = [save["step"] for save in lab.events("saved", "r")]
    assert [start["step"] - 1 for start in lab.events("working", "r")] == [0, *saved]
    state = "0"
    for step in range(1, 21):
        state = hashlib.sha256(f"{state} {step} 2".encode()).hexdigest()
    assert (lab.home / "ddpl-runs/r/result").read_text() == state
    assert lab.field(job, "State") == "CANCELLED"


def test_what_a_worker_needs_is_bound_in(lab, image, unbroken):
    lab.shell("mkdir 'a,b:c' code")
    (lab.home / "code/search.py").write_text(SEARCH)
    # Sites differ in what they bind by themselves.
    bare = "APPTAINER_NO_MOUNT=home,tmp,cwd"
    inside = f"srun --gres=gpu:1 ddpl run --container ../{image} --run-dir ../r ../code/search.py"
    assert lab.shell(f"cd 'a,b:c'; {bare} {inside}").stdout == f"[0] {lab.home}/a,b:c None inside 0\n"
    lab.shell(f"ddpl train train.toml --container {image} --nproc-per-node=4")
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken
    assert (
        "cannot find the image"
        in lab.shell("ddpl submit --container no.sif run chain.py", check=False).stderr
    )


def test_the_template_requeues_a_ddpl_that_is_inside(lab, image, unbroken):
    (lab.home / "bin/singularity").symlink_to("apptainer")
    lab.control("throttle", "8mbit")
    job = lab.sbatch(
        f"--gres=gpu:2 --qos=short -t1 --signal=USR1@20 container.sbatch {image} train train.toml"
    )
    lab.wait("the stop", lambda: lab.events("run_ended"))
    lab.control("throttle", "off")
    assert lab.wait_for_end(job) == "COMPLETED"
    # On a busy machine, the second run too may get its signal before it is done.
    *stopped, last = [end["outcome"] for end in lab.events("run_ended")]
    assert ({*stopped}, last) == ({"unfinished"}, "finished")
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken
