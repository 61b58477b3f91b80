"""Functions and hooks that training has made come back. A script that reads what cannot, stops."""

import contextlib
import csv
import functools
import hashlib
import io
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from restarts import learn, setting, weights
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils
from torch.utils.data import DataLoader, Dataset

STOPS = [2, 4, 5, 7, 11]


def test_closures_keep_their_cells_and_share_those_that_they_shared(same_with_stops, capsys):
    def counter(step):
        total = 0

        def add(*, times=1):
            nonlocal total
            total += step * times

        return add, lambda: total

    def script(resume):
        run, seen, scale, (add, read) = resume(), [], 1, counter(1)
        scaled, later = None, seen.__len__
        for epoch in run.epochs(3):
            for step in run.steps(4):
                scale += step
                add()
                seen.append([read(), scaled() if scaled else 0, later()])
            add, read = counter(epoch + 2)
            scaled, later = (lambda: scale * 2), functools.partial(max, epoch, read.__call__())  # noqa: B023
            add = functools.partial(add, times=3)
        return seen

    same_with_stops(script, STOPS)
    assert "cannot be" not in capsys.readouterr().err


class Noise:
    def __init__(self):
        self.calls = 0

    def add(self, module, inputs, output):
        self.calls += 1
        return output + 1 / self.calls


def test_hooks_that_come_and_go(same_with_stops, capsys):
    def script(resume):
        model, optimizer, loader = setting()
        first, masked = model[2].register_forward_pre_hook(lambda _, inputs: inputs[0] * 2), None
        run = resume(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            each_epoch = model[0].register_forward_hook(Noise().add)
            for batch in run.batches(loader):
                learn(model, optimizer, batch)
                if run.step == 2:
                    first.remove()
                    mask = torch.rand(3, 2)
                    masked = model[0].weight.register_hook(lambda gradient: gradient * mask)  # noqa: B023
                    optimizer.register_step_post_hook(lambda *_: model[2].bias.data.mul_(0.5))
                if run.step == 8:
                    masked.remove()
            each_epoch.remove()
            model.register_forward_hook(lambda *it, by=epoch: it[3] + by + 1, with_kwargs=True)
        return weights(model)

    same_with_stops(script, STOPS)
    assert "cannot be" not in capsys.readouterr().err


def test_pruning_and_parametrising_as_training_goes(same_with_stops):
    def script(resume):
        model, optimizer, loader = setting()
        run = resume(model=model, optimizer=optimizer)
        for epoch in run.epochs(4):
            for batch in run.batches(loader):
                learn(model, optimizer, batch)
            prune.l1_unstructured(model[0], "weight", 1)
            if epoch == 0:
                parametrizations.spectral_norm(model[2])
            if epoch == 2:
                parametrize.remove_parametrizations(model[2], "weight")
        return weights(model)

    same_with_stops(script, [*STOPS, 14])


def test_a_copy_of_a_compiled_model(desk):
    # In a process of its own, since on PyTorch 2.1 compiling takes the hooks off all optimisers.
    desk.write("""
        import copy, os, ddpl, torch
        model, teacher = torch.compile(torch.nn.Linear(1, 1), backend="eager"), None
        model.weight.data.zero_(), model.bias.data.fill_(1)
        for _ in ddpl.resume(model=model).epochs(int(os.environ["EPOCHS"])):
            taught = teacher(torch.zeros(1)).item() if teacher is not None else 0
            teacher = copy.deepcopy(model)
            model.bias.data += taught
        print("bias", model.bias.item())
    """)
    desk.run(EPOCHS="3")
    assert "bias 13.0" in desk.run(EPOCHS="6")


@pytest.mark.parametrize("caught", [TypeError, Exception])
def test_a_script_that_reads_what_could_not_be_saved_stops_and_loses_nothing(start, capsys, caught):
    def script(resume):
        run, items, seen = resume(), None, []
        run.ignore(*ignored)
        for step in run.steps(6):
            try:
                seen.append(next(items))
            except caught:
                items = (it for it in range(step, step + 9))
        return seen

    ignored = []
    start(script, 3)
    assert "`items`, which cannot be saved, so a resumed script stops" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match=r'had in `items` before the stop.*run.ignore\("items"\)'):
        start(script)
    ignored = ["items"]
    assert start(script) == [0, 1, 3, 4]


def test_what_cannot_be_saved_does_no_harm_if_the_script_makes_it_again(same_with_stops):
    class Scorer(nn.Module):
        pattern = None

        def forward(self, text):
            self.pattern = self.pattern or re.compile("[0-7]")
            return len(self.pattern.findall(text))

    def script(resume):
        scorer, seen, kernels = Scorer(), [], {}
        run = resume(scorer=scorer)
        for epoch in run.epochs(3):
            salted = hashlib.md5(bytes(epoch))
            for step in run.steps(4):
                digest = salted.copy()
                digest.update(bytes(step))
                seen.append(kernels.setdefault(epoch, functools.cache(abs))(scorer(digest.hexdigest())))
        return seen

    same_with_stops(script, STOPS)


def test_what_is_opened_on_demand_is_opened_again(same_with_stops, tmp_path):
    class Rows(Dataset):
        def __init__(self):
            self.file, self.is_open = None, False

        def __len__(self):
            return 4

        def __getitem__(self, index):
            if not self.is_open:
                self.file, self.is_open = io.BytesIO(b"abcd"), True
            return self.file.getvalue()[index]

    def script(resume):
        table, loader, waiting, pool = None, DataLoader(Rows()), [], ThreadPoolExecutor(1)
        run, total = resume(), 0
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                total += batch
            table = table or csv.DictWriter(io.StringIO(), ["total"])
            table.writerow({"total": total})
            waiting.append(pool.submit(int))
        return total, max(it.result() for it in waiting)

    same_with_stops(script, STOPS)


def test_closures_and_contexts_of_libraries(same_with_stops):
    def script(resume):
        model, optimizer, loader = setting()
        run, average, context = resume(model=model, optimizer=optimizer), None, contextlib.nullcontext()
        for epoch in run.epochs(3):
            for batch in run.batches(loader):
                with context:
                    learn(model, optimizer, batch)
                if average:
                    average.update_parameters(model)
            if epoch == 0:
                import json

                average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
                context, names = torch.autocast("cpu", torch.bfloat16), {"a": 1}.keys()
        return weights(average), len(json.dumps([*names]))

    same_with_stops(script, STOPS)


def test_a_tensor_that_changes_and_cannot_be_saved_is_refused_after_the_first_update(start):
    def script(resume):
        levels = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
        for step in resume().steps(4):
            assert step == 0
            levels.copy_(levels.clone())

    with pytest.raises(TypeError, match="training changes `levels` in a way that ddpl cannot save"):
        start(script)
