"""What training has changed comes back, wherever the script keeps it."""

import argparse
import copy
import dataclasses
import enum
import itertools
import random
import shutil
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from restarts import learn, setting, weights
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from tqdm import tqdm

STOPS = [2, 4, 5, 7, 11]
Best = namedtuple("Best", "loss step")


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


class Meter:
    __slots__ = ("total", "window")
    made = 0

    def __init__(self):
        Meter.made += 1
        self.total, self.window = 0.0, deque(maxlen=3)

    def add(self, value):
        self.total += value
        self.window.append(value)


def test_variables_attributes_and_their_aliases(same_with_stops, capsys):
    def script(resume):
        Meter.made = 0
        model, optimizer, loader = setting()
        options = argparse.Namespace(scale=1.0, gone=1)
        best, kept, phase, recent = Best(9.0, 0), None, Phase.WARM, OrderedDict(a=1, b=2)
        by_epoch, counts, calls = defaultdict(list), np.zeros(4), 0
        alias, act = by_epoch, torch.tanh

        def count():
            nonlocal calls
            calls += 1

        run = resume(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            meter = Meter()
            meters = [meter]
            for index, batch in enumerate(run.batches(loader), 1):
                meter.add(loss := learn(model, optimizer, act(batch), options.scale / index))
                alias[epoch].append(meters[0].total + sum(meter.window))
                counts[index - 1] += loss
                recent.move_to_end("ab"[index % 2])
                count()
                if loss < best.loss:
                    best, kept = Best(loss, run.step), copy.deepcopy(model)
                if run.step == 2:
                    options.scale, phase, act, model[1].p = 0.5, Phase.COLD, torch.nn.functional.relu, 0.5
                    del options.gone
        others = [phase.value, recent[next(iter(recent))], len(vars(options)), calls, Meter.made]
        return weights(model), weights(kept), best.step, dict(by_epoch), counts, others

    same_with_stops(script, STOPS)
    said = capsys.readouterr().err
    assert "also restored " in said
    assert "cannot be" not in said
    assert "could not" not in said


def test_a_function_for_each_epoch_with_a_logger_around_the_loop(same_with_stops):
    def logged(batches, lines):
        seen = 0
        for batch in batches:
            yield batch
            seen += 1  # noqa: SIM113
            lines.append([seen, len(batches)])

    def train(run, model, optimizer, loader, lines):
        total, first_bias = 0.0, model[0].bias[0].item()
        for index, batch in enumerate(tqdm(logged(run.batches(loader), lines), disable=False)):
            total += learn(model, optimizer, batch, 1 / (index + 1))
        return total / (index + 1) + first_bias

    def script(resume):
        (model, optimizer, loader), lines = setting(), []
        run = resume(model=model, optimizer=optimizer)
        for number, _ in enumerate(run.epochs(3), 10):
            lines.append([number, train(run, model, optimizer, loader, lines)])
            lines.append([0, train(run, model, optimizer, loader, lines)])
        return weights(model), lines

    assert same_with_stops(script, STOPS)[1][3] == [4, 4]


def test_the_code_above_the_inner_loop_sees_the_numbers_of_the_epochs_start(same_with_stops):
    def script(resume):
        size, seen, order, run = 2, 0, [], resume()
        for _ in run.epochs(3):
            size += 1
            for item in run.batches(range(seen, seen + size)):
                seen += 1
                order.append(item)
        return order

    assert same_with_stops(script, STOPS) == [*range(12)]


def test_what_was_not_passed_is_found(same_with_stops):
    def script(resume):
        model, optimizer, loader = setting()
        average, noise = copy.deepcopy(model), np.random.default_rng(0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        run = resume()
        for epoch in run.epochs(3):
            if epoch == 1:
                optimizer = torch.optim.Adam(model.parameters(), 0.01)
                schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
                noise = np.random.default_rng(1)
            for batch in run.batches(loader):
                learn(model, optimizer, batch + noise.normal())
                schedule.step()
                for ours, theirs in zip(average.parameters(), model.parameters()):  # noqa: B905
                    ours.data.lerp_(theirs.data, 0.1)
        return weights(model), weights(average)

    same_with_stops(script, STOPS)


def test_a_copy_that_is_made_after_the_objects_were_loaded(same_with_stops):
    def script(resume):
        model, optimizer, loader = setting()
        run = resume(model=model, optimizer=optimizer)
        teacher, follows = copy.deepcopy(model).eval(), None
        for _ in run.epochs(3):
            for batch in run.batches(loader):
                learn(model, optimizer, batch + teacher(batch).detach())
                follows = follows or model.state_dict()
        return weights(model), follows

    same_with_stops(script, STOPS)


def test_a_model_that_grows_and_a_sampler_that_learns(same_with_stops):
    def script(resume):
        model, optimizer, _ = setting()
        sampler = WeightedRandomSampler(torch.ones(8), 8)
        loader = DataLoader(TensorDataset(torch.randn(8, 2)), 2, sampler=sampler)
        run = resume(model=model, optimizer=optimizer)
        for epoch in run.epochs(3):
            for (batch,) in run.batches(loader):
                learn(model, optimizer, batch)
            sampler.weights[epoch] *= 9
            model.append(nn.Linear(1, 1))
            optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.01})
        return weights(model)

    same_with_stops(script, STOPS)


