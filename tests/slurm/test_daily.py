"""`submit`, `status` and `doctor` on real Slurm, and the manual's own commands."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NASTY = """a b'c"$HOME `id` %j #"""

RESUMING = """import ddpl
checkpoints = ddpl.Checkpoints()
for step in range(int(checkpoints.newest().read_text()) + 1 if checkpoints.newest() else 1, 99):
    ddpl.log(step, loss=1 / step)
    if ddpl.checkpoint_due(step):
        with checkpoints.write(step) as path:
            path.write_text(str(step))
        ddpl.checkpoint_done(step)
"""
SHORT_INIT = """#!/bin/bash
[ "$1" = init ] || exec real-ddpl "$@"
real-ddpl "$@" && sed -i 's/"resnet20" /"mlp" /; s/^epochs = 3/steps = 3/; s/32, 32/4, 4/' config.toml
"""
SETTING = """
module() { :; }; export -f module
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# The doctor takes half as long on a GPU with two precisions.
export STANDIN_CAPABILITY=75
"""


def status(lab, run_dir=""):
    return json.loads(lab.shell(f"ddpl status --json {shlex.quote(run_dir) if run_dir else ''}").stdout)


def test_a_submitted_job_outlives_an_edit_and_a_time_limit_and_status_tells_the_story(lab, unbroken):
    lab.control("throttle", "8mbit")
    job = lab.shell("ddpl submit -N2 --gres gpu:2 --qos=short --hold -- train train.toml").stdout.strip()
    (lab.home / "train.toml").write_text("broken")
    assert [status(lab)[key] for key in ["state", "job", "detail"]] == ["queued", job, "pending: JobHeldUser"]
    lab.shell(f"scontrol release {job}")
    live = lab.wait("a forecast", lambda: (now := status(lab))["requeues_left"] and now)
    assert (live["state"], live["total"], live["runs"][0]["nodes"]) == ("running", 1000, ["gpu01", "gpu02"])
    assert live["seconds_left"] >= (1000 - live["step"]) / live["steps_per_s"]

    lab.finish_requeued(job, 1000)
    assert (lab.home / "ddpl-runs/train/model.safetensors").read_bytes() == unbroken
    over = status(lab)
    assert [over["state"], over["step"], over["runs"][0]["cause"]] == [
        "finished",
        1000,
        "the time limit is near",
    ]
    assert "lost_steps" not in over["seconds"]
    assert sum(over["seconds"].values()) == pytest.approx(sum(run["seconds"] for run in over["runs"]))
    assert (lab.home / f"ddpl-runs/train/logs/slurm-{job}.out").read_text().count("starting 4 worker(s)") > 1


def test_spaces_quotes_and_dollars_survive(lab):
    (lab.home / NASTY).mkdir()
    shutil.chown(lab.home / NASTY, lab.home.stat().st_uid)
    (lab.home / NASTY / "my script").write_text(
        '#!/bin/sh\nprintf "<%s>" "$@" "$SLURM_JOB_NAME" "$MINE" "$DDPL_RUN_DIR"'
    )
    (lab.home / NASTY / "my script").chmod(0o755)
    words = [
        "ddpl",
        "submit",
        # On the lab, 26.05 cannot read the login environment that NONE asks for.
        "--export=NONE" if lab.version() < (26, 5) else "--export=NIL",
        "-J",
        NASTY,
        "--setup",
        f"export MINE='x  y' PATH={lab.env['PATH']}",
        "--",
        "run",
        "--run-dir",
        NASTY,
    ]
    line = shlex.join([*words, "my script", NASTY, "", "--", "a\nb"])
    job = lab.shell(f"cd {shlex.quote(NASTY)} && {line}")
    run_dir = lab.home / NASTY / NASTY
    # The script that is kept stands on its own.
    again = lab.sbatch(
        f"--dependency={job.stdout.strip()} {shlex.quote(f'{run_dir}/submissions/1/job.sbatch')}"
    )
    assert lab.wait_for_end(again) == "COMPLETED"
    for each in [job.stdout.strip(), again]:
        output = (run_dir / f"logs/slurm-{each}.out").read_text()
        assert f"<{NASTY}><><--><a\n[0] b><{NASTY}><x  y><{run_dir}>" in output


def test_status_explains_a_job_that_never_reached_ddpl_and_sbatch_speaks_for_itself(lab):
    job = lab.shell("ddpl submit --setup 'module load nothing' -- train train.toml").stdout.strip()
    assert lab.wait_for_end(job) == "FAILED"
    assert "before ddpl started" in status(lab)["detail"]
    refused = lab.shell("ddpl submit --gres=gpu:9 -- train train.toml", check=False)
    assert (refused.returncode, "sbatch: error" in refused.stderr) == (2, True)
    (lab.home / "bad.py").write_text("def (")
    assert "SyntaxError" in lab.shell("ddpl submit -- run bad.py", check=False).stderr


