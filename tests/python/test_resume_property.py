"""Seeded scripts keep state in random places, and are stopped at random steps."""

import importlib.util
import random
import sys
import textwrap

import pytest
from ddpl._resume import outermost
from restarts import same

PRELUDE = """
import collections, copy, itertools, random, types, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader

class Box:
    def __init__(self, value):
        self.value = value

def endless(items):
    while True:
        yield from items

def counter():
    total = 0.0
    def add(x):
        nonlocal total
        total += x
        return total
    return add

def scaling(by):
    return lambda module, inputs, output: output * by

def passed_on(items):
    count = 0
    for item in items:
        count += 1
        yield item + count

def ahead(items):
    held = []
    for item in items:
        held.append(item)
        if len(held) > 1:
            yield held.pop(0)
    yield from held
"""
# How one is made, how the number x changes it, and a number that it gives. V is where it is kept.
KINDS = [
    ("0.5", "V = V * 0.9 + x", "V"),
    ("None", "V = x if V is None or x < V else V", "(V or 0)"),
    ("False", "V = not V", "V"),
    ("''", "V += 'ab'[x > 0.5]", "V.count('a')"),
    ("[]", "V.append(x)", "sum(V)"),
    ("[3, 1, 2]", "random.shuffle(V)", "V[0]"),
    ("(0.0, [1.0])", "V = (V[1][0], [V[0] + x])", "V[0]"),
    ("{'a': 1.0}", "V.pop('a') if 'a' in V else V.update(a=x)", "V.get('a', 7)"),
    ("set()", "V.add(int(x * 50))", "len(V)"),
    ("collections.deque(maxlen=2)", "V.append(x)", "sum(V)"),
    ("collections.Counter()", "V[int(x * 9)] += 1", "sum(V.values())"),
    ("Box(1.0)", "V.value += x", "V.value"),
    ("Box(None)", "V = Box(V if V.value is None else None)", "(V.value is None)"),
    ("torch.zeros(2)", "V += x", "V.sum().item()"),
    ("torch.ones(2)", "V.data.mul_(0.5).add_(x)", "V.sum().item()"),
    ("torch.zeros(1)", "V = torch.cat([V, torch.tensor([x])])", "V.mean().item()"),
    ("np.zeros(3)", "V[int(x * 99) % 3] += x", "float(V.max())"),
    ("nn.BatchNorm1d(1)", "V(torch.tensor([[x], [0.0]]))", "V.running_mean.item()"),
    ("copy.deepcopy(model)", "V = copy.deepcopy(model)", "V[0].bias.sum().item()"),
    ("random.Random(1)", "V.random()", "V.random()"),
    ("np.random.default_rng(1)", "V.random()", "V.random()"),
    ("torch.Generator().manual_seed(1)", "torch.rand((), generator=V)", "torch.rand((), generator=V).item()"),
    ("counter()", "V(x)", "V(0)"),
    ("(lambda: 1.0)", "V = (lambda y: lambda: y)(x + V() / 2)", "V()"),
    ("iter([])", "V = iter([x * it for it in range(99)])", "next(V, 0)"),
    ("[[0.0] for _ in range(5001)]", "V[-1][0] += x", "V[-1][0]"),
    ("[]", "V.pop().remove() if V else V.append(model.register_forward_hook(scaling(x)))", "len(V)"),
    ("itertools.count()", "next(V)", "next(V)"),
    ("endless(loader)", "next(V)", "next(V).sum().item()"),
    ("run.cycle(loader)", "next(V)", "next(V).sum().item()"),
]
PLACES = ["v{}", "g{}", "box.v{}", "table[{}]", "space.v{}", "model[1].v{}", "box.value[0]['v{}']", "Box.v{}"]
LOOPS = ["run.batches(loader)", "run.steps(4)", "run.batches(model[0].bias.detach().repeat(2)[:4])"]
AROUND = ["{}", "{}", "passed_on({})", "ahead({})", "map(abs, {})"]


