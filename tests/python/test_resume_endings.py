"""Every ending of a loop saves, and the code between loops spoils no result."""

import os
import subprocess
import sys

import pytest
import torch
from ddpl._resume import outermost
from restarts import same
from torch import nn
from tqdm import tqdm

SCRIPT = """
    import signal, sys, ddpl, torch
    from tqdm import tqdm

    def train(run):
        global total
        for epoch in tqdm(run.epochs(5)):
            for index, _ in enumerate(run.steps(3)):
                total += 1
                open("steps", "a").write("x")
                if total == 5:
                    INNER
            if total >= 5:
                OUTER
        print("below the loop")

    total = 0
    train(ddpl.resume())
    print("total", total)
"""


@pytest.mark.parametrize(
    ("inner", "outer", "steps"),
    [
        ("pass", "break", 6),
        ("return", "pass", 5),
        ("sys.exit(0)", "pass", 5),
        ("pass", "raise SystemExit", 6),
    ],
)
def test_a_script_that_has_left_its_loop_has_saved_and_takes_no_further_step(desk, inner, outer, steps):
    desk.write(SCRIPT.replace("INNER", inner).replace("OUTER", outer))
    outputs = desk.run(), desk.run()
    assert os.listdir(desk.home / "run/checkpoints") == [f"step-{steps}"]
    assert (desk.home / "steps").read_text() == "x" * steps
    assert [f"total {steps}" in it for it in outputs] == ["xit" not in inner + outer] * 2
    assert ["below the loop" in it for it in outputs] == [outer == "break"] * 2


@pytest.mark.parametrize(
    ("inner", "code"),
    [
        ("1 / 0", 1),
        ("sys.exit(3)", 1),
        ("signal.signal(1, lambda *_: sys.exit(0)); signal.raise_signal(1)", 0),
    ],
)
def test_an_error_or_an_exit_from_a_handler_is_no_ending(desk, inner, code):
    desk.write(SCRIPT.replace("INNER", inner).replace("OUTER", "pass"))
    desk.run(code=code)
    assert not [*desk.home.glob("run/checkpoints/*")]


def by_return(run, seen):
    for epoch in run.epochs(3):
        seen.append(epoch)
        for index, batch in enumerate(tqdm(run.batches([5, 6, 7]))):
            for part in range(2):
                seen.append(batch + index)
                if len(seen) == 11:
                    return seen[-1] + part + epoch
    return -1


def by_return_below_the_inner_loop(run, seen):
    for epoch in run.epochs(3):
        seen += run.steps(3)
        if epoch == 1:
            return len(seen)
    seen.clear()


def by_return_inside_with(run, seen):
    def summary():
        seen.append(torch.rand(()).item())
        return seen

    for epoch in run.epochs(3):
        for step in run.steps(3):
            seen.append(step)
        with torch.no_grad(), tqdm(total=1):
            if epoch == 1:
                return summary()
    return None


def by_break(run, seen):
    for first, second in run.batches([(1, 2), (3, 4), (5, 6)]):
        seen.append(first)
        if second == 4:
            break
    else:
        seen.clear()
    return second


@pytest.mark.parametrize(
    "train", [by_return, by_return_below_the_inner_loop, by_return_inside_with, by_break]
)
def test_a_replay_leaves_a_loop_as_the_script_had_left_it(start, train):
    def script(resume):
        run, seen, later = resume(), [], []
        result = train(run, seen)
        for step in run.steps(20):
            later.append(step)
        return result, seen, later, train(run, [])

    unbroken = start(script, directory="unbroken")
    assert start(script, 12) is None
    assert start(script) == start(script) == unbroken


def test_a_loop_that_could_not_hear_of_its_break_is_refused(start):
    def script(resume):
        bar = tqdm(enumerate(resume().steps(3)))
        for _ in bar:
            break

    with pytest.raises(RuntimeError, match=r"test_resume_endings.py:\d+ .* `bar` keeps it open"):
        start(script)


