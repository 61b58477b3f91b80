"""The callbacks for Lightning and for the Hugging Face Trainer, on two workers."""

import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
HUGGING_FACE = """
    import os, sys, torch, transformers, ddpl.huggingface

    transformers.set_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 20, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (1000, 8))]
    args = transformers.TrainingArguments(
        ddpl.run_dir() / "out", max_steps=200, logging_steps=5, per_device_train_batch_size=4,
        gradient_accumulation_steps=2, save_strategy="no", use_cpu=True, dataloader_num_workers=1,
    )
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[ddpl.huggingface.Callback()])
    trainer.train(resume_from_checkpoint=ddpl.huggingface.newest(args.output_dir))
    trainer.save_model(ddpl.run_dir() / "final")
    torch.distributed.destroy_process_group()
"""


def train_with_and_without_a_stop(desk, line, steps, between=lambda: None):
    desk.run(line, workers=2)
    (desk.home / "run").rename(desk.home / "unbroken")
    process = desk.start(line, workers=2)
    desk.wait_for("run/metrics.jsonl")
    desk.signal_all(process, signal.SIGTERM)
    desk.finish(process, 143)
    between()
    desk.run(line, workers=2)
    first, second = (end["steps"] for end in desk.events("run_ended"))
    assert (first["first"], second["first"], second["last"]) == (1, first["last"] + 1, steps)
    assert first["count"] + second["count"] == steps
    assert "loss" in desk.lines("metrics.jsonl")[0]


def test_lightning_resumes_to_the_same_bits(desk):
    train_with_and_without_a_stop(desk, f"{EXAMPLES}/with_lightning.py --epochs 8", 512)
    weights = [torch.load(desk.home / run / "final.ckpt")["state_dict"] for run in ["run", "unbroken"]]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_lightning_may_write_in_the_background(desk):
    desk.write("""
        import ddpl.lightning, lightning, torch
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.plugins.io import AsyncCheckpointIO
        options = dict(max_epochs=9, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        saver = ddpl.lightning.Callback()
        lightning.Trainer(callbacks=[saver], plugins=[AsyncCheckpointIO()], **options).fit(BoringModel())
        assert torch.load(saver.newest())["global_step"] == 9 * 64
    """)
    desk.run("--checkpoint-every=50ms main.py")
    assert len(desk.events("saved")) > 1


SHARDED_LIGHTNING = """
    import os, pathlib, signal, time, ddpl.lightning, lightning, torch
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Noisy(list):
        def __getitem__(self, index):
            return torch.rand(4) + index / 100

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Dropout(), torch.nn.Linear(5, 2))
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        def training_step(self, batch):
            if self.global_rank == 0 and str(self.global_step + 1) == os.environ.get("STOP"):
                agent = int(pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().split()[3])
                os.kill(agent, signal.SIGUSR1)
                time.sleep(1)
            time.sleep(0.02)
            self.log("loss", loss := self.net(batch).square().mean())
            return loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), float(os.environ.get("RATE", 0.001)))

    torch.manual_seed(0)
    model, saver = Model(), ddpl.lightning.Callback()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=ModelParallelStrategy(2, 1), max_epochs=2, callbacks=[saver],
        enable_checkpointing=False, logger=False, log_every_n_steps=5,
    )
    loader = torch.utils.data.DataLoader(Noisy(range(400)), 4, shuffle=True)
    trainer.fit(model, loader, ckpt_path=saver.newest())
    weights = {name: it.full_tensor() for name, it in model.state_dict().items()}
    torch.save(weights, ddpl.run_dir() / f"final-{trainer.global_rank}.pt")
    # Gloo aborts if Python ends while its threads are tidying up.
    time.sleep(0.5)
"""


@pytest.mark.new_trainers
def test_a_lightning_strategy_that_saves_a_directory_resumes_with_random_data(desk):
    desk.write(SHARDED_LIGHTNING)
    desk.run(workers=2)
    (desk.home / "run").rename(desk.home / "unbroken")
    # The first is an epoch's last batch.
    for stop in ["50", "70"]:
        desk.run(workers=2, code=75, STOP=stop)
    desk.run(workers=2)
    assert [end["steps"]["count"] for end in desk.events("run_ended")] == [50, 20, 30]
    assert (desk.home / "run/checkpoints/step-100.ckpt").is_dir()
    torch.testing.assert_close(
        *(torch.load(desk.home / run / "final-0.pt") for run in ["run", "unbroken"]), rtol=0, atol=0
    )
    (desk.home / "run").rename(desk.home / "parent")
    output = desk.run("--from=parent@70 main.py", 2, workers=2, RATE="0.1")
    assert "--from cannot give ModelParallelStrategy new rates" in output


@pytest.mark.new_trainers
def test_lightning_leaves_a_sampler_of_the_users_own_to_go_on_by_itself(desk):
    own = """
    class Own:
        def __iter__(self):
            return ([step] * 4 for step in range(model.global_step, 100))
    """
    source = SHARDED_LIGHTNING.replace("torch.rand(4)", "torch.ones(4)").replace("torch.nn.Dropout(), ", "")
    source = source.replace("4, shuffle=True", "batch_sampler=Own()").replace("max_epochs=2", "max_steps=100")
    source = source.replace("logger=False", "logger=False, use_distributed_sampler=False")
    desk.write(own.rstrip(" ") + source)
    train_with_and_without_a_stop(desk, "main.py", 100)
    torch.testing.assert_close(
        *(torch.load(desk.home / run / "final-0.pt") for run in ["run", "unbroken"]), rtol=0, atol=0
    )


def test_the_hugging_face_trainer_resumes_past_a_checkpoint_that_was_cut_short(desk):
    def cut_one_short():
        for name in ["trainer_state.json", "checkpoint-is-incomplete.txt"]:
            desk.write("", f"run/out/checkpoint-199/{name}")

    desk.write(HUGGING_FACE)
    train_with_and_without_a_stop(desk, "main.py", 200, cut_one_short)
    weights = [load_file(desk.home / run / "final/model.safetensors") for run in ["run", "unbroken"]]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


@pytest.mark.new_trainers
def test_ddpls_saves_rotate_apart_from_the_trainers_own(desk):
    best = 'save_strategy="best", eval_strategy="steps", eval_steps=1, metric_for_best_model="loss"'
    source = HUGGING_FACE.replace('save_strategy="no"', f"{best}, save_total_limit=1").replace(
        "max_steps=200", "max_steps=30"
    )
    desk.write(source.replace("train_dataset=data", "train_dataset=data, eval_dataset=data[:4]"))
    desk.run("--checkpoint-every=100ms main.py", workers=2)
    assert desk.events("saved")
    assert [len([*desk.home.glob(f"run/out/{it}-*")]) for it in ["checkpoint", "_ddpl/step"]] == [1, 3]


def test_a_lightning_that_is_too_old_gets_one_sentence(desk):
    desk.write("""
        import lightning.pytorch
        lightning.pytorch.__version__ = "2.0.9"
        import ddpl.lightning
    """)
    output = desk.run(code=1)
    assert "ddpl's callback needs Lightning 2.1 or later, and this is 2.0.9." in output
    assert "Traceback" not in output
