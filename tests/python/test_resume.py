"""`ddpl.resume`: the passed objects, the loaders and the checkpoints."""

import copy
import itertools
import json
import math
import os
import random
import shutil
from collections import Counter, defaultdict, deque
from pathlib import Path

import ddpl
import numpy as np
import pytest
import torch
from ddpl._resume import order, schedule
from PIL import Image
from restarts import same
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

FIXTURES = Path(__file__).parents[1] / "fixtures"


class Noisy:
    """Each sample is its index, and a draw from each global generator."""

    def __init__(self, length=20):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, random.random(), np.random.randn(), float(torch.rand(()))]).float()


class InBatches(Noisy):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] + torch.utils.data.get_worker_info().dataset.shift for index in indices]


def set_shift(_):
    torch.utils.data.get_worker_info().dataset.shift = 1


def shuffle_batch(samples):
    return torch.stack(random.sample(samples, len(samples)))


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in np.random.permutation(20))


class CountingStream(IterableDataset):
    def __init__(self):
        self.next, self.read = 0, []

    def __iter__(self):
        while self.next < 20:
            self.read.append(self.next)
            self.next += 1
            yield Noisy()[self.next]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))


def training(make_loader, epochs=3, wrap=lambda model: model):
    def script(resume):
        model, loader = wrap(network()), make_loader()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
        ema = torch.optim.swa_utils.AveragedModel(network())
        run = resume(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, absent=None)
        batches = run.state.setdefault("batches", [])
        for _ in run.epochs(epochs):
            scale = 1 + torch.rand(()) + random.random()
            for batch in run.batches(loader):
                batches.append(batch)
                optimizer.zero_grad()
                (scale * np.random.randn() * model(batch)).square().mean().backward()
                optimizer.step()
                ema.update_parameters(model)
            scheduler.step()
        return [*model.state_dict().values()], ema.state_dict(), batches, run.step, torch.rand(3)

    return script


LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 4, shuffle=True),
    "a generator of its own": lambda: DataLoader(
        Noisy(), 4, True, generator=torch.Generator().manual_seed(1)
    ),
    "distributed": lambda: DataLoader(Noisy(), 4, sampler=DistributedSampler(Noisy(), 1, 0)),
    "batch sampler": lambda: DataLoader(
        Noisy(), batch_sampler=BatchSampler(RandomSampler(Noisy()), 4, False)
    ),
    "no batching": lambda: DataLoader(list(torch.randn(5, 4, 4)), None, shuffle=True),
    "persistent": lambda: DataLoader(Noisy(), 4, True, num_workers=2, persistent_workers=True),
    "hooks": lambda: DataLoader(
        InBatches(), 4, True, num_workers=1, worker_init_fn=set_shift, collate_fn=shuffle_batch
    ),
    "stream": lambda: DataLoader(Stream(), 4),
    "stream in workers": lambda: DataLoader(Stream(), 8, num_workers=2),
    "stream with state": lambda: DataLoader(CountingStream(), 4),
    "loader with state": lambda: StatefulDataLoader(list(torch.randn(20, 4)), 4, shuffle=True),
    "list": lambda: list(torch.randn(5, 4, 4)),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_stops_in_and_at_the_ends_of_epochs_change_no_bit(same_with_stops, loader):
    _, _, batches, steps, _ = same_with_stops(training(LOADERS[loader]), [2, 5, 6, 7, 10, 15])
    assert len(batches) == steps >= 15


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_batches_do_not_depend_on_the_workers(start, method, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(ddpl.__file__).parents[1]))
    options = {
        "num_workers": 1 + (method == "fork"),
        "persistent_workers": method != "fork",
        "pin_memory": True,
    }
    expected = start(training(LOADERS["shuffled"]), directory="alone")
    assert same(
        start(training(lambda: DataLoader(Noisy(), 4, True, multiprocessing_context=method, **options))),
        expected,
    )


@pytest.mark.parametrize("loader", ["shuffled", "distributed"])
def test_each_epoch_has_every_sample_in_a_new_order_with_new_noise(start, loader):
    epochs = torch.cat(start(training(LOADERS[loader]))[2]).view(3, 20, 4)
    assert all(sorted(epoch[:, 0].tolist()) == [*range(20)] for epoch in epochs)
    assert len({tuple(epoch[:, 0].tolist()) for epoch in epochs}) == 3
    assert len(epochs[:, :, 1:].unique()) == 3 * 20 * 3


@pytest.mark.parametrize("data", [Noisy, CountingStream])
def test_what_is_skipped_is_not_read(start, data):
    start(training(lambda: DataLoader(data(), 4), 1), 4)
    again = data()
    start(training(lambda: DataLoader(again, 4), 1))
    assert again.read == [16, 17, 18, 19]


