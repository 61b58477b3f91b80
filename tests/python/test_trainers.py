"""The callbacks for Lightning and for the Hugging Face Trainer, on two workers."""

import signal
from pathlib import Path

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


def test_the_hugging_face_trainer_resumes_past_a_checkpoint_that_was_cut_short(desk):
    def cut_one_short():
        for name in ["trainer_state.json", "checkpoint-is-incomplete.txt"]:
            desk.write("", f"run/out/checkpoint-199/{name}")

    desk.write(HUGGING_FACE)
    train_with_and_without_a_stop(desk, "main.py", 200, cut_one_short)
    weights = [load_file(desk.home / run / "final/model.safetensors") for run in ["run", "unbroken"]]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


def test_an_evaluation_does_not_overrule_a_save(desk):
    best = 'save_strategy="best", eval_strategy="steps", eval_steps=1, metric_for_best_model="loss"'
    source = HUGGING_FACE.replace('save_strategy="no"', best).replace("max_steps=200", "max_steps=30")
    desk.write(source.replace("train_dataset=data", "train_dataset=data, eval_dataset=data[:4]"))
    desk.run("--checkpoint-every=100ms main.py", workers=2)
    assert desk.events("saved")
