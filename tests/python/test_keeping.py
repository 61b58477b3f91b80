"""Milestones, bests, divergence, branches and exports of `ddpl.resume`, and of the callbacks."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from ddpl import load_weights
from safetensors.torch import load_file
from test_trainers import HUGGING_FACE

ROOT = Path(__file__).resolve().parents[2]
# The weight counts the updates, so a checkpoint shows which step it is of.
COUNTING = """
    import os, sys, time, ddpl, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.ParameterDict({"count": torch.zeros(1), "pad": torch.zeros(100_000)})
    optimizer = torch.optim.SGD(model.parameters(), float(os.environ.get("RATE", 1)))
    run = ddpl.resume(model=model, optimizer=optimizer)
    def update():
        model["count"].grad = -torch.ones(1)
        optimizer.step()
    def score():
        return abs(model["count"].item() - 18)
"""
STEPS = """
    for step in run.steps(int(os.environ.get("STEPS", 40))):
        update()
        if (step, dist.get_rank()) == (int(os.environ.get("NAN", -1)), dist.get_world_size() - 1):
            model["pad"].data[-1] = float("nan")
        if step % 6 == 5 and dist.get_rank() == 0:
            time.sleep(0.05)
            ddpl.log(step, distance=score())
        ddpl.log(step, loss=1 / (step + 1))
