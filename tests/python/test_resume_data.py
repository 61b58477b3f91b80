"""A resumed loop has the data that it had, though the weights or the training have chosen it."""

import itertools
import os
import random

import ddpl
import numpy as np
import pytest
import torch
from restarts import learn, setting, weights
from torch.utils.data import BatchSampler, DataLoader, Dataset, Subset, TensorDataset, WeightedRandomSampler
from tqdm import tqdm


def in_order(rows, order):
    for start in range(0, len(order), 2):
        yield rows[order[start : start + 2]]


def hardest_first(model, rows):
    for index in model(rows).flatten().argsort().tolist() * 2:
        yield rows[index] + model[0].bias[:2].detach()


def scored(model, rows):
    return (rows * model[0].bias[0] * 9).sin().detach()


def first(samples):
    return torch.stack([it[0] for it in samples])


CHOSEN = {
    "a tensor": lambda chosen: chosen,
    "its parts": lambda chosen: chosen.split(2),
    "a loader": lambda chosen: DataLoader(TensorDataset(chosen), 2, True, collate_fn=first),
    "a loader in a bar": lambda chosen: tqdm(DataLoader(chosen, 2, True), disable=True),
    "a subset": lambda chosen: DataLoader(Subset(chosen, [*range(8 + int(chosen[0, 0] * 1e4) % 4)]), 2, True),
    "a generator": lambda chosen: in_order(chosen, chosen[:, 0].numpy().argsort()),
    "an expression": lambda chosen: (2 * it for it in chosen.split(2)),
    "map": lambda chosen: map(torch.add, chosen, chosen.flip(0)),
}


@pytest.mark.parametrize("kind", CHOSEN)
def test_data_that_the_weights_choose_above_the_loop(same_with_stops, kind, capsys):
    def script(resume):
        model, optimizer, _ = setting()
        run, rows = resume(model=model, optimizer=optimizer), torch.randn(12, 2)
        for _ in run.epochs(3):
            for batch in run.batches(CHOSEN[kind](scored(model, rows))):
                learn(model, optimizer, batch)
        return weights(model)

    same_with_stops(script, [2, 3, 9])
    assert "other data" not in capsys.readouterr().err


