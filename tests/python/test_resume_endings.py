"""Every ending of a loop saves, and the code between loops spoils no result."""

import os
import sys

import pytest
import torch
from ddpl._resume import loops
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
    monkeypatch.setattr(loops, "MOST_LOOPS_KEPT", most_kept)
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