def test_reading_forward_is_mentioned_once(start, capsys):
    start(training(LOADERS["stream"]), 3)
    start(training(LOADERS["stream"]))
    assert capsys.readouterr().err.count("its first 3 batches are read again") == 1


def test_an_endless_sampler_that_draws_as_it_goes(same_with_stops, monkeypatch):
    monkeypatch.setattr(order, "_INDICES_AT_ONCE", 8)

    class Endless:
        def __iter__(self):
            return (random.randrange(20) for _ in itertools.count())

    def script(resume):
        run = resume()
        for batch in run.batches(DataLoader(Noisy(), 4, sampler=Endless())):
            run.state[run.step] = batch[:, 0] + random.random()
            if run.step == 12:
                return run.state

    assert len(torch.stack([*same_with_stops(script, [2, 7]).values()]).floor().unique(dim=0)) == 13


def test_code_around_the_inner_loop_counts_once(same_with_stops):
    evaluated = []

    def script(resume):
        optimizer = torch.optim.SGD([weight := nn.Parameter(torch.ones(1))], 1.0)
        run = resume(optimizer=optimizer, weights=nn.ParameterList([weight]))
        run.ignore("evaluated")
        for epoch in run.epochs(2):
            optimizer.param_groups[0]["lr"] /= 2
            run.state["sum"] = 0
            for number in run.batches([1, 2, 3]):
                weight.grad = torch.ones(1)
                optimizer.step()
                run.state["sum"] += number
            evaluated.append((epoch, run.state["sum"]))
        return weight

    assert same_with_stops(script, [1, 3, 5, 6]).item() == 1 - 3 * 0.5 - 3 * 0.25
    assert evaluated == [(0, 6), (1, 6)] * 2


def test_the_code_below_the_inner_loop_has_its_variables_and_a_persistent_loader(same_with_stops):
    def script(resume):
        validation = DataLoader(range(2), num_workers=1, persistent_workers=True)
        run = resume()
        history = run.state.setdefault("history", defaultdict(list))
        for epoch in run.epochs(3):
            for batch in run.batches(DataLoader(Noisy(), 10, shuffle=True)):
                last = batch
            history[epoch].append(last + sum(validation))
        return dict(history)

    same_with_stops(script, [2, 3, 4])