def generate(chance):
    early, late, top, body, bottom, reads = [], [], [], [], [], []
    for number in range(chance.randint(1, 6)):
        make, change, read = chance.choice(KINDS)
        place = chance.choice(PLACES[:-1] if "counter()" in make or "lambda" in make else PLACES)
        # A model's copy of itself would hold its own iterators.
        place = (PLACES[0] if "model[1]" in place and not make[0].isdigit() else place).format(number)
        chance.choice([late] if "run." in make else [early, late]).append(f"{place} = {make}")
        is_iterator = "next" in change + read or "counter()" in make or "lambda" in make
        if not is_iterator and chance.random() < 0.2:
            top.append(f"{place} = {make}")
        when = chance.choice(["", "", "if run.step % 3 == 1: ", "if epoch == 1: "])
        chance.choice([body, body, top, bottom]).append(when + change.replace("V", place))
        reads.append(read.replace("V", place))
    loop = chance.choice(AROUND).format(chance.choice(LOOPS))
    period = chance.choice([1, 1, 2])
    step = [
        "x = torch.rand(()).item()",
        *body,
        f"notes.append(float({' + '.join(reads)}) + index)",
        "model(torch.ones(2) * item * np.tanh(notes[-1])).square().mean().backward()",
        f"if index % {period} == {period - 1}: optimizer.step(); optimizer.zero_grad()",
    ]
    epoch = ["x = 0.25", *top, f"for index, item in enumerate({loop}):", *indented(step), *bottom]
    names = f"global {', '.join(f'g{it}' for it in range(6))}"
    outer = f"nonlocal {', '.join(f'v{it}' for it in range(6))}"
    ending = chance.choice(["", "", "if epoch == 1: break", "if epoch == 1: return notes[-1]"])
    if chance.random() < 0.5:
        late += ["def train(epoch):", *indented([names, outer, *epoch])]
        epoch = ["train(epoch)"]
    passed = ", ".join(f"{it}={it}" for it in ["model", "optimizer"] if chance.random() < 0.7)
    lines = [
        names,
        "v0 = v1 = v2 = v3 = v4 = v5 = None",
        "model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.2), nn.Linear(3, 1))",
        "optimizer = torch.optim.Adam(model.parameters(), 0.01)",
        "loader = DataLoader(torch.randn(8, 2), 2, True)",
        "box, table, space, notes = Box([{}]), {}, types.SimpleNamespace(), []",
        *early,
        f"run = resume({passed})",
        *late,
        "def fit():",
        *indented([names, outer, "for epoch in run.epochs(3):", *indented([*epoch, ending]), "return 7.0"]),
        f"for _ in range({chance.choice([1, 1, 2, 3])}):",
        "    notes.append(fit())",
        "return notes, model.state_dict(), torch.rand(1)",
    ]
    return "\n".join([PRELUDE, "def script(resume):", *indented(lines)])


def indented(lines):
    return [textwrap.indent(it, "    ") for it in lines]


SEEDS = [pytest.param(it, marks=[pytest.mark.slow] * (it >= 30)) for it in range(500)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_script_ends_as_an_unbroken_run_does(start, tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    (path := tmp_path / "generated.py").write_text(generate(chance))

    def run(*arguments, **options):
        spec = importlib.util.spec_from_file_location("generated", path)
        monkeypatch.setitem(sys.modules, "generated", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return start(module.script, *arguments, **options)

    unbroken = run(directory="unbroken")
    stops = sorted(chance.sample(range(1, len(unbroken[0])), 3))

    def check(directory, loops_kept):
        monkeypatch.setattr(outermost, "MOST_LOOPS_KEPT", loops_kept)
        for stop in stops:
            run(stop, directory=directory)
        assert same(run(directory=directory), unbroken), path

    real_limit = outermost.MOST_LOOPS_KEPT
    try:
        check("low limit", seed % 3)
    except RuntimeError as error:
        # Past the limit, an iterator that an earlier loop has made may be refused. Within it, none is.
        if "which ddpl could not save" not in str(error):
            raise
        check("real limit", real_limit)