def test_a_count_of_steps_that_the_weights_choose(same_with_stops):
    def script(resume):
        model, optimizer, _ = setting()
        run = resume(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for _ in run.steps(4 + int(model[0].bias[0] * 1e5) % 9):
                learn(model, optimizer, torch.ones(2))
        return weights(model)

    same_with_stops(script, [2, 3])


@pytest.mark.parametrize("around", [iter, lambda it: map(torch.clone, it)], ids=["bare", "in map"])
def test_data_that_a_generator_has_chosen_out_of_sight_stops_the_script(start, monkeypatch, capsys, around):
    def script(resume):
        model, optimizer, _ = setting()
        run, rows = resume(model=model, optimizer=optimizer), torch.randn(30, 2)
        for _ in run.epochs(1):
            for batch in run.batches(around(hardest_first(model, rows))):
                learn(model, optimizer, batch, 0.1)
        return run.step

    start(script, 9)
    with pytest.raises(RuntimeError, match=r"other data than before the stop.*--allow-changes"):
        start(script)
    monkeypatch.setenv("DDPL_ALLOW_CHANGES", "1")
    assert start(script) == 60
    assert "may repeat or miss samples" in capsys.readouterr().err


@pytest.mark.parametrize("is_the_loop", [True, False], ids=["in run.batches", "in a variable"])
def test_a_generator_whose_items_and_variables_follow_the_weights(same_with_stops, is_the_loop):
    def played(model, noise):
        position, seen = torch.zeros(2), []
        for _ in range(8):
            position = position + model[0].bias[:2].detach() * noise.random()
            seen.append(position[0].item())
            yield position / sum(seen)

    def script(resume):
        (model, optimizer, _), noise = setting(), random.Random(1)
        run, game = resume(model=model, optimizer=optimizer), played(model, noise)
        for item in run.batches(game) if is_the_loop else run.steps(8):
            learn(model, optimizer, (item if is_the_loop else next(game)).tanh() * noise.random())
        return weights(model)

    same_with_stops(script, [3, 5])


def test_an_iterator_that_would_not_repeat_itself_stops_a_seeded_script(start, monkeypatch, capsys):
    def script(resume):
        torch.manual_seed(int(os.environ["SEED"]))
        shuffled = (it for it in random.SystemRandom().sample(range(10**6), 9))
        for _ in resume().steps(4):
            next(shuffled)

    monkeypatch.setenv("SEED", "1")
    start(script, 2)
    with pytest.raises(RuntimeError, match="`shuffled` will give other items"):
        start(script)
    monkeypatch.setenv("SEED", "2")
    start(script)
    assert "`shuffled` will give other items" in capsys.readouterr().err


@pytest.mark.parametrize("convert", [list, np.array], ids=["Python's integers", "NumPy's"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_sampler_whose_weights_change_in_the_epoch(same_with_stops, convert, is_batched):
    class Sampler(WeightedRandomSampler):
        def __iter__(self):
            return iter(convert([*super().__iter__()]))

    def script(resume):
        sampler, seen, run = Sampler(torch.ones(9), 12), [], resume()
        loader = DataLoader(range(9), 2, sampler=sampler)
        if is_batched:
            loader = DataLoader(range(9), batch_sampler=BatchSampler(sampler, 2, False))
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                sampler.weights[batch] /= 9
                seen.append(batch)
        return seen

    same_with_stops(script, [2, 4, 9])


class Buffer(Dataset):
    def __init__(self, count):
        self.rows, self.cache, self.words = [{"label": it} for it in range(count)], {}, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.cache.setdefault(index, [index])
        return self.rows[index]["label"] + self.words.setdefault(index, len(self.words))


def test_a_data_set_that_training_adds_to_and_relabels(same_with_stops):
    def script(resume):
        buffer, seen, run = Buffer(4), [], resume()
        for _ in run.epochs(3):
            for batch in run.batches(DataLoader(buffer, 2, True)):
                buffer.rows.append({"label": int(batch.sum())})
                buffer.rows[0]["label"] += 1
                seen.append(batch)
        return seen

    same_with_stops(script, [1, 3, 4, 7])


def test_a_large_cache_is_left_out_and_a_large_vocabulary_is_not(same_with_stops, tmp_path):
    def script(resume):
        loader, seen, run = DataLoader(Buffer(9000), 3000, True), [], resume()
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                seen.append(int((batch * torch.arange(len(batch))).sum()))
        return seen

    same_with_stops(script, [2, 4])
    assert b".cache" not in next(tmp_path.glob("run/checkpoints/step-2/rank-0*")).read_bytes()


def test_a_large_loader_that_outlives_its_epoch(same_with_stops, tmp_path):
    for shard in range(3):
        np.arange(shard, shard + 10**6).tofile(tmp_path / f"shard-{shard}")

    def script(resume):
        loader, seen, run = DataLoader(range(4), 2), [], resume()
        tokens = np.memmap(tmp_path / "shard-0", np.int64, "r")
        for epoch in run.epochs(3):
            for batch in run.batches(loader):
                seen.append(int(batch.sum() + tokens[0]))
            loader = DataLoader(Buffer(30_000 + epoch), 12_000)
            tokens = np.memmap(tmp_path / f"shard-{(epoch + 1) % 3}", np.int64, "r")
        return seen

    same_with_stops(script, [3, 6])
    assert next(tmp_path.glob("run/checkpoints/step-3/rank-0*")).stat().st_size < 4_000_000


MADE_AGAIN = {
    "a list's": lambda loader, run: iter(random.sample(range(9), 3)),
    "enumerate": lambda loader, run: map(sum, enumerate(loader, 5)),
    "run.cycle": lambda loader, run: run.cycle(DataLoader(torch.randn(2))),
}


@pytest.mark.parametrize("kind", MADE_AGAIN)
def test_an_iterator_that_the_loop_makes_again(same_with_stops, kind):
    def script(resume):
        run, loader, seen = resume(), DataLoader(range(3), shuffle=True), []
        for _ in run.epochs(3):
            for _ in run.steps(4):
                if run.step % 3 == 0:
                    items = MADE_AGAIN[kind](loader, run)
                seen.append(next(items))
        return seen

    same_with_stops(script, [2, 5, 7, 10])


def test_an_iterator_that_one_epoch_makes_for_the_later_ones(same_with_stops):
    def script(resume):
        run, items, seen = resume(), iter(range(50)), []
        for epoch in run.epochs(4):
            if epoch == 1:
                items = iter([*range(100, 150)])
            for _ in run.batches(range(3)):
                seen.append(next(items))
        return seen

    same_with_stops(script, [4, 6, 8])


def test_an_iterator_that_has_come_to_its_end(same_with_stops):
    def script(resume):
        first, total = (it for it in [5, 6]), 0
        for _ in resume().steps(6):
            total += next(first, 1)
        return total

    assert same_with_stops(script, [2, 4]) == 15


def test_arrays_of_objects_and_masked_ones(same_with_stops):
    def script(resume):
        run, history = resume(), []
        names, held = np.array(["a", "bb", "ccc"], object), np.ma.masked_array([1.0, 2.0])
        for step in run.steps(4):
            history.append(np.ma.masked_invalid([step, np.nan]))
            names[step % 3] += "x"
            order, held[0] = np.random.permutation(names), np.ma.masked if step else 7
        return [it.mean() for it in history], [*map(len, [*names, *order])], held.sum()

    same_with_stops(script, [2, 3])


def test_generators_that_each_epoch_puts_in_objects(same_with_stops):
    class Feeder:
        def begin(self, epoch):
            self.items = (epoch + it * random.random() for it in itertools.count())
            return self

    def script(resume):
        run, seen, lasting = resume(), [], Feeder()
        for epoch in run.epochs(2):
            new = Feeder().begin(epoch)
            lasting.begin(epoch)
            for _ in run.steps(4):
                seen.append([next(new.items), next(lasting.items)])
        return seen

    same_with_stops(script, [2, 7])


@pytest.mark.parametrize(
    ("mode", "read"), [("r", next), ("r", lambda it: it.readline()), ("rb", lambda it: it.readline())]
)
def test_a_file_that_the_loop_reads(same_with_stops, tmp_path, mode, read):
    (tmp_path / "corpus").write_text("".join(f"{it}\n" for it in range(9)))

    def script(resume):
        with open(tmp_path / "corpus", mode) as corpus:
            seen = []
            for _ in resume().steps(6):
                seen.append(int(read(corpus)))
        return seen

    assert same_with_stops(script, [2, 5]) == [*range(6)]


@pytest.mark.parametrize("stop", [4, None])
def test_epochs_and_steps_may_count_from_any_number(same_with_stops, stop):
    def script(resume):
        model, optimizer, _ = setting()
        run, seen = resume(model=model, optimizer=optimizer), []
        for round_, epoch in enumerate(run.epochs(1, stop)):
            for index, step in enumerate(run.steps(10 * epoch, 10 * epoch + 3)):
                seen += [round_, epoch, index, step]
                learn(model, optimizer, torch.randn(2, 2))
            if stop is None and epoch == 3:
                break
        return weights(model), seen

    seen = same_with_stops(script, [1, 3, 5, 7])[1]
    assert seen == [it for at in range(3) for i in range(3) for it in (at, at + 1, i, 10 * (at + 1) + i)]


@pytest.mark.parametrize(
    "loop", [ddpl.batches, lambda loader: ddpl.steps(len(loader))], ids=["batches", "steps"]
)
def test_the_inner_loop_may_be_in_a_function_that_has_no_run(same_with_stops, loop):
    def one_epoch(model, optimizer, loader):
        total = 0.0
        for index, item in enumerate(loop(loader)):
            total += learn(model, optimizer, torch.ones(2) * item, (index + 1) / 20)
        return total

    def script(resume):
        model, optimizer, loader = setting()
        totals = [sum(1 for _ in loop(loader))]
        run = resume(model=model, optimizer=optimizer)
        for _ in run.epochs(3):
            totals.append(one_epoch(model, optimizer, loader))
        return weights(model), totals, run.step

    assert same_with_stops(script, [2, 4, 5, 11])[2] == 12