def test_steps_that_draw_from_a_loader_of_random_samples_at_a_numpy_rate(same_with_stops):
    def script(resume):
        model, loader = nn.Linear(3, 1), DataLoader(Noisy(), 2)
        batches = (it for _ in itertools.count() for it in loader)
        optimizer = torch.optim.Adam(model.parameters(), np.cos(1.5))
        for _ in resume(model=model, optimizer=optimizer).steps(6):
            model(next(batches)[:, 1:]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    same_with_stops(script, [2])


def test_a_sampler_behind_a_progress_bar_gets_its_epoch(start):
    epochs = torch.cat(start(training(lambda: tqdm(LOADERS["distributed"](), disable=True)))[2]).view(
        3, 20, 4
    )
    assert len({tuple(epoch[:, 0].tolist()) for epoch in epochs}) == 3


@pytest.mark.parametrize(("shares", "first_save"), [(True, 1), (False, 32)], ids=["same weights", "others"])
def test_an_idle_optimiser_does_not_hold_up_saves_for_ever(start, tmp_path, shares, first_save):
    def script(resume):
        model = nn.Linear(1, 1)
        used, idle = (torch.optim.SGD([it]) for it in [model.weight, model.weight if shares else model.bias])
        for _ in resume(model=model, used=used, idle=idle).steps(100):
            model.zero_grad()
            model(torch.ones(1)).backward()
            used.step()

    start(script, 1)
    assert os.listdir(tmp_path / "run/checkpoints") == [f"step-{first_save}"]


def test_loops_one_after_another_and_breaks(same_with_stops):
    def script(resume):
        run = resume(numpy=(numpy := np.random.default_rng(0)), own=(own := torch.Generator().manual_seed(0)))

        def note(item):
            draws = [numpy.random(), float(torch.rand((), generator=own)), random.gauss(0, 1)]
            run.state.setdefault("notes", []).append([run.step, int(item), *draws])

        for step in run.steps(3):
            note(step)
        loaders = [DataLoader(range(9), 1, True, generator=torch.Generator().manual_seed(n)) for n in [1, 2]]
        for _ in run.epochs(2):
            for item in run.batches(loaders[0]):
                note(item)
                if run.step % 3 == 0:
                    break
            for item in run.batches(loaders[1]):
                note(item)
        for epoch in run.epochs(3):
            note(epoch)
        return run.state["notes"]

    notes = same_with_stops(script, [1, 3, 6, 14, 15, 20, 26])
    assert [note[0] for note in notes] == [*range(len(notes))]


@pytest.mark.parametrize("periods", [[3], [1, 3]], ids=["one optimiser", "two at their own pace"])
def test_no_save_falls_inside_an_update(same_with_stops, start, tmp_path, periods):
    def script(resume):
        models = nn.ModuleList(nn.Linear(4, 1) for _ in periods)
        optimizers = {f"optimizer{at}": torch.optim.SGD(it.parameters(), 0.1) for at, it in enumerate(models)}
        run = resume(models=models, scaler=(scaler := torch.amp.GradScaler("cpu")), **optimizers)
        for step in run.steps(12):
            for model, optimizer, period in zip(models, optimizers.values(), periods, strict=True):
                # The scaler skips the update that ends with step 6.
                scaler.scale(model(torch.randn(4)).sum() * (math.inf if step == 5 else 1)).backward()
                if step % period == period - 1:
                    scaler.step(optimizer)
                    optimizer.zero_grad()
            if step % periods[0] == periods[0] - 1:
                scaler.update()
        return models.state_dict(), scaler.get_scale()

    assert same_with_stops(script, [1, 4, 7])[1] < 2**16
    assert {path.name for path in tmp_path.glob("run/checkpoints/*")} == {"step-6", "step-9", "step-12"}


def test_the_saved_names_are_the_bare_models(start, tmp_path):
    def compiled(model):
        model[0] = torch.compile(model[0], backend="eager")
        return torch.compile(nn.DataParallel(model), backend="eager")

    start(training(LOADERS["list"], wrap=compiled), 7)
    network().load_state_dict(ddpl.load_weights(tmp_path / "run"))
    assert "model.0.weight" in load_file(tmp_path / "run/checkpoints/step-7/rank-0.safetensors")
    assert same(start(training(LOADERS["list"])), start(training(LOADERS["list"]), directory="unbroken"))


def test_a_finished_run_takes_no_step_and_can_be_made_longer(start, tmp_path):
    script = training(LOADERS["a generator of its own"], 2)
    assert same(start(script), start(script))
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-10"]
    longer = training(LOADERS["a generator of its own"], 3)
    assert same(start(longer), start(longer, directory="unbroken"))


def test_another_batch_size_goes_on_from_the_same_sample(start):
    start(training(lambda: DataLoader(Noisy(), 4), 1), 2)
    batches = start(training(lambda: DataLoader(Noisy(), 6), 1))[2]
    assert [len(batch) for batch in batches] == [4, 4, 6, 6]
    assert torch.cat(batches)[:, 0].tolist() == [*range(20)]


def test_the_timer_saves_without_ddpl(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPL_RUN_DIR", str(tmp_path))
    monkeypatch.setattr(schedule, "SAVE_EVERY_S", 0)
    run = ddpl.resume()
    assert (len(steps := run.steps(5)), [*steps]) == (5, [0, 1, 2, 3, 4])
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-4", "step-5", "step-5.1"]


VALUES = {
    "plain": [
        None,
        True,
        2**100,
        -0.0,
        math.inf,
        "é\n",
        b"\0\xff",
        (1, [2]),
        {3},
        Path("a/b"),
        torch.bfloat16,
    ],
    (1, 2): {4: Counter("aab"), "size": torch.Size([2]), "window": deque([1], 3), "number": np.float32(0.1)},
}


def keep_values(resume):
    run = resume(model=(model := nn.Linear(2, 1)))
    for step in run.steps(4):
        if step == 0:
            run.state.update(copy.deepcopy(VALUES), array=np.eye(2, dtype=np.int16), empty=torch.ones(0, 2))
            run.state["tensors"] = [torch.tensor(True), torch.arange(6).view(2, 3).T.bfloat16()]
            nn.init.constant_(model.weight, 0.25)
    return run.state, model


@pytest.mark.parametrize("stored", [None, "resume-1"])
def test_values_come_back_as_they_were(start, tmp_path, capsys, stored):
    shutil.copytree(FIXTURES / stored, tmp_path / "run/checkpoints") if stored else start(keep_values, 2)
    state, model = start(keep_values)
    assert "resuming after step 2" in capsys.readouterr().err
    assert repr(state) == repr(start(keep_values, directory="unbroken")[0])
    assert model.weight.tolist() == [[0.25, 0.25]]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", ["manifest.json", "rank-0.safetensors"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(start, tmp_path, capsys, file, damage):
    script = training(LOADERS["shuffled"])
    start(script, 3), start(script, 7)
    damage(tmp_path / "run/checkpoints/step-7" / file)
    assert same(start(script), start(script, directory="unbroken"))
    assert "skipping the damaged checkpoint" in capsys.readouterr().err
    for path in tmp_path.glob(f"run/checkpoints/step-[13]*/{file}"):
        damage(path)
    with pytest.raises(RuntimeError, match=r"every checkpoint in .* is damaged"):
        start(script)


@pytest.mark.parametrize(
    "event",
    [{"event": "saved", "step": 7}, {"event": "run_ended", "outcome": "finished", "steps": {"last": 7}}],
)
def test_purged_checkpoints_are_no_reason_to_start_again(start, tmp_path, event):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/events.jsonl").write_text(f'{{"event": "run_started"}}\n{json.dumps(event)}\n{{"ev')
    with pytest.raises(RuntimeError, match="which had reached step 7, are missing"):
        start(lambda resume: resume(model=nn.Linear(1, 1)))


def test_a_newer_format_is_refused(start, tmp_path):
    start(keep_values, 2)
    (tmp_path / "run/checkpoints/step-2/manifest.json").write_text(json.dumps({"ddpl_resume_format": 3}))
    with pytest.raises(RuntimeError, match="newer ddpl"):
        start(keep_values)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"optimizer": None}, "the checkpoint has `optimizer`, and the script does not"),
        ({"ema": nn.ReLU()}, "the script has `ema`, and the checkpoint does not"),
        (
            {"model": nn.Linear(3, 1)},
            r"`model.weight` has the shape \[1, 2\] in the checkpoint, and \[1, 3\]",
        ),
        ({"model": nn.Linear(2, 1, bias=False)}, "the checkpoint has `model.bias`"),
        ({"optimizer": torch.optim.Adam([torch.ones(1)])}, "`optimizer` is SGD in the checkpoint, and Adam"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "`optimizer` cannot be loaded"),
    ],
)
def test_a_changed_script_is_an_error_that_names_the_change(start, change, complaint):
    objects = {"model": (model := nn.Linear(2, 1)), "optimizer": torch.optim.SGD(model.parameters())}
    start(lambda resume: [*resume(**objects).steps(1)])
    with pytest.raises(ValueError, match=f"does not fit this script: {complaint}"):
        start(lambda resume: resume(**objects | change))