"""
END = "    dist.destroy_process_group()\n"
WAYS = pytest.mark.parametrize("way", ["--copy-every=1ms", "--direct-saves"])


def command(desk, line, code=0):
    return desk.finish(desk.spawn(desk.ddpl, *line.split()), code)


def kept(desk, run="run"):
    return {it["step"]: it["kept"] for it in json.loads(command(desk, f"checkpoints {run} --json"))}


def exported(desk, words):
    command(desk, f"export {words} out.safetensors")
    return load_file(desk.home / "out.safetensors")


@WAYS
def test_they_are_of_their_very_steps_though_one_rank_evaluates_alone(desk, way):
    desk.write(COUNTING + STEPS + END)
    desk.run(f"{way} --keep=2 --keep-every=15 --keep-best=distance main.py", workers=2)
    found = kept(desk)
    assert found == {15: ["milestone"], 18: ["best"], 30: ["milestone"], 40: ["last"]}
    assert [exported(desk, f"run@{step}")["count"].item() for step in found] == [*found]


@pytest.mark.parametrize(
    ("loop", "best", "is_late"),
    [
        ("train()", 18, False),
        ("train(), evaluate()", 18, False),
        ("train(lambda: (it for it in range(6)))", 18, False),
        ("ddpl.log(epoch, distance=score()), update(); continue", 6, True),
    ],
    ids=["after the batches", "in a loop of its own", "after a stream", "before the update"],
)
def test_the_best_has_the_weights_that_were_scored_or_it_is_said(desk, loop, best, is_late):
    desk.write(f"""{COUNTING}
    def train(batches=lambda: range(6)):
        for _ in run.batches(batches()):
            update()
    def evaluate():
        for _ in run.batches(range(2)):
            pass
    for epoch in run.epochs(6):
        {loop}
        ddpl.log(epoch, distance=score())
{END}""")
    output = desk.run("--keep-best=distance main.py")
    assert ("one update later" in output) == is_late
    assert exported(desk, "run@best")["count"].item() == best


def test_a_score_after_the_loop_counts_and_one_that_never_comes_is_named(desk):
    after = """
    ddpl.log(40, distance=-1)
    model["count"].data += 1
    ddpl.log(40, distance=-2)
    for _ in ddpl.resume(model=torch.nn.Linear(1, 1)).steps(2):
        pass
    """
    desk.write(COUNTING + STEPS + after.rstrip(" ") + END)
    assert "so it is no best" in desk.run("--keep-best=distance main.py")
    assert kept(desk)[40] == ["best"]
    assert json.loads(command(desk, "status run --json"))["best"]["value"] == -1
    shutil.rmtree(desk.home / "run")
    assert "no number has been logged as `distanc`" in desk.run("--keep-best=distanc main.py")


@WAYS
@pytest.mark.parametrize("every", [10, 20], ids=["midway", "at the end"])
def test_a_divergence_on_one_rank_fails_the_job_and_a_branch_goes_on(desk, way, every):
    desk.write(COUNTING + STEPS + "    open('result', 'w')\n" + END)
    options = f"{way} --keep=1 --keep-every={every} --max-restarts=3"
    output = desk.run(f"{options} main.py", 1, workers=2, NAN="24", STEPS="39")
    assert "training has diverged: `model.pad` is not finite at step 3" in output
    assert "ddpl run --from run@20 main.py\n" in output
    assert (max(kept(desk)), desk.events("restarting")) == (20, [])
    assert not [*desk.home.glob("run/checkpoints/.*"), *desk.home.glob("result")]

    (desk.home / "run").rename(desk.home / "parent")
    assert "has been changed from 1.0 to 0.5" in desk.run("--from=parent main.py", workers=2, RATE="0.5")
    assert load_weights(desk.home / "run")["count"].item() == 30
    assert [it["step"] for it in desk.lines("metrics.jsonl") if "loss" in it] == [*range(40)]


@WAYS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_masks_scores_and_skipped_steps_are_no_divergence_and_an_overflow_is(desk, way, dtype):
    desk.write(f"""
        import math, os, ddpl, torch
        model, best = torch.nn.Linear(2, 1), math.inf
        model.register_buffer("mask", torch.tensor([-math.inf, math.nan]))
        model.bias_mask = torch.nn.Parameter(torch.tensor([-math.inf, 0]))
        model.frozen = torch.nn.Parameter(torch.tensor(math.nan), requires_grad=False)
        model.wide = torch.nn.Parameter(torch.full([3], torch.finfo(torch.{dtype}).min, dtype=torch.{dtype}))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**127)
        run = ddpl.resume(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(6):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2)).sum() * 100).backward()
            scaler.step(optimizer), scaler.update()
            best = -math.inf
            model.wide.data[2] *= 2 if step == 4 else 1
    """)
    output = desk.run(f"{way} --keep-every=1 main.py", 1)
    assert "`model.wide` is not finite at step 5" in output
    assert [*kept(desk)] == [1, 2, 3, 4]


def test_an_overflow_in_the_first_update_is_no_mask(desk):
    desk.write(COUNTING + STEPS + END)
    assert "`model.count` is not finite at step 40" in desk.run(code=1, RATE="inf")


def test_a_branch_writes_none_of_its_parents_files_and_takes_no_old_rate(desk):
    desk.write("""
        import os, sys, ddpl, torch
        model, rate, best = torch.nn.Linear(1, 1), float(sys.argv[2]), None
        optimizer = torch.optim.SGD(model.parameters(), rate)
        run = ddpl.resume(model=model, optimizer=optimizer)
        run.ignore(*sys.argv[3:])
        for step in run.steps(int(os.environ["STEPS"])):
            optimizer.param_groups[0]["lr"] = rate = rate / 2
            best and os.remove(best)
            open(best := f"{sys.argv[1]}/best-{step}", "w").close()
        print("rate", rate)
    """)
    desk.finish(desk.spawn(desk.ddpl, "run", "--run-dir=parent", "main.py", "{run_dir}", "8", STEPS="2"))
    line = "--from=parent --allow-changes main.py {run_dir} 4"
    output = desk.run(line, 1, STEPS="4")
    assert "`rate` now starts at 4.0 in place of 8.0" in output
    assert "none of the files that the parent's script has written: best-1" in output
    assert "rate 1.0" in desk.run(f"{line} rate", STEPS="4")
    assert sorted(str(it.relative_to(desk.home)) for it in desk.home.glob("*/best-*")) == [
        "parent/best-1",
        "run/best-3",
    ]


def test_without_ddpl_a_divergence_ends_the_script(desk):
    desk.write("""
        import ddpl, torch
        master = torch.ones(2)
        optimizer = torch.optim.SGD([master], 1)
        for step in ddpl.resume(optimizer=optimizer).steps(3):
            master.grad = torch.tensor([0, float("nan")])
            optimizer.step()
    """)
    script = desk.spawn(desk.env["PYTHON_EXEC"], "main.py", PYTHONPATH=str(ROOT / "python"))
    assert "training has diverged" in desk.finish(script, 1)
    assert not os.listdir(desk.home / "ddpl-runs/main/checkpoints")


def test_export_joins_shards_and_gives_the_bare_models_names(desk):
    desk.write("""
        import ddpl, torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor
        from safetensors.torch import save_file
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        mesh, whole = init_device_mesh("cpu", (2, 2)), {}
        model = torch.nn.ParameterDict()
        for name, tensor, placements in [
            ("rows", torch.rand(7, 3), [Shard(0), Shard(0)]),
            ("grid", torch.rand(5, 3, 2).bfloat16(), [Shard(0), Shard(1)]),
            ("copies", torch.rand(3, 5).double(), [Replicate(), Shard(1)]),
            ("few", torch.rand(1), [Shard(0), Shard(0)]),
            ("zeros", torch.zeros(4), [Shard(0), Shard(0)]),
        ]:
            whole[name], model[name] = tensor, distribute_tensor(tensor, mesh, placements)
        tied = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 3))
        tied[2].weight = tied[0].weight
        for _ in ddpl.resume(net=model, tied=torch.nn.parallel.DistributedDataParallel(tied)).steps(1):
            pass
        if dist.get_rank() == 0:
            torch.save([whole, tied.state_dict()], "expected.pt")
        dist.destroy_process_group()
    """)
    desk.run(workers=4)
    for name, expected in zip(["net", "tied"], torch.load(desk.home / "expected.pt"), strict=True):
        torch.testing.assert_close(exported(desk, f"--name={name} run"), dict(expected), rtol=0, atol=0)
    assert "there is no `model`, only `net`, `tied`" in command(desk, "export run x", 2)
    path = desk.home / "run/checkpoints/step-1/rank-3.safetensors"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert "rank 3 has the wrong checksum" in command(desk, "export --name=net run x", 2)
    assert not [*desk.home.glob("x*")]


def test_a_checkpoint_of_the_first_format_can_be_exported(desk):
    shutil.copytree(ROOT / "tests/fixtures/resume-1", desk.home / "old/checkpoints")
    torch.testing.assert_close(exported(desk, "old"), load_weights(desk.home / "old"), rtol=0, atol=0)


def test_a_scripts_own_checkpoints_are_kept_branched_and_cleaned(desk):
    desk.write("""
        import os, ddpl
        checkpoints = ddpl.Checkpoints(os.environ.get("PLACE", ddpl.run_dir() / "saves"), suffix=".txt")
        newest = "FORGETS" not in os.environ and checkpoints.newest()
        first = int(newest.read_text()) if newest else 0
        for step in range(first + 1, 31):
            if ddpl.checkpoint_due(step):
                with checkpoints.write(step // int(os.environ.get("EPOCH", 1))) as path:
                    path.write_text(str(step))
                ddpl.checkpoint_done(step)
    """)
    assert "could not keep it under the name of step 2" in desk.run("--keep-every=4 main.py", 1, EPOCH="2")
    desk.run("--keep=1 --keep-every=7 main.py")
    assert [*kept(desk)] == [7, 14, 21, 28]
    (desk.home / "run").rename(desk.home / "parent")
    assert "started again with step 1" in desk.run("--from=parent@14 main.py", 1, FORGETS="1")
    desk.run("--from=parent@14 main.py")
    assert desk.events("run_ended")[-1]["steps"]["first"] == 15
    assert "shared with other runs" in command(desk, "clean parent --yes")
    assert ([*kept(desk, "parent")], [*kept(desk)]) == ([28], [14])

    shutil.rmtree(desk.home / "run")
    desk.run("--keep-every=7 main.py", PLACE="outside")
    assert "outside its run directory" in command(desk, "run --from=run main.py", 2)


@pytest.mark.parametrize("seed", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in range(1, 10))])
def test_kills_during_saves_and_pruning_spare_what_is_protected(desk, seed):
    desk.write(COUNTING + STEPS + END)
    dice = random.Random(seed)
    for count in range(1, 5):
        way = dice.choice(["--copy-every=1ms", "--direct-saves"])
        options = f"{way} --checkpoint-every=2ms --keep=1 --keep-every=10 --keep-best=distance"
        job = desk.start(f"{options} main.py", workers=2, STEPS="100000")
        desk.wait_until(
            "a save", lambda n=count: (desk.home / "run/claims" / str(n)).exists() and saves_in(desk, n)
        )
        time.sleep(dice.uniform(0, 0.5))
        desk.signal_all(job, signal.SIGKILL)
        job.wait()
        found = kept(desk)
        assert {*range(10, max(found), 10), *[18] * (max(found) >= 18)} <= found.keys()
        assert [exported(desk, f"run@{step}")["count"].item() for step in found] == [*found]


def saves_in(desk, run):
    with contextlib.suppress(FileNotFoundError):
        return [it for it in desk.events("saved") if it["run"] == run]


LIGHTNING = """
    import os, ddpl.lightning, lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.count = torch.nn.Parameter(torch.zeros(1))
        def training_step(self, batch):
            return -self.count.sum() * float(os.environ.get(f"AT_{self.global_step}", 1))
        def validation_step(self, batch):
            self.log("distance", abs(self.count.item() - 18), batch_size=1)
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), float(os.environ.get("RATE", 1)))
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)]
    model, saver, loader = Model(), ddpl.lightning.Callback(), torch.utils.data.DataLoader(range(6))
    options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(max_epochs=6, callbacks=[saver], **options)
    trainer.fit(model, loader, loader, ckpt_path=saver.newest())
    print("count", model.count.item())
