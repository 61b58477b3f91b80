"""What each version of the callbacks has stored goes on. Each fixture was stopped after 3 steps of 16."""

import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
PRELUDE = """
    import os, pathlib, signal, time, ddpl, torch
    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.register_buffer("uses", torch.zeros(16))
        def forward(self, x):
            self.uses[x] += 1
            if str(int(self.uses.sum())) == os.environ.get("STOP"):
                agent = int(pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().split()[3])
                os.kill(agent, signal.SIGUSR1)
                time.sleep(1)
            return {"loss": super().forward(x[:, None].float()).mean()}
    net, data = Net(), [{"x": index} for index in range(16)]
"""
SCRIPTS = {
    "lightning": """
    import ddpl.lightning, lightning
    class Model(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)
    model, saver = Model(), ddpl.lightning.Callback("stored")
    model.net = net
    trainer = lightning.Trainer(max_epochs=2, callbacks=[saver], logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(data, 2, shuffle=True), ckpt_path=saver.newest())
    """,
    "hugging-face": """
    import ddpl.huggingface, transformers
    args = transformers.TrainingArguments(
        "stored", per_device_train_batch_size=2, num_train_epochs=2, use_cpu=True, report_to="none"
    )
    trainer = transformers.Trainer(net, args, train_dataset=data, callbacks=[ddpl.huggingface.Callback()])
    trainer.train(resume_from_checkpoint=ddpl.huggingface.newest("stored"))
    """,
}
END = """
    assert net.uses.tolist() == [2] * 16, net.uses
"""


@pytest.mark.parametrize("fixture", ["lightning-1", "lightning-2", "hugging-face-1"])
def test_a_stored_checkpoint_goes_on_with_the_samples_that_were_left(desk, fixture):
    shutil.copytree(FIXTURES / fixture, desk.home / "stored")
    desk.write(PRELUDE + SCRIPTS[fixture[:-2]] + END)
    desk.run()
    [end] = desk.events("run_ended")
    assert (end["steps"]["first"], end["steps"]["last"]) == (4, 16)


def test_stored_seeds_are_given_again(desk):
    desk.write("import torch\nprint('seed', torch.initial_seed())")
    desk.run()
    shutil.copy(FIXTURES / "seeds-1.json", desk.home / "run/seeds.json")
    assert "seed 12345678901234567890\n" in desk.run()
