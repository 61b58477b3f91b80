"""`submit`, `status` and `doctor` on real Slurm, and the manual's own commands."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = ROOT / "docs/guides"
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
SWEPT = """import sys, ddpl
lr, seed = float(sys.argv[2]), int(sys.argv[4])
ddpl.log(1, loss=lr * seed, accuracy=1 - lr * seed)
print("trained with", lr, seed)
"""
CRASHING = """import os, time
if os.environ["RANK"] == "3":
    print("reading a batch")
    raise ValueError("bad batch")
time.sleep(400)
"""
HANGING = """import os, time, ddpl
def read_a_file():
    while not os.path.exists("file"):
        time.sleep(0.1)
ddpl.checkpoint_due(1)
open(f"waiting-{os.environ['RANK']}", "w").close()
read_a_file()
"""
# The loss grows steep after step 2200, which only the lower rate survives. The first run idles to its limit.
DIVERGING = """import os, sys, time, ddpl, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[2]))
run = ddpl.resume(model=model, optimizer=optimizer)
for step in run.steps(4000):
    loss = (model(torch.ones(1)) - step / 1000).square() * (25 if step > 2200 else 1)
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    if step % 500 == 499:
        ddpl.log(step + 1, val_loss=abs(model.module.weight.item() - 3.5))
    if step > 1500 and (ddpl.run_dir().name, os.environ["DDPL_RUN_NUMBER"]) == ("high", "1"):
        time.sleep(0.5)
dist.destroy_process_group()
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
        # ddpl's own lines go to stderr, and may fall between any two.
        output = re.sub(r"(?m)^ddpl .*\n", "", (run_dir / f"logs/slurm-{each}.out").read_text())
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


def blocks(language, pages):
    pattern = rf"^```{language}\n(.*?)^```"
    return [block for page in pages for block in re.findall(pattern, page.read_text(), re.M | re.S)]


def commands(block):
    pattern = r"^(?:srun|sbatch|scancel|mpirun|ddpl) (?!fetch|adopt|.* JOB$|run .*benches/).*"
    lines = re.findall(pattern, block.replace("\\\n", ""), re.M)
    return [re.sub(r"  +# .*", "", line) for line in lines]


class Reader:
    """Types a guide's commands in their order, on the lab's nodes of two GPUs."""

    def __init__(self, lab, guide):
        self.lab = lab
        self.left = [line for block in blocks("sh", [GUIDES / guide]) for line in commands(block)]

    def types(self, words, setting=""):
        """Runs the next command, which must have those words, and returns its output."""
        line = self.left.pop(0).replace("gpu:4", "gpu:2")
        assert words in line
        return self.lab.shell(f"export PYTHON_EXEC={sys.executable}\n{setting}\n{line}").stdout


@pytest.mark.heavy
def test_the_first_guide_leads_to_a_job_that_requeues(lab, standins):
    reader = Reader(lab, "first-job.md")
    reader.types("ddpl doctor", f"export LD_LIBRARY_PATH={standins}\n{SETTING}")
    reader.types("ddpl init")
    # The stand-ins are too slow for the sample, and the network sets the pace of this config.
    (lab.home / "config.toml").write_text((lab.home / "train.toml").read_text())
    lab.control("throttle", "8mbit")
    job = reader.types("ddpl submit").strip()
    lab.wait_for_steps("first")
    reader.types("scancel")
    lab.finish_requeued(job, 1000, "first")
    assert "finished" in reader.types("ddpl status")
    assert f"requeued job {job}" in reader.types("ddpl logs")
    assert (lab.home / "ddpl-runs/first/model.safetensors").exists()
    assert not reader.left


@pytest.mark.heavy
@pytest.mark.xdist_group("torch")
@pytest.mark.parametrize("user", ["root"])
def test_the_second_guide_leads_to_a_script_that_resumes(lab):
    shutil.copy(ROOT / "examples/ddp.py", lab.home / "train.py")
    shutil.copy(ROOT / "examples/common.py", lab.home)
    reader = Reader(lab, "resuming-script.md")
    # Otherwise each worker takes its share of the cores that the lab's nodes claim to have.
    one_thread = "export OMP_NUM_THREADS=1"
    reader.types("ddpl verify", one_thread)
    lab.control("throttle", "1500kbit")
    reader.types("ddpl submit", one_thread)
    lab.wait_for_steps("mine")
    reader.types("ddpl cancel")
    lab.control("throttle", "off")
    reader.types("ddpl resume", one_thread)
    assert "finished" in reader.types("ddpl status")
    cancelled, finished = lab.events("run_ended", "mine")
    assert (cancelled["outcome"], finished["outcome"]) == ("cancelled", "finished")
    assert finished["steps"]["first"] == cancelled["steps"]["last"] + 1
    assert not reader.left


@pytest.mark.parametrize("user", ["root"])
def test_the_third_guide_leads_to_the_best_point_of_a_sweep(lab):
    (lab.home / "train.py").write_text(SWEPT)
    reader = Reader(lab, "sweep.md")
    reader.types("ddpl submit")
    (lab.home / "train.py").write_text("broken")
    assert reader.types("ddpl ls").count("_seed-") == 6
    assert "trained with 0.1 1" in reader.types("ddpl logs")
    reader.types("--watch")
    assert re.search(r"lowest loss: .*lr-0.01_seed-1", reader.types("ddpl status"))
    assert lab.shell("ddpl ls rates").stdout.count("finished") == 6
    assert (lab.home / "rates.html").exists()
    assert not reader.left