def test_what_cannot_be_saved_is_refused_at_once(start):
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)], "rule": object()}])
    with pytest.raises(TypeError, match=r"`optimizer\.param_groups\.0\.rule`, which is of type object"):
        start(lambda resume: resume(optimizer=optimizer))
    with pytest.raises(TypeError, match="`best`, since float has no state_dict"):
        start(lambda resume: resume(best=0.5))

    def script(resume):
        run = resume()
        for step in run.steps(100):
            assert step == 0
            run.state["file"] = object()

    with pytest.raises(TypeError, match=r"`run\.state\.file`"):
        start(script)


def test_weights_that_safetensors_writes_again_are_put_back(start, tmp_path, monkeypatch):
    monkeypatch.setattr("ddpl._written_files._STARTED", float("inf"))

    def script(resume):
        run, weight = resume(), torch.nn.Parameter(torch.zeros(1))
        for _ in run.epochs(1):
            save_file({"weight": weight}, tmp_path / "first.safetensors")
            for _ in run.steps(3):
                weight.data += 1

    start(script, 2), start(script)
    assert load_file(tmp_path / "first.safetensors")["weight"] == 0


def test_images_come_back(same_with_stops):
    def script(resume):
        frames = []
        for step in resume().steps(3):
            frames.append(Image.new("RGB", (2, 1), (step, 9, 0)).convert(["RGB", "P", "L"][step]))
        return [np.array(it.convert("RGB")) for it in frames]

    same_with_stops(script, [2])


def test_hooks_that_transformers_adds_at_their_first_use_come_back(same_with_stops):
    from transformers import BertConfig, BertModel

    def script(resume):
        sizes = {"hidden_size": 2, "intermediate_size": 2, "vocab_size": 2, "num_attention_heads": 1}
        model, states = BertModel(BertConfig(num_hidden_layers=1, **sizes)), []
        for _ in resume(model=model).steps(3):
            states.append(model(torch.ones(1, 1, dtype=torch.long), output_hidden_states=True).hidden_states)
        return states

    assert len(same_with_stops(script, [2])[2]) == 2


def test_load_weights_says_what_there_is(start, tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a checkpoint"):
        ddpl.load_weights(tmp_path)
    start(keep_values, 2)
    assert ddpl.load_weights(tmp_path / "run/checkpoints/step-2")["weight"].tolist() == [[0.25, 0.25]]
    with pytest.raises(KeyError, match="has no `ema`, only `model`"):
        ddpl.load_weights(tmp_path / "run", "ema")
