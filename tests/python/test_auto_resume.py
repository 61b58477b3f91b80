"""Unedited scripts for Lightning and the Hugging Face Trainer, stopped at many places.

Each prints a line RESULT, which must be that of an unbroken run.
"""

import re
import shutil

import pytest

# A stop at a named moment: the ranks wait until ddpl has heard of it.
PRELUDE = """
    import functools, hashlib, os, pathlib, random, signal, sys, time, torch
    def moment(name):
        if name == os.environ.get("STOP") and os.environ["RANK"] == "0":
            del os.environ["STOP"]
            os.kill(int(pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]), signal.SIGUSR1)
            time.sleep(0.7)
    def result(model, *more):
        parts = [getattr(it, "ds_tensor", getattr(it, "_local_tensor", it)) for it in model.parameters()]
        digest = hashlib.sha256(repr([it.tolist() for it in parts]).encode())
        if os.environ["RANK"] == "0":
            print("RESULT", digest.hexdigest(), *more, torch.rand(1).item())
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 22
        def __getitem__(self, index):
            return {"x": torch.rand(2) + index / 10 + random.random()}
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (Noisy()[index] for index in range(22))
    # Its variables are in no frame. A loader's processes would have their own.
    def collator():
        made, draws = 0, random.Random(0)
        def decay():
            scale = 1.0
            while True:
                yield (scale := scale - made / 1e5)
        def collate(shifts, samples, sizes):
            nonlocal made
            made += 1
            sizes.append(len(samples))
            shift = draws.random() + shifts.random() + made % 3 + sum(sizes) % 5 / 10
            return {"x": torch.stack([it["x"] for it in samples]) * next(scales) + shift}
        scales = decay()
        return None if KIND == "by steps" else functools.partial(collate, random.Random(1), sizes=[])
    OUT, KIND = os.environ["DDPL_RUN_DIR"], os.environ.get("KIND", "")
    torch.manual_seed(0), random.seed(0)
"""
LIGHTNING = """
    import lightning as L, torchmetrics
    from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
    class Hooks(L.Callback):
        def __init__(self):
            self.seen = []
        def on_validation_end(self, trainer, model):
            self.seen.append(f"v{trainer.global_step}")
        def on_train_epoch_end(self, trainer, model):
            self.seen.append(f"e{trainer.global_step}")
        def on_train_end(self, trainer, model):
            self.seen.append("end")
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
            self.mean, self.batches, self.means = torchmetrics.MeanMetric(), 0, []
        def training_step(self, batch):
            moment(f"step {self.global_step}")
            self.batches += 1
            x = batch["x"] if "x" in batch else batch["a"]["x"] + batch["b"]["x"].mean()
            loss = (self.net(x) - self.batches / 50).square().mean()
            self.mean.update(loss.detach())
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log("loss", loss, on_epoch=True, batch_size=2)
            return loss
        def on_train_epoch_end(self):
            self.means += [self.mean.compute().item(), self.trainer.callback_metrics["loss_epoch"].item()]
            self.mean.reset()
        def validation_step(self, batch):
            moment(f"validation {self.current_epoch}")
            self.log("val", [3.0, 2.0, 1.0, 2.5, 3.0, 4.0][self.current_epoch], batch_size=2)
        def train_dataloader(self):
            return Loader(Noisy(), 2, shuffle=True, collate_fn=collator())
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val"}}
    Loader = torch.utils.data.DataLoader
    loader, options = Loader(Noisy(), 2, shuffle=True, collate_fn=collator()), dict(max_epochs=6)
    if KIND == "stream":
        loader = Loader(Stream(), 2, collate_fn=collator())
    if KIND == "by steps":
        loader, options = Loader(Noisy(), 2, True, num_workers=1), dict(max_steps=40, val_check_interval=4)
    if KIND == "two loaders":
        loader = {"a": loader, "b": Loader(Noisy(), 8, shuffle=True)}
    options |= dict(enable_progress_bar=False, reload_dataloaders_every_n_epochs=2 * (KIND == "in turn"))
    options |= dict(accumulate_grad_batches=1 + (KIND == "two ranks"), devices=int(os.environ["WORLD_SIZE"]))
    def main():
        global trainer
        steps, losses = 0, []
        def count(trainer, model, outputs, *_):
            nonlocal steps
            steps += 1
            losses.append(outputs["loss"].item())
        for turn in range(1 + (KIND == "in turn")):
            model, hooks, best = Model(), Hooks(), ModelCheckpoint(monitor="val")
            callbacks = [hooks, best, LambdaCallback(on_train_batch_end=count)]
            callbacks += [EarlyStopping("val", patience=2)] * (KIND != "by steps")
            trainer = L.Trainer(callbacks=callbacks, default_root_dir=f"{OUT}/{turn}", **options)
            trainer.fit(model, None if (KIND, turn) == ("in turn", 0) else loader, Loader(Noisy(), 11))
            kept = torch.load(best.best_model_path)["state_dict"]["net.0.bias"].tolist()
            name = os.path.basename(best.best_model_path)
            result(model, name, kept, hooks.seen, model.means, steps, sum(losses))
            os.environ["STOP"] = os.environ.get("NEXT_STOP", "")
    main()
"""
HUGGING_FACE = """
    import transformers as T
    if KIND == "stream":
        sys.path.append("site-packages")
        import installed
    class Model(torch.nn.Sequential):
        batches = 0
        def forward(self, x, return_loss=True):
            moment(f"step {trainer.state.global_step}" if self.training else f"evaluation {len(hooks.seen)}")
            self.batches += self.training
            wanted = self.batches / 50 if self.training else [3, 2, 1, 5, 6, 7, 8][len(hooks.seen)] * 100
            return {"loss": (super().forward(x) - wanted).square().mean()}
    class Hooks(T.TrainerCallback):
        def __init__(self):
            self.seen = []
        def on_evaluate(self, args, state, control, **_):
            self.seen.append(state.global_step)
    options = dict(num_train_epochs=6, eval_strategy="epoch", save_strategy="epoch")
    if KIND in ("stream", "by steps"):
        options = dict(max_steps=40, eval_strategy="steps", eval_steps=9, save_steps=9)
    options |= dict(gradient_accumulation_steps=1 + (KIND == "two ranks"), report_to="none")
    options |= dict(ddp_find_unused_parameters=False)
    options |= dict(dataloader_num_workers=int(KIND == "by steps"))
    def main():
        global trainer, hooks
        steps, counter = 0, T.TrainerCallback()
        def count(*_, **__):
            nonlocal steps
            steps += 1
        counter.on_step_end = count
        for turn in range(1 + (KIND == "in turn")):
            model, hooks = Model(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)), Hooks()
            args = T.TrainingArguments(
                f"{OUT}/{turn}", per_device_train_batch_size=2, use_cpu=True, learning_rate=0.05,
                load_best_model_at_end=True, save_total_limit=2, logging_steps=7, disable_tqdm=True, **options
            )
            callbacks = [hooks, counter] + [T.EarlyStoppingCallback(2)] * (KIND != "by steps")
            data = Stream() if KIND == "stream" else Noisy()
            kind = installed.Trainer if KIND == "stream" else T.Trainer
            trainer = kind(model, args, collator(), data, Noisy(), callbacks=callbacks)
            trainer.train()
            losses = [round(it["loss"], 3) for it in trainer.state.log_history if "loss" in it]
            files = sorted(os.listdir(args.output_dir))
            result(model, hooks.seen, losses, files, trainer.state.global_step, steps)
            os.environ["STOP"] = os.environ.get("NEXT_STOP", "")
    main()
    # Gloo aborts if Python ends while its threads are tidying up.
    time.sleep(0.5)
"""
# As TRL's trainers do with what they generate.
INSTALLED = """
    import torch, transformers
    class Trainer(transformers.Trainer):
        uses = 0
        @torch.enable_grad()
        def training_step(self, model, inputs, *more):
            self.kept = self.kept if self.uses % 4 else inputs
            self.uses += 1
            return super().training_step(model, self.kept, *more)
"""