def test_arrays_get_a_directory_for_each_element(lab):
    short = "train train.toml --set train.steps=5"
    lab.sbatch(f"--array=1-2 array.sbatch {short}")
    lab.shell(f"ddpl submit --array=1-2 -- {short} --set seed=%a --run-dir sweep")
    lab.wait("the arrays to end", lambda: not lab.queue())
    assert len({path.read_bytes() for path in lab.home.glob("ddpl-runs/train-[12]-*/model.safetensors")}) == 2
    assert [status(lab, f"sweep/{index}")["state"] for index in [1, 2]] == ["finished"] * 2
    assert lab.shell("ddpl status sweep").stdout.count("finished") == 2
    seeded = {path.read_bytes() for path in lab.home.glob("ddpl-runs/train-[12]-*/model.safetensors")}
    assert {path.read_bytes() for path in lab.home.glob("sweep/*/model.safetensors")} == seeded

    job = lab.shell(f"ddpl submit --hold --array=1-2 -- {short} --run-dir held").stdout.strip()
    assert status(lab, "held/2")["state"] == "queued"
    lab.shell(f"scancel {job}")
    assert status(lab, "held")["state"] == "cancelled"


@pytest.mark.heavy
def test_the_doctor_gives_one_verdict_for_each_check(lab, standins):
    def verdicts(output):
        return {check["check"]: check for check in json.loads(output)["checks"]}

    doctor = f"srun env LD_LIBRARY_PATH={standins} ddpl doctor --json > doctor.json"
    assert lab.wait_for_end(lab.submit("-N2 --gres=gpu:2 -t15", doctor)) == "COMPLETED"
    found = verdicts((lab.home / "doctor.json").read_text())
    assert found["ranks"]["found"] == "4: 2 on gpu01, 2 on gpu02"
    assert found["GPUs"]["found"].count("right in f32, tf32, bf16, f16") == 2
    assert found["time limit"]["found"].startswith("15m 00s")
    passed = {name for name, check in found.items() if check["verdict"] == "ok"}
    assert passed >= {"network", "run directory", "libraries", "all-reduce", "requeue"}

    apart = "DDPL_TOKEN=x srun -N2 sh -c 'exec ddpl doctor --json --run-dir $SLURMD_NODENAME'"
    done = lab.shell(apart, check=False)
    found = verdicts(done.stdout)
    assert [done.returncode, found["run directory"]["verdict"], found["requeue"]["verdict"]] == [
        1,
        "failed",
        "warning",
    ]
    assert all(check["remedy"] for check in found.values() if check["verdict"] != "ok")


def blocks(language):
    pattern = rf"^```{language}\n(.*?)^```"
    return [block for page in PAGES for block in re.findall(pattern, page.read_text(), re.M | re.S)]


def commands(block):
    lines = re.findall(r"^(?:srun|sbatch|mpirun|ddpl) (?!fetch|run .*benches/).*", block, re.M)
    return [re.sub(r"  +# .*", "", line) for line in lines]


@pytest.mark.heavy
@pytest.mark.parametrize("user", ["root"])
def test_the_manuals_commands_and_configs_run(lab, standins):
    """All but those that install, download or benchmark. GPUs are stand-ins, so runs are cut short."""
    shutil.copytree(ROOT / "slurm", lab.home / "slurm")
    (lab.home / "bin/ddpl").rename(lab.home / "bin/real-ddpl")
    (lab.home / "bin/ddpl").write_text(SHORT_INIT)
    (lab.home / "bin/ddpl").chmod(0o755)
    (lab.home / "bin/nvidia-smi").symlink_to("/bin/true")
    setting = f"export LD_LIBRARY_PATH={standins} PYTHON_EXEC={sys.executable}\n{SETTING}"
    found = [commands(block) for block in blocks("sh")]
    assert sum(map(len, found)) > 15
    # Some pages give the same commands.
    for script in dict.fromkeys("\n".join(lines) for lines in found if lines):
        script = script.replace("gpu:4", "gpu:2").replace("sbatch slurm/", "sbatch --gres=gpu:2 slurm/")
        start = "" if "ddpl init" in script else "ddpl init"
        program = shlex.quote(RESUMING if "ddpl verify" in script else "print(1)")
        fresh = f"cd $(mktemp -dp .); ln -s ../slurm; echo {program} > train.py; {start}"
        lab.shell(f"set -ex; {setting}{fresh}\n{script}")

    lab.shell("ddpl init")
    tables = re.split(r"^(?=\[)", (lab.home / "config.toml").read_text(), flags=re.M)
    for index, block in enumerate(blocks("toml")):
        rest = [table for table in tables[1:] if table.splitlines()[0] not in block]
        (lab.home / f"{index}.toml").write_text(block + "".join(rest))
        lab.shell(f"ddpl submit --dry-run -- train {index}.toml && ddpl train {index}.toml")
    lab.wait("the jobs to end", lambda: not lab.queue())
    assert set(lab.queue("-t all -O State")) == {"COMPLETED"}


def test_the_manuals_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], (
                    page,
                    anchor,
                )