def test_with_other_arguments_a_loop_that_was_left_goes_on(start, monkeypatch):
    def script(resume):
        seen = []
        for step in tqdm(resume().steps()):
            seen.append(step)
            try:
                1 / (int(sys.argv[1]) - step)
            except ZeroDivisionError:
                break
        return seen

    monkeypatch.setattr(sys, "argv", ["main.py", "2"])
    assert start(script) == start(script) == [0, 1, 2]
    sys.argv[1] = "4"
    assert start(script) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("most_kept", [10, 1], ids=["each loop's end is kept", "too many loops"])
def test_the_code_between_loops_leaves_the_results_of_an_unbroken_run(
    start, tmp_path, monkeypatch, most_kept
):
    monkeypatch.setattr(outermost, "MOST_LOOPS_KEPT", most_kept)
    # Files count as an earlier run's by their age.
    monkeypatch.setattr("ddpl._written_files._STARTED", float("inf"))

    def script(resume):
        model, scores, best, out = (
            nn.Linear(1, 1),
            [],
            0.0,
            tmp_path / f"out-{os.environ['DDPL_RUN_DIR'][-3:]}",
        )
        out.mkdir(exist_ok=True)
        run = resume(model=model)
        for fold in range(5):
            for _ in run.steps(3):
                model.bias.data += torch.randn(())
            scores.append(model.bias.item())
            best = max(best, -model.bias.item())
            torch.save(model.state_dict(), out / f"{fold}.pt")
            with open(out / "scores", "a") as file:
                print(scores[-1], file=file)
        written = [float(it) for it in (out / "scores").read_text().split()]
        return scores, best, written, [torch.load(out / f"{fold}.pt") for fold in range(5)]

    for stop in [2, 4, 11, 13]:
        assert start(script, stop) is None
    assert same(start(script), start(script, directory="unbroken"))


@pytest.mark.parametrize("other_job", ["", "another job's line\n"])
def test_a_replay_takes_back_what_it_writes_but_no_line_of_another_job(
    start, tmp_path, monkeypatch, other_job
):
    monkeypatch.setattr("ddpl._written_files._STARTED", float("inf"))
    table = tmp_path / "table"

    def script(resume):
        model = nn.Linear(1, 1, False)
        model.weight.data.zero_()
        run = resume(model=model)
        for _ in run.epochs(1):
            with table.open("a") as file:
                print(model.weight.item(), file=file)
            subprocess.run(
                ["tee", "-a", table], input=other_job * int(model.weight.item() > 0), text=True, check=True
            )
            for _ in run.steps(3):
                model.weight.data += 1

    start(script, 2), start(script)
    assert table.read_text() == (f"0.0\n2.0\n{other_job}" if other_job else "0.0\n")


def test_each_call_has_its_own_models_and_steps(same_with_stops, start):
    def script(resume):
        results = []
        for width in [1, 2, 3]:
            model = nn.Linear(width, 1)
            optimizer = torch.optim.Adam(model.parameters())
            run = resume(model=model, optimizer=optimizer)
            for _ in run.epochs(2):
                for batch in run.batches(torch.randn(2, width)):
                    model(batch).backward()
                    optimizer.step()
            results.append([run.step, model.state_dict()])
        return results

    unbroken = same_with_stops(script, [1, 4, 5, 7, 9, 11])
    assert [step for step, _ in unbroken] == [4, 4, 4]
    assert same(start(script), unbroken)


def test_a_script_that_never_gets_back_to_its_checkpoint_fails(desk):
    desk.write("""
        import os, ddpl
        run = ddpl.resume()
        for _ in range(int(os.environ["LOOPS"])):
            [*run.steps(2)]
    """)
    desk.run(LOOPS="3")
    assert "has ended before the loop in which" in desk.run(code=1, LOOPS="1")