def results(output):
    found = re.findall("RESULT .*", output)
    assert found, output
    return found


def check_stops(desk, source, kind, stops):
    desk.write(PRELUDE + source)
    line, options = (
        "--auto-resume main.py",
        {"workers": {"two ranks": 2, "three ranks": 3}.get(kind, 1), "KIND": kind},
    )
    unbroken = results(output := desk.run(line, **options))
    assert "will not be exact" not in output
    shutil.rmtree(desk.home / "run")
    for stop in stops:
        desk.run(
            line, 75, **{"NEXT_STOP" if "next " in stop else "STOP": stop.removeprefix("next ")}, **options
        )
    # A save after which the training goes on must leave no trace either.
    saves = "--checkpoint-every=1ms " if kind == "stream" else ""
    assert results(desk.run(saves + line, **options)) == unbroken
    steps = [end["steps"] for end in desk.events("run_ended")]
    assert [it["first"] for it in steps[1:]] == [it["last"] + 1 for it in steps[:-1]]
    # As after a requeue in what follows the training.
    assert results(desk.run(line, **options)) == unbroken
    assert desk.events("run_ended")[-1]["steps"] is None


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "stops"),
    [
        ("in turn", ["step 15", "validation 2", "next step 40"]),
        ("by steps", ["validation 1", "step 21", "step 24"]),
        slow("stream", ["step 15", "validation 2", "step 42"]),
        slow("two loaders", ["step 13", "step 18", "validation 2"]),
        slow("two ranks", ["step 3", "validation 2", "step 13"]),
        slow("three ranks", ["step 5"]),
    ],
)
def test_lightning_ends_as_an_unbroken_run_does(desk, kind, stops):
    check_stops(desk, LIGHTNING, kind, stops)