"""


def test_lightning_keeps_diverges_and_branches_with_a_new_rate(desk):
    desk.write(LIGHTNING)
    output = desk.run("--keep=1 --keep-every=10 --keep-best=distance main.py", 1, AT_24="nan")
    assert "`count` is not finite at step 30" in output
    assert kept(desk) == {10: ["milestone"], 18: ["best"], 20: ["milestone", "last"]}
    assert torch.load(desk.home / "run/checkpoints/step-18.ckpt")["state_dict"]["count"].item() == 18
    (desk.home / "run").rename(desk.home / "parent")
    assert f"count {20 + 10 * 0.5 + 6 * 0.25}" in desk.run("--from=parent main.py", RATE="0.5")


def test_the_hugging_face_trainer_keeps_what_it_would_rotate_out_and_saves_no_nan(desk):
    saving = 'save_steps=3, save_total_limit=2, eval_strategy="steps", eval_steps=8, learning_rate=0.01'
    source = HUGGING_FACE.replace('save_strategy="no"', saving)
    source = source.replace("train_dataset=data", "train_dataset=data, eval_dataset=data[:4]")
    spoil = """
    class Spoiler(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            model.lm_head.weight.data[0] += float("nan" if state.global_step == 28 else 0)
    trainer.add_callback(Spoiler())
    trainer.train("""
    desk.write(source.replace("\n    trainer.train(", spoil))
    output = desk.run("--keep=1 --keep-every=10 --keep-best=eval_loss main.py", 1)
    assert "is not finite at step 30" in output
    best = min((it["eval_loss"], it["step"]) for it in desk.lines("metrics.jsonl") if "eval_loss" in it)[1]
    assert kept(desk).keys() == {10, 20, best}
    assert (desk.home / "run/out/_ddpl/step-10/model.safetensors").exists()
    assert not (desk.home / "run/out/checkpoint-30").exists()


def test_a_script_without_a_seed_draws_the_same_split_at_each_start_and_in_a_branch(desk):
    drawing = """
    import os, random, ddpl, numpy, torch
    print("split", random.random(), numpy.random.rand(), torch.rand(1).item())
    """
    resuming = """
    torch.distributed.init_process_group("gloo")
    for _ in ddpl.resume(model=torch.nn.Linear(1, 1)).steps(2):
        pass
    torch.distributed.destroy_process_group()
    """

    def splits(line="main.py"):
        return [it.split() for it in sorted(re.findall(r"split (.*)", desk.run(line, workers=2)))]

    desk.write(drawing)
    unsaved = splits()
    desk.write(drawing + resuming)
    first = splits()
    assert len({number for split in unsaved + first for number in split}) == 12
    assert splits() == first
    (desk.home / "run").rename(desk.home / "parent")
    assert splits("--from=parent main.py") == first
