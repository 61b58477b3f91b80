"""`ddpl verify` passes a sound script, and names what an unsound one forgot."""

import os

import pytest

SOUND = """
    import os, time, ddpl, numpy, torch
    from torch import nn

    torch.manual_seed(0)
    noise = numpy.random.default_rng(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    decay = torch.optim.lr_scheduler.StepLR(optimizer, 30)
    loader = torch.utils.data.DataLoader(torch.randn(4000, 4), 4, shuffle=True)
    run = ddpl.resume(model=model, optimizer=optimizer)
    for epoch in run.epochs(90):
        ddpl.log(run.step, epoch=epoch)
        for index, batch in enumerate(run.batches(loader)):
            loss = model(batch + noise.normal()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            average.update_parameters(model)
            ddpl.log(run.step, loss=loss, step_time=time.time(), memory=epoch)
        assert index + 1 == len(loader)
        decay.step()
        os.makedirs("out", exist_ok=True)
        torch.save({"weights": model.state_dict(), "epoch": epoch}, "out/last.pt")
        print(epoch, file=open("history", "a"), flush=True)
"""
BY_HAND = """
    import os, sys, ddpl
    checkpoints = ddpl.Checkpoints("mine", suffix="." + os.environ["RANK"])
    start, total = map(int, path.read_text().split()) if (path := checkpoints.newest()) else (0, 0)
    for step in range(start + 1, int(sys.argv[2])):
        total += step
        ddpl.log(step, total=total)
        if ddpl.checkpoint_due(step):
            with checkpoints.write(step) as path:
                path.write_text(f"{step} {total}")
            ddpl.checkpoint_done(step)
"""


def verify(desk, source, code, line="main.py"):
    desk.write(source)
    before = sorted(desk.home.rglob("*"))
    output = desk.finish(desk.spawn(desk.ddpl, "verify", *line.split()), code)
    assert sorted(desk.home.rglob("*")) == before
    return output


def test_a_sound_script_passes_without_a_seed_and_no_run_directory_is_touched(desk):
    desk.write("precious", "run/model.pt")
    desk.write("earlier", "history")
    output = verify(desk, SOUND.replace("    torch.manual_seed(0)\n", ""), 0, "--run-dir run main.py")
    assert "stopped at steps 16 and 24 matches two unbroken ones up to step 30" in output
    assert "`model`, `optimizer`; the variables; the random generators; the batches;" in output
    assert "the logged `loss`, `memory`, `epoch`; the file " in output
    assert "the file out/last.pt" in output
    assert "Not compared, since two unbroken runs differ in them: the logged value `step_time`." in output
    assert (desk.home / "history").read_text() == "earlier"
    assert os.listdir(desk.home / "run") == ["model.pt"]


@pytest.mark.parametrize(
    ("old", "new", "findings"),
    [
        (
            "    for epoch in",
            "    run.ignore('noise')\n    for epoch in",
            ["first differs in `loss` at step 17"],
        ),
        (
            "memory=epoch",
            "memory=os.environ.setdefault('FIRST', str(run.step))",
            ["the logged value `memory`"],
        ),
        ("    run = ", "    open('history', 'w').close()\n    run = ", ["first differs in the file history"]),
        (
            "default_rng(0)",
            "default_rng()",
            ["not deterministic", "`noise`", "at step 1,", "that noise"],
        ),
    ],
    ids=["a variable", "whatever its name", "a file", "not deterministic"],
)
def test_the_cause_is_named(desk, old, new, findings):
    output = verify(desk, SOUND.replace(old, new), 1)
    assert [finding for finding in findings if finding not in output] == [], output


def test_a_script_that_saves_by_itself_is_compared_by_what_it_logs(desk):
    desk.write("5 999", "mine/step-5.0")
    line = "--steps 10 --nproc-per-node=2 main.py --steps 100"
    assert "up to step 10.\nCompared: the logged `total`." in verify(desk, BY_HAND, 0, line)
    forgetful = BY_HAND.replace("{step} {total}", "{step} 0")
    assert "first differs in the logged value `total` at step 7" in verify(desk, forgetful, 1, line)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("print('no steps')", "reported 0 step(s)"),
        ("1 / 0", "ZeroDivisionError"),
        ("import ddpl; ddpl.begin(500)", "a checkpoint of its own, which ddpl verify must not touch"),
        (BY_HAND.replace("ddpl.log(step, total=total)", ""), "nothing to compare"),
    ],
)
def test_a_script_that_cannot_be_judged_does_not_pass(desk, source, complaint):
    assert complaint in verify(desk, source, 1, "main.py - 100")


def test_a_script_that_hangs_meets_the_deadline_and_leaves_nothing(desk):
    source = "import ddpl, time; open('half', 'w').close(); time.sleep(100)"
    assert "took longer than --timeout, 2 s" in verify(desk, source, 1, "--timeout 2s main.py")


def test_what_a_script_removes_or_renames_is_put_back(desk):
    for name in ["out/best.pt", "exp/notes", "log"]:
        desk.write(name, name)
    source = """
        import ddpl, os, shutil
        shutil.rmtree("out"), os.makedirs("out"), os.rename("exp", "exp.bak")
        open("log", "a").write("more"), open("log", "w").close()
    """
    verify(desk, source, 1)
    assert all((desk.home / name).read_text() == name for name in ["out/best.pt", "exp/notes", "log"])


def test_files_of_torch_save_are_compared_by_their_numbers(tmp_path):
    import torch
    from ddpl._file_digest import digest_of

    def digest(value):
        torch.save(value, tmp_path / "file.pt")
        return digest_of(tmp_path / "file.pt")

    betas, model = (0.9, 0.95), torch.nn.LSTM(2, 2)
    model.itself = [model, {torch.float16: {1}}]
    first = digest({"a": betas, "b": betas, "model": model})
    assert digest({"model": model, "b": betas, "a": (*betas,)[:1] + betas[1:]}) == first
    assert digest({"a": betas, "b": betas[::-1], "model": model}) != first
    model.bias_hh_l0.data += 1
    assert digest({"a": betas, "b": betas, "model": model}) != first