@pytest.mark.parametrize(
    ("kind", "stops"),
    [
        ("in turn", ["step 15", "evaluation 3", "next step 40"]),
        ("stream", ["step 14", "step 21", "evaluation 2"]),
        slow("by steps", ["step 10", "evaluation 1", "step 25"]),
        slow("two ranks", ["step 3", "evaluation 2", "step 12"]),
        slow("three ranks", ["step 5"]),
    ],
)
def test_the_hugging_face_trainer_ends_as_an_unbroken_run_does(desk, kind, stops):
    desk.write(INSTALLED, "site-packages/installed.py")
    check_stops(desk, HUGGING_FACE, kind, stops)


@pytest.mark.parametrize("source", [LIGHTNING, HUGGING_FACE], ids=["Lightning", "Hugging Face"])
def test_on_fewer_ranks_the_global_batch_is_kept(desk, source):
    desk.write(PRELUDE.replace("return 22", "return 24") + source)
    desk.run("--auto-resume main.py", 75, workers=2, STOP="step 7")
    assert "accumulates 2 batch(es) to keep the global batch" in desk.run("--auto-resume main.py")
    assert desk.events("run_ended")[-1]["steps"]["last"] == 5 * 6


@pytest.mark.slow
@pytest.mark.parametrize("source", [LIGHTNING, HUGGING_FACE], ids=["Lightning", "Hugging Face"])
def test_verify_compares_the_weights(desk, source):
    desk.write(PRELUDE + source.replace("L.Trainer(", "L.Trainer(logger=L.pytorch.loggers.CSVLogger(OUT), "))
    verdict = desk.finish(desk.spawn(desk.ddpl, "verify", "--auto-resume", "main.py"))
    assert "resumes exactly" in verdict
    assert "Compared: `model`" in verdict


def test_a_script_with_no_class_of_its_own_gets_its_variables_back(desk):
    source = """
    import dataclasses, tokenizers, transformers as T
    calls = 0
    def masker():
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip("pmab", range(4))), "p"))
        tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="p", mask_token="m")
        kind = T.DataCollatorForLanguageModeling
        # With a seed, it makes a generator in each process that calls it. Old ones take no seed.
        seed = {it.name: 1 for it in dataclasses.fields(kind) if it.name == "seed"}
        return kind(tokenizer, mlm_probability=0.5, **seed)
    def main():
        samples = 0
        def loss_of(outputs, labels, **_):
            global calls
            nonlocal samples
            calls, samples = calls + 1, samples + len(labels)
            moment(f"call {calls}")
            print("MASKED", calls, labels.tolist())
            return outputs.logits.square().mean()
        model = T.GPT2LMHeadModel(T.GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1))
        args = T.TrainingArguments(OUT, max_steps=8, use_cpu=True, report_to="none")
        data = [{"input_ids": [2, 3]}] * 64
        for _ in range(2):
            T.Trainer(model, args, masker(), data, compute_loss_func=loss_of).train()
        print("RESULT", calls, samples)
    main()
    time.sleep(0.5)
    """
    desk.write(PRELUDE + source)
    output = desk.run("--auto-resume main.py", 75, STOP="call 11") + desk.run("--auto-resume main.py")
    assert results(output) == ["RESULT 16 128"]
    assert "could not be restored" not in output
    assert "collate function" not in output
    # The first trainer was not stopped, and has the same seeds.
    masks = re.findall("MASKED [0-9]+ (.*]])", output)
    assert masks[8:] == masks[:8]
    assert len({*masks}) == 8


