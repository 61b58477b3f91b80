"""`ddpl adopt` changes the loops that train, and nothing else."""

import contextlib
import difflib
import json
import os
import runpy
import subprocess
import textwrap

import pytest
import torch

SETUP = """\
import itertools
import torch
import tqdm
from tqdm import trange

model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
head, criterion = model[2], torch.nn.MSELoss()
opt = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.arange(40.0).view(20, 2), 2, shuffle=True)
def update(x=torch.ones(2)):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
def logged(items, name):
    yield from items
"""
RESUME = "run = ddpl.resume(model=model, opt=opt)"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Watches a script in this process."""
    from ddpl._adopt import watcher
    from torch.optim import optimizer

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "_exit", lambda code: exit(code))
    monkeypatch.setattr(watcher.channel, "has_joined", False)
    monkeypatch.setattr(optimizer.Optimizer, "__init__", optimizer.Optimizer.__init__)
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)
    hooks = {*optimizer._global_optimizer_post_hooks}

    def watch(loops):
        (tmp_path / "main.py").write_text(SETUP + textwrap.dedent(loops))
        watcher.watch(tmp_path / "plan.json")
        with contextlib.suppress(SystemExit):
            runpy.run_path(str(tmp_path / "main.py"), run_name="__main__")
        return json.loads((tmp_path / "plan.json").read_text())

    yield watch
    for key in optimizer._global_optimizer_post_hooks.keys() - hooks:
        del optimizer._global_optimizer_post_hooks[key]


def new_lines(loops, patch):
    [text] = (it.encode("latin-1").decode() for it in patch.values())
    compile(text, "main.py", "exec")
    changes = difflib.ndiff((SETUP + textwrap.dedent(loops)).splitlines(), text.splitlines())
    lines = [line[2:].strip() for line in changes if line.startswith("+")]
    assert lines[0] == "import ddpl"
    return lines[1:]


CASES = {
    "from 1, with a logger": (
        """
        for epoch in range(1, 3 + 1):  # a remark
            for i, x in enumerate(logged(loader, "é"), 1):
                update(x)
            for x in loader:
                model(x)
        """,
        [
            RESUME,
            "for epoch in run.epochs(1, 3 + 1):  # a remark",
            'for i, x in enumerate(logged(run.batches(loader), "é"), 1):',
        ],
    ),
    "a bar in a variable": (
        """
        for epoch in trange(3, desc="all"):
            bar = tqdm.tqdm(enumerate(loader), total=len(loader))
            for i, x in bar:
                update(x)
        """,
        [
            "from tqdm.std import tqdm as progress_bar",
            RESUME,
            'for epoch in progress_bar(run.epochs(3), desc="all"):',
            "bar = tqdm.tqdm(enumerate(run.batches(loader)), total=len(loader))",
        ],
    ),
    "zip": (
        """
        for epoch in itertools.count(1):
            for i, (x, y) in enumerate(zip(loader, loader)):
                update(x)
        """,
        [
            RESUME,
            "for epoch in run.epochs(1, None):",
            "for i, (x, y) in enumerate(run.batches(zip(loader, loader))):",
        ],
    ),
    "while": (
        """
        step = 0
        while step < 20 and model:  # a remark
            step += 1
            update()
        """,
        [RESUME, "for _ in run.steps():  # a remark", "if not (step < 20 and model):", "break"],
    ),
    "while around a function": (
        """
        def run(data):
            for x in data:
                update(x)
        while True:
            run(loader)
        """,
        ["for x in ddpl.batches(data):", f"ddpl_{RESUME}", "for _ in ddpl_run.epochs():"],
    ),
    "a critic's loop": (
        """
        for step in range(5, 50):
            for _ in range(3):
                update()
            update()
        """,
        [RESUME, "for step in run.steps(5, 50):"],
    ),
    "by indices": (
        """
        for epoch in range(9):
            for at in range(0, 20, 4):
                for each in [opt]:
                    each.step()
        """,
        [RESUME, "for epoch in run.epochs(9):", "for at in run.batches(range(0, 20, 4)):"],
    ),
    "without an optimiser": (
        """
        del opt
        for step in range(50):
            model(torch.ones(2)).sum().backward()
            head.bias.data -= head.bias.grad
        """,
        ["run = ddpl.resume(model=model)", "for step in run.steps(50):"],
    ),
    "folds, in a class": (
        """
        class Trainer:
            def __init__(self):
                self.net = torch.nn.Linear(2, 1)
                self.sgd = torch.optim.SGD(self.net.parameters(), 0.1)
                self.decay = torch.optim.lr_scheduler.StepLR(self.sgd, 1)
            def fit(self):
                for epoch in range(2):
                    later = torch.optim.lr_scheduler.StepLR(self.sgd, 2)
                    for x in loader:
                        self.sgd.step()
        del model, head, opt
        for fold in range(3):
            Trainer().fit()
        """,
        [
            "run = ddpl.resume(net=self.net, sgd=self.sgd, decay=self.decay)",
            "for epoch in run.epochs(2):",
            "for x in run.batches(loader):",
        ],
    ),
}


@pytest.mark.parametrize(("loops", "expected"), CASES.values(), ids=CASES)
def test_the_lines_that_change(plan, loops, expected):
    assert new_lines(loops, plan(loops)["patches"][0]) == expected


def test_a_wrapper_goes_inside_in_the_second_try(plan):
    loops = CASES["from 1, with a logger"][0]
    assert "enumerate(run.batches(logged(loader," in new_lines(loops, plan(loops)["patches"][1])[-1]


@pytest.mark.parametrize(
    ("loops", "refusal"),
    [
        ("for rate in [1, 2]:\n for x in loader: update(x)", "main.py:16: this loop over the epochs is no"),
        ("for a in range(2):\n for b in range(2):\n  for x in loader: update(x)", "main.py:17: this loop is"),
        ("while opt:\n update()\nelse: pass", "main.py:16: this `while` has an `else`\n    while opt:"),
        ("[*map(update, loader)]", "main.py:13: this line trains, but in no loop"),
    ],
)
def test_a_line_that_is_not_understood_is_named(plan, loops, refusal):
    assert refusal in plan(loops)["refusal"]


def test_a_later_phase_is_named(plan):
    loops = "for step in range(50):\n update()\nfor x in loader:\n model(x).sum().backward()"
    assert plan(loops)["not_seen"] == ["main.py:19"]


MAIN = (
    "\ufeff"
    + SETUP.replace("import tqdm\n", "import tqdm, tools.engine\n")
    + "open('log', 'w').close()\nfor epoch in range(1, 4):\n\ttools.engine.train(loader, update) # é"
).replace("\n", "\r\n")
ENGINE = "def train(loader, update):\n  for i, x in enumerate(loader):\n    update(x / (1 + i))\n"


def files_in(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and ".git" not in path.parts
    }


@pytest.mark.parametrize("way", ["git apply", pytest.param("--write", marks=pytest.mark.slow)])
def test_a_script_in_two_files_is_patched_and_verified(desk, way):
    subprocess.run(["git", "init", "-q"], cwd=desk.home, check=True)
    project = desk.home / "my project"
    (project / "tools").mkdir(parents=True)
    for name, text in [("main.py", MAIN), ("tools/engine.py", ENGINE), ("log", "precious")]:
        (project / name).write_bytes(text.encode())
    expected = files_in(project)
    options = {"cwd": project, "env": desk.env | {"PYTHONDONTWRITEBYTECODE": "1"}, "capture_output": True}
    done = subprocess.run(
        [desk.ddpl, "adopt", *["--write"] * (way == "--write"), "main.py"], timeout=600, **options
    )
    assert done.returncode == 0, done.stderr.decode()
    assert b"resumes exactly" in done.stderr
    if way == "git apply":
        assert files_in(project) == expected
        subprocess.run(["git", "apply"], input=done.stdout, check=True, **options)
    main = MAIN.replace("trange\r\n", "trange\r\nimport ddpl\r\n")
    main = main.replace("for epoch in range", f"{RESUME}\r\nfor epoch in run.epochs")
    engine = "import ddpl\n" + ENGINE.replace("enumerate(loader)", "enumerate(ddpl.batches(loader))")
    expected |= {project / "main.py": main.encode(), project / "tools/engine.py": engine.encode()}
    assert files_in(project) == expected


@pytest.mark.slow
def test_a_patch_that_fails_is_not_written(desk):
    source = (
        SETUP
        + "import os\nfor step in range(50):\n update(torch.ones(2) * int(os.environ['DDPL_RUN_NUMBER']))"
    )
    desk.write(source)
    output = desk.finish(desk.spawn(desk.ddpl, "adopt", "--write", "main.py"), 1)
    assert "does not resume exactly" in output
    assert (desk.home / "main.py").read_text() == source


def test_a_script_that_does_not_train_is_left_alone(desk):
    desk.write("print('nothing')")
    assert "PyTorch trained nothing" in desk.finish(desk.spawn(desk.ddpl, "adopt", "main.py"), 1)
