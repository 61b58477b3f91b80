"""What the user has changed takes effect, and optimisers are loaded whole and in place."""

import sys
import types
from collections import UserList

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler


def rates(rate, schedule=lambda optimizer: None, by_hand=lambda group, step: None, steps=6, **options):
    def script(resume):
        model, seen = nn.Linear(1, 1), []
        optimizer = torch.optim.AdamW(model.parameters(), rate, **options)
        scheduler, group = schedule(optimizer), optimizer.param_groups[0]
        for step in resume(model=model, optimizer=optimizer, scheduler=scheduler).steps(steps):
            by_hand(group, step)
            model(torch.ones(1)).backward()
            optimizer.step()
            seen.append([float(group["lr"]), group["weight_decay"], group["betas"][0]])
            if scheduler:
                scheduler.step()
        return seen

    return script


def test_a_new_rate_and_other_options_are_used_and_stay_so(start, capsys):
    start(rates(0.1), 2)
    changed = rates(0.5, weight_decay=0.2, betas=(0.8, 0.9))
    start(changed, 4)
    assert "`optimizer.param_groups.0.lr` has been changed from 0.1 to 0.5" in capsys.readouterr().err
    assert start(changed) == [[0.1, 0.01, 0.9]] * 2 + [[0.5, 0.2, 0.8]] * 4
    assert "has been changed" not in capsys.readouterr().err


SCHEDULES = {
    "one cycle": lambda it, steps: lr_scheduler.OneCycleLR(it, it.defaults["lr"], steps),
    "milestones": lambda it, steps: lr_scheduler.MultiStepLR(it, [steps // 3]),
    "in sequence": lambda it, steps: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it, total_iters=2), lr_scheduler.CosineAnnealingLR(it, steps)], [2]
    ),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize(("rate", "steps"), [(0.1, 12), (0.3, 6)], ids=["longer", "higher"])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_new_schedule_is_stepped_to_where_the_old_one_was(start, kind, rate, steps):
    start(rates(0.1, lambda it: SCHEDULES[kind](it, 6)), 3)
    changed = rates(rate, lambda it: SCHEDULES[kind](it, steps), steps=steps)
    start(changed, 5)
    assert start(changed)[3:] == start(changed, directory="unbroken")[3:]


def test_a_rate_that_both_have_changed_stops_the_script_unless_it_is_set_anew(start):
    def halve(group, step):
        group["lr"] /= 2

    start(rates(0.4, by_hand=halve), 2)
    with pytest.raises(ValueError, match=r"to 0\.1, and the script now sets it to 0\.8"):
        start(rates(0.8, by_hand=halve))
    assert start(rates(0.8, by_hand=lambda group, step: group.update(lr=0.8 / step)))[4][0] == 0.2


def test_a_variable_is_the_users_unless_training_has_changed_it(start, monkeypatch):
    def script(resume):
        size, total = int(sys.argv[1]), int(sys.argv[1])
        for _ in resume().steps(4):
            total += size
        return total

    monkeypatch.setattr(sys, "argv", ["main.py", "1"])
    start(script, 2)
    sys.argv[1] = "100"
    assert start(script) == 203


def test_what_the_script_holds_of_an_optimiser_stays_its_own(same_with_stops):
    def script(resume):
        model, rate = nn.Linear(2, 1), torch.tensor(0.1)
        optimizer = torch.optim.Adam(model.parameters(), rate, UserList([0.9, 0.99]), foreach=False)
        model(torch.ones(2)).backward()
        optimizer.step()
        moment = optimizer.state[model.bias]["exp_avg"]
        for _ in resume(model=model, optimizer=optimizer).steps(5):
            rate.mul_(0.5)
            model(torch.randn(2)).backward()
            optimizer.step()
        assert moment is optimizer.state[model.bias]["exp_avg"]
        return model.state_dict()

    same_with_stops(script, [2])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_state_that_is_wider_sparse_or_of_another_shape(same_with_stops):
    class WithMasters(torch.optim.SGD):
        def step(self):
            for it in self.param_groups[0]["params"]:
                it.data.copy_(self.state[it].setdefault("master", it.data.double()).sub_(it.grad, alpha=1e-3))

    def script(resume):
        model = nn.ModuleList([nn.Linear(2, 1).bfloat16(), nn.Embedding(9, 2, sparse=True)])
        model.register_buffer("graph", torch.eye(2).to_sparse_csr())
        model.register_buffer("seen", torch.zeros(0))
        dense, sparse = (
            WithMasters(model[0].parameters(), 1),
            torch.optim.SGD(model[1].parameters(), 0.1, 0.9),
        )
        for _ in resume(model=model, dense=dense, sparse=sparse).steps(6):
            model.zero_grad()
            model[0](model[1](rows := torch.randint(9, (2,))).bfloat16()).sum().backward()
            model.seen = torch.cat([model.seen, model.graph.to_dense() @ rows.float()])
            dense.step(), sparse.step()
        return [*model.parameters()], model.seen, dense.state[model[0].bias]["master"]

    same_with_stops(script, [2, 4])


def test_what_only_its_library_can_save_is_refused_by_name_in_the_first_steps(start, monkeypatch):
    class Packed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            return NotImplemented

    def script(resume):
        optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))], 0.1)
        for step in resume(optimizer=optimizer).steps(9):
            assert step == 0
            optimizer.step()
            optimizer.state[weight]["moment"] = torch.Tensor._make_wrapper_subclass(Packed, [1])

    with pytest.raises(TypeError, match=r"`optimizer\.state\.0\.moment`, a .*Packed"):
        start(script)
    # A stand-in, since DeepSpeed is not among the tests' packages.
    module = types.SimpleNamespace(DeepSpeedEngine=type("DeepSpeedEngine", (nn.Module,), {}))
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", module)
    engine = module.DeepSpeedEngine()
    with pytest.raises(TypeError, match="`engine`, since DeepSpeed"):
        start(lambda resume: resume(model=nn.Linear(1, 1)))
    del engine
