"""Scripts that know nothing of ddpl, through a time limit and a preemption on two nodes of two workers."""

import os
import subprocess
import sys
import textwrap

import pytest

STEPS = 200
PRELUDE = f"""
    import os, sys, time, torch
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return {STEPS} // 4 * 8
        def __getitem__(self, index):
            return {{"x": torch.rand(2) + index / 100}}
    def loss_of(output):
        # The first run must outlast its time limit.
        time.sleep("SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ)
        return output.square().mean()
    def keep(model):
        if os.environ["RANK"] == "0":
            with open(sys.argv[1], "w") as file:
                print([it.tolist() for it in model.parameters()], file=file)
    torch.manual_seed(0)
    layers = torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
"""
SCRIPTS = {
    "Hugging Face": """
    import transformers
    class Model(torch.nn.Sequential):
        def forward(self, x):
            return {"loss": loss_of(super().forward(x))}
    args = transformers.TrainingArguments(
        "results", per_device_train_batch_size=2, num_train_epochs=4, use_cpu=True,
        logging_steps=3, ddp_find_unused_parameters=False,
    )
    model = Model(*layers)
    transformers.Trainer(model, args, train_dataset=Noisy()).train()
    keep(model)
    torch.distributed.destroy_process_group()
    """,
    "Lightning": """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(*layers)
        def training_step(self, batch):
            self.log("loss", loss := loss_of(self.net(batch["x"])))
            return loss
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    place = dict(num_nodes=int(os.environ["GROUP_WORLD_SIZE"]), devices=int(os.environ["LOCAL_WORLD_SIZE"]))
    trainer = lightning.Trainer(max_epochs=4, log_every_n_steps=2, **place)
    model = Model()
    trainer.fit(model, torch.utils.data.DataLoader(Noisy(), 2, shuffle=True))
    keep(model)
    """,
    "plain": """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    sampler = torch.utils.data.DistributedSampler(data := Noisy())
    loader = torch.utils.data.DataLoader(data, 2, sampler=sampler)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss_of(model(batch["x"])).backward()
            optimizer.step()
    keep(model)
    torch.distributed.destroy_process_group()
    """,
}


@pytest.fixture
def user():
    """This Python may be where only root can read it."""
    return "root"


@pytest.fixture(scope="module", params=SCRIPTS)
def script(request, ddpl, tmp_path_factory):
    """The arguments that run it, and its weights with no Slurm and no interruption."""
    home = tmp_path_factory.mktemp("unbroken")
    (home / "main.py").write_text(textwrap.dedent(PRELUDE + SCRIPTS[request.param]))
    env = os.environ | {"PYTHON_EXEC": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

    def call(line):
        subprocess.run([ddpl, *line.split()], cwd=home, env=env, check=True, timeout=300)

    line = f"--auto-resume {home}/main.py"
    if request.param == "plain":
        call("adopt --write --nproc-per-node=2 main.py trial")
        line = f"{home}/main.py"
    call(f"run --nproc-per-node=4 {line} weights")
    return line, (home / "weights").read_text()


@pytest.mark.slow
@pytest.mark.xdist_group("torch")
@pytest.mark.parametrize("qos", ["short", "low"], ids=["time limit", "preemption"])
def test_it_loses_no_step(lab, script, qos):
    line, unbroken = script
    run = f"env OMP_NUM_THREADS=1 PYTHON_EXEC={sys.executable} ddpl run --run-dir ddpl-runs/train"
    job = lab.submit(f"-N2 -w gpu01,gpu02 --gres=gpu:2 --qos={qos}", f"srun -K {run} {line} weights")
    if qos == "low":
        lab.wait_for_work("train")
        lab.submit("-N3 --gres=gpu:2 --qos=high", "true")
    lab.finish_requeued(job, STEPS)
    assert (lab.home / "weights").read_text() == unbroken