def test_a_layer_that_the_code_above_the_loop_adds_is_added_once(same_with_stops):
    def script(resume):
        model, optimizer, loader = setting()
        run = resume(model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            model.append(nn.Linear(1, 1))
            optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.01})
            for batch in run.batches(loader):
                learn(model, optimizer, batch)
        return weights(model)

    same_with_stops(script, STOPS)


def test_data_that_the_script_replaces_or_reorders(same_with_stops, capsys):
    def script(resume):
        def mean(batches):
            values = []
            for it in run.batches(batches):
                values.append(float(it))
            return sum(values) / len(values)

        run, seen, loader = resume(), [], DataLoader(range(2))
        data, shards, options = torch.arange(3.0), [[1, 2], [3, 4], [5, 6]], argparse.Namespace(size=0)
        for epoch in run.epochs(3):
            data, options.size = data[torch.randperm(3)], options.size + 1
            seen.append([mean(data[: options.size] + 1), mean(shards.pop(0)), mean(loader)])
            if epoch == 0:
                loader = DataLoader(TensorDataset(data * 2), 1, collate_fn=lambda it: it[0][0])
        return seen

    same_with_stops(script, [2, 4, 6, 8, 10, 11, 13, 16, 18])
    assert "other data" not in capsys.readouterr().err


def test_changes_inside_the_items_of_long_collections(same_with_stops):
    def script(resume):
        counts, meters = {it: [0] for it in range(6000)}, [Meter() for _ in range(6000)]
        memory, labels = [torch.zeros(1) for _ in range(6000)], np.zeros(10**6)
        loader = DataLoader(TensorDataset(torch.ones(1)))
        loader.dataset.labels, episode, episodes = labels, [], [[]] * 6000
        del labels
        for step in resume().steps(4):
            counts[step][0] += 1
            meters[-step].add(step)
            memory[3000] += step
            loader.dataset.labels[-step - 99] = 1
            episode.append(step)
            episodes += [episode] * (step == 0)
        sums = [sum(it[0] for it in counts.values()), sum(it.total for it in meters), sum(memory)]
        return sums, loader.dataset.labels.sum(), episodes[-1]

    assert same_with_stops(script, [3]) == ([4, 6, 6], 4, [0, 1, 2, 3])


def test_copies_of_models_and_collections_with_more_inside(same_with_stops, capsys):
    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    class Sums(dict):
        count = 0

    def script(resume):
        layers = (
            nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
            nn.utils.spectral_norm(nn.Linear(2, 1)),
        )
        model, sums, history, tokens = nn.Sequential(*layers), Sums(), [], int(time.time()) // 10**7 * 10**7
        odd = np.ma.masked_array([1.0, 2.0]), torch.zeros(3, dtype=torch.bfloat16), [Attributes, Sums]
        for step in resume(model=model).steps(6):
            if step == 1:
                best, recurrent = copy.deepcopy(model).eval(), nn.LSTM(1, 1)
                state, nested = best.state_dict(), defaultdict(lambda: 7)
            if step > 1:
                state["1.weight_orig"].add_(1)
                history.append(Attributes(value=best(torch.ones(2)).item() + nested[step], at=datetime.now()))
            sums.count, tokens = sums.count + 1, tokens + 1
            odd[1].data[2] += 1
        assert all(type(it.at) is datetime for it in history)
        return [it.value for it in history], sums.count, tokens, odd[1], recurrent(torch.ones(1, 1))[0]

    same_with_stops(script, [3, 5])
    assert "cannot be" not in capsys.readouterr().err