COLLATORS = """
    import lightning as L, transformers as T, logging, tokenizers
    from random import uniform
    from torch.utils.data import DataLoader, default_collate
    sys.path.append("site-packages")
    import installed
    class Stateful(DataLoader):
        def state_dict(self):
            return {}
        def load_state_dict(self, state):
            pass
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"p": 0}, "p"))
    pad = T.DataCollatorWithPadding(T.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="p"))
    def stateless(samples):
        return {"x": default_collate(samples)["x"] + uniform(0, 1) + pad([{"input_ids": [0]}])["input_ids"]}
    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(2, 1)
        def forward(self, x):
            return {"loss": self.net(x).mean()}
        def training_step(self, batch):
            return self(**batch)["loss"]
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    def fit(name, loader):
        print("CASE", name, file=sys.stderr)
        L.Trainer(max_epochs=2, barebones=True, accelerator="cpu").fit(Model(), loader)
    def train(name, collate, **options):
        print("CASE", name, file=sys.stderr)
        args = T.TrainingArguments(OUT, max_steps=6, use_cpu=True, report_to="none", **options)
        T.Trainer(Model(), args, collate, Noisy()).train()
    fit("workers", DataLoader(Noisy(), 4, num_workers=1, collate_fn=collator()))
    fit("stateless", DataLoader(Noisy(), 4, num_workers=1, collate_fn=stateless))
    fit("stream", DataLoader(Stream(), 4, num_workers=1, collate_fn=collator()))
    fit("persistent", DataLoader(Stream(), 4, num_workers=1, persistent_workers=True, collate_fn=collator()))
    fit("ahead", Stateful(Stream(), 4, collate_fn=collator()))
    train("Trainer's workers", collator(), dataloader_num_workers=1)
    train("Trainer's stateless", stateless, dataloader_num_workers=1)
    train("unseen", installed.Collator(logging.getLogger()))
    time.sleep(0.5)
"""


def test_a_collate_function_that_cannot_resume_exactly_is_named(desk):
    installed = """
    import torch
    class Collator:
        def __init__(self, logger):
            self.logger, self.calls = logger, 0
        def __call__(self, samples):
            self.calls += 1
            return torch.utils.data.default_collate(samples)
    """
    desk.write(installed, "site-packages/installed.py")
    desk.write(PRELUDE + COLLATORS)
    cases = desk.run("--auto-resume main.py").split("CASE ")[1:]
    reasons = "will not be exact.*`collate_fn.*(worker processes|state_dict|no save finds)"
    assert {it.splitlines()[0]: re.findall(reasons, it) for it in cases} == {
        "workers": ["worker processes"],
        "stateless": [],
        "stream": [],
        "persistent": ["worker processes"],
        "ahead": ["state_dict"],
        "Trainer's workers": ["worker processes"],
        "Trainer's stateless": [],
        "unseen": ["no save finds"],
    }


def test_what_trl_has_sent_to_vllm_is_not_restored(desk):
    desk.write("""
        from ddpl._resume.ranks import Ranks
        from ddpl._trainers.script_state import ScriptState
        class Trainer:
            def __init__(self, step):
                self._step = self._last_loaded_step = self._last_vllm_sync_step = step
        def start():
            return (trainer := Trainer(-1)), ScriptState({}, {"trainer": trainer}, {}, [], [], Ranks())
        def main():
            (stopped, saving), (resumed, restoring) = start(), start()
            stopped.__init__(3)
            restoring.restore(saving.collect(), is_new_rank=False, step=3, is_final=True)
            print("RESULT", *vars(resumed).values())
        main()
    """)
    assert results(desk.run()) == ["RESULT 3 -1 -1"]


@pytest.mark.parametrize("update", ["torch.optim.SGD([weight], 1).step()", "weight.backward()"])
def test_a_script_that_it_cannot_serve_is_stopped_at_its_first_update(desk, update):
    desk.write(f"import torch\nweight = torch.ones(1, requires_grad=True)\n{update}\nprint('went on')")
    output = desk.run("--auto-resume main.py", 2)
    assert "this script trains without them" in output
    assert "went on" not in output


def test_a_job_without_the_flag_is_told_of_it(desk):
    desk.write("import os\nos.environ['SLURM_JOB_ID'] = '1'\nif True:" + PRELUDE + HUGGING_FACE)
    assert desk.run().count("With `ddpl run --auto-resume` it does") == 1