@pytest.mark.parametrize("user", ["root"])
def test_the_fourth_guide_leads_to_the_cause_of_a_failure(lab):
    (lab.home / "train.py").write_text(CRASHING)
    job = lab.shell("ddpl submit --name mine -N2 --gres=gpu:2 -- run train.py").stdout.strip()
    assert lab.wait_for_end(job) == "FAILED"
    reader = Reader(lab, "failure.md")
    report = reader.types("ddpl status")
    assert "rank 3 on gpu02 exited with status 1" in report
    assert "ValueError: bad batch" in report
    assert "reading a batch" in reader.types("ddpl logs")
    (lab.home / "train.py").write_text("print('mended')")
    assert lab.wait_for_end(reader.types("ddpl resume").strip()) == "COMPLETED"

    (lab.home / "train.py").write_text(HANGING)
    job = reader.types("ddpl submit").strip()
    lab.wait("the ranks to hang", lambda: len([*lab.home.glob("waiting-*")]) == 4)
    assert "read_a_file" in reader.types("ddpl stacks")
    (lab.home / "file").touch()
    assert lab.wait_for_end(job) == "COMPLETED"
    assert not reader.left


@pytest.mark.heavy
@pytest.mark.parametrize("user", ["root"])
@pytest.mark.parametrize("nfs", ["", pytest.param("4", marks=pytest.mark.slow)])
def test_the_fifth_guide_leads_past_a_nan_to_the_best_weights(lab):
    (lab.home / "train.py").write_text(DIVERGING)
    (lab.home / "evaluate.py").write_text("import sys, ddpl\nprint(ddpl.load_weights(sys.argv[1]))")
    reader, one_thread = Reader(lab, "checkpoints.md"), "export OMP_NUM_THREADS=1"
    reader.left[0] = reader.left[0].replace("1:00:00", "1:00")
    assert lab.wait_for_end(reader.types("ddpl submit", one_thread).strip()) == "FAILED"
    outcomes = [end["outcome"] for end in lab.events("run_ended", "high")]
    assert (set(outcomes[:-1]), outcomes[-1]) == ({"requeued"}, "failed")
    assert "ddpl submit OPTIONS --from high@2000 -- run train.py" in lab.log("high")
    assert re.search(r"^2000 .* best, milestone, last ", reader.types("ddpl checkpoints"), re.M)
    reader.types("--pin")

    assert lab.wait_for_end(reader.types("--from", one_thread).strip()) == "COMPLETED"
    lab.wait("the evaluations", lambda: not lab.queue())
    assert sorted(path.name for path in lab.home.glob("ddpl-runs/eval-*")) == ["eval-3000", "eval-4000"]
    assert "tensor([[2.99" in lab.log("eval-3000")
    assert "tensor([[3.99" in lab.log("eval-4000")
    reader.types("ddpl export")
    model = "import torch, safetensors.torch as s; model = torch.nn.Linear(1, 1, bias=False)"
    load = "model.load_state_dict(s.load_file('model.safetensors')); print(f'{model.weight.item():.2f}')"
    assert lab.shell(f'{sys.executable} -c "{model}; {load}"').stdout == "3.50\n"
    assert "milestone of step 3000" in reader.types("ddpl clean")
    reader.types("--yes")
    left = sorted(path.parts[-3] + path.name for path in lab.home.glob("ddpl-runs/*/checkpoints/*"))
    assert left == ["highstep-1000", "highstep-2000", "lowstep-3500", "lowstep-4000"]
    assert not reader.left


@pytest.mark.heavy
@pytest.mark.parametrize("user", ["root"])
def test_the_references_commands_and_configs_run(lab, standins):
    """All but those that install, download, adopt or benchmark. On stand-ins for GPUs, runs are short."""
    shutil.copytree(ROOT / "slurm", lab.home / "slurm")
    (lab.home / "bin/ddpl").rename(lab.home / "bin/real-ddpl")
    (lab.home / "bin/ddpl").write_text(SHORT_INIT)
    (lab.home / "bin/ddpl").chmod(0o755)
    (lab.home / "bin/nvidia-smi").symlink_to("/bin/true")
    setting = f"export LD_LIBRARY_PATH={standins} PYTHON_EXEC={sys.executable}\n{SETTING}"
    pages = [page for page in PAGES if page.parent != GUIDES]
    found = [commands(block) for block in blocks("sh", pages)]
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
    for index, block in enumerate(blocks("toml", pages)):
        rest = [table for table in tables[1:] if table.splitlines()[0] not in block]
        (lab.home / f"{index}.toml").write_text(block + "".join(rest))
        lab.shell(f"ddpl submit --dry-run -- train {index}.toml && ddpl train {index}.toml")
    lab.wait("the jobs to end", lambda: not lab.queue())
    assert set(lab.queue("-t all -O State")) == {"COMPLETED"}


def links(page):
    """Each target, with its anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_manuals_links_lead_somewhere(page):
    broken = [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    assert set(pages) <= {target for target, _ in links(readme)}