def endless(loader):
    while True:
        yield from loader


class Restarting:
    def __init__(self, loader):
        self.loader, self.batches = loader, iter(loader)

    def __next__(self):
        try:
            return next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            return next(self.batches)


def noisy(samples):
    return samples[0] + random.random()


SOURCES = {
    "generator": lambda loader, run: endless(loader),
    "itertools": lambda loader, run: itertools.cycle(loader),
    "restarted by hand": lambda loader, run: Restarting(loader),
    "run.cycle": lambda loader, run: run.cycle(loader),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", SOURCES)
def test_iterators_that_outlive_an_epoch(same_with_stops, source, workers, capsys):
    def script(resume):
        loader = DataLoader(
            range(5),
            1,
            True,
            num_workers=workers,
            collate_fn=noisy,
            multiprocessing_context="fork" if workers else None,
        )
        run, seen = resume(), []
        other = SOURCES[source](loader, run)
        for _ in run.epochs(3):
            for _ in run.steps(4):
                seen.append(next(other))
        return seen

    assert sorted(map(int, same_with_stops(script, [3, 7])[5:10])) == [*range(5)]
    assert "other items" not in capsys.readouterr().err


def test_a_cycle_reads_nothing_twice_and_steps_need_no_end(start):
    read = []

    def script(resume):
        run = resume()
        run.ignore("read")
        batches = run.cycle(DataLoader(range(3), collate_fn=lambda it: read.append(*it)))
        for step, _ in zip(run.steps(), batches):  # noqa: B905
            if step == 7:
                break

    start(script, 5), start(script)
    assert read == [0, 1, 2, 0, 1, 2, 0, 1]


class Prefetcher:
    def __init__(self, batches):
        self.batches = iter(batches)
        self.ahead = next(self.batches, None)

    def take(self):
        batch, self.ahead = self.ahead, next(self.batches, None)
        return batch


def one_ahead(batches):
    held = None
    for batch in batches:
        if held is not None:
            yield held
        held = batch
    yield held


@pytest.mark.parametrize("make", [lambda it: it, iter], ids=["a loader", "an iterator"])
def test_prefetchers_around_the_loop(same_with_stops, make):
    def script(resume):
        model, optimizer, _ = setting()
        loader, losses = DataLoader(torch.randn(12, 2), 2, True), []
        run = resume(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            prefetcher = Prefetcher(run.batches(make(loader)))
            batch = prefetcher.take()
            while batch is not None:
                losses.append(learn(model, optimizer, batch))
                batch = prefetcher.take()
            for index, batch in enumerate(one_ahead(run.batches(make(loader)))):
                losses.append(learn(model, optimizer, batch) + index)
        return weights(model), losses

    assert len(same_with_stops(script, [3, 5, 9, 11, 16, 20])[1]) == 24


@pytest.mark.parametrize(
    ("around", "complaint"),
    [
        (lambda loop: zip(loop, range(9)), r"run.batches\(zip"),  # noqa: B905
        (lambda loop: itertools.islice(loop, 2), r"run.batches\(islice"),
        (lambda loop: (next(loop) for _ in range(3)), "takes items from ddpl's loop by hand"),
        (lambda loop: ThreadPoolExecutor(1).submit(lambda: [*loop]).result(), "another thread"),
    ],
)
def test_what_would_count_wrongly_is_refused_at_the_first_start(start, around, complaint):
    def script(resume):
        for _ in around(resume().batches([1, 2, 3])):
            pytest.fail("it has taken a step")

    with pytest.raises(RuntimeError, match=rf"test_resume_variables.py:\d+ could not resume.*{complaint}"):
        start(script)


def test_gradients_that_no_update_has_used_are_saved(same_with_stops):
    def script(resume):
        model, optimizer, _ = setting()
        for step in resume(model=model, optimizer=optimizer).steps(100):
            model(torch.randn(2)).sum().backward()
            if step % 45 == 44:
                optimizer.step()
        return weights(model)

    same_with_stops(script, [33, 45])


def test_clocks_secrets_and_connections_are_left_alone(start, tmp_path):
    @dataclasses.dataclass
    class Seen:
        value: object = None

    def script(resume):
        client = argparse.Namespace(lock=threading.Lock(), sent=0)
        token, begun, mark = "".join(["hun", "ter2"]), time.time(), time.perf_counter()
        run, seen = resume(), Seen()
        for _ in run.steps(4):
            seen.value = (begun, mark, client.sent)
            if run.step == 2:
                return seen.value, len(token)
            begun, mark = time.time(), time.perf_counter()
            client.sent += 1

    start(script, 2)
    assert b"hunter2" not in next(tmp_path.glob("run/checkpoints/*/rank-0*")).read_bytes()
    now = time.time(), time.perf_counter()
    (begun, mark, sent), _ = start(script)
    assert (begun >= now[0], mark >= now[1], sent) == (True, True, 0)


def test_what_is_lost_or_large_is_named_at_the_first_save_unless_it_is_ignored(start, capsys):
    def script(resume):
        run, buffer, view = resume(), torch.zeros(20_000_000), None
        run.ignore(*ignored)
        for step in run.steps(3):
            buffer[step], view = 1, memoryview(b"x")
        return view

    ignored = []
    start(script, 2)
    said = capsys.readouterr().err
    assert "training has changed `view`, which cannot be saved" in said
    assert "80 MB in `buffer`" in said
    ignored = ["view", "buffer"]
    start(script, 1, "other")
    assert not capsys.readouterr().err


def test_what_a_state_dict_holds_is_not_saved_or_kept_twice(start, capsys):
    class Average:
        def __init__(self):
            self.shadow = {"weight": torch.zeros(20_000_000)}

        def state_dict(self):
            return self.shadow

        def load_state_dict(self, state):
            self.shadow = state

    def script(resume):
        first = weakref.ref((average := Average()).shadow["weight"])
        for _ in resume(average=average).steps(2):
            average.shadow["weight"] = average.shadow["weight"] + 1
            assert first() is None
        return average.shadow["weight"][0]

    assert (start(script, 1), start(script)) == (None, 2)
    assert "MB" not in capsys.readouterr().err


def test_a_key_that_was_deleted_from_the_state_stays_deleted(same_with_stops):
    def script(resume):
        run = resume()
        run.state.setdefault("warm", 1)
        window = run.state.setdefault("window", deque(maxlen=9))
        for step in run.steps(4):
            window.append(run.state.pop("warm", 0) + step)
        return [*run.state["window"]]

    assert same_with_stops(script, [2]) == [1, 1, 2, 3]


def stored_script(resume):
    model, optimizer, loader = setting()
    # Builds of PyTorch draw a dropout's numbers in different ways.
    model[1].p = 0.0
    run, meter, indices = resume(model=model, optimizer=optimizer), Meter(), []
    for _ in run.epochs(2):
        for index, batch in enumerate(run.batches(loader)):
            meter.add(learn(model, optimizer, batch))
            indices = [*indices, index]
    return weights(model), meter.total, indices


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_goes_on_in_the_middle_of_an_epoch(start, tmp_path, version):
    shutil.copytree(
        Path(__file__).parents[1] / f"fixtures/resume-{version}-in-an-epoch", tmp_path / "run/checkpoints"
    )
    resumed, unbroken = start(stored_script), start(stored_script, directory="unbroken")
    # Another build of PyTorch may round otherwise.
    torch.testing.assert_close(resumed[:version], unbroken[:version])
    assert resumed[2] == ([0, 1] if version == 1 else [0, 1, 2, 3] * 2)
