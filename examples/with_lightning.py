"""ddp.py in Lightning.

srun ddpl run examples/with_lightning.py --epochs 20
"""

import argparse
import os

import ddpl.lightning
import lightning
import torch
from common import Batches, dataset, network
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = network()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        # Dropout then depends on the step, so no generator needs saving.
        torch.manual_seed(self.global_step * self.trainer.world_size + self.global_rank)
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(epochs: int) -> None:
    torch.manual_seed(0)
    data, model, saver = dataset(), Classifier(), ddpl.lightning.Callback()
    # Lightning would start a loader again from its first batch, so this one asks for the step.
    batches = Batches(len(data), epochs, steps_done=lambda: model.global_step)
    trainer = lightning.Trainer(
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        strategy=DDPStrategy(find_unused_parameters=True),
        precision="16-mixed" if torch.cuda.is_available() else "bf16-mixed",
        max_steps=batches.total_steps,
        use_distributed_sampler=False,
        callbacks=[saver],
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(model, DataLoader(data, batch_sampler=batches, num_workers=1), ckpt_path=saver.newest())
    trainer.save_checkpoint(ddpl.run_dir() / "final.ckpt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args().epochs)
