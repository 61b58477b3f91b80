"""ddp.py in Lightning.

srun ddpl run examples/with_lightning.py --epochs 20
"""

import argparse
import os

import ddpl.lightning
import lightning
import torch
from common import BATCH_SIZE, dataset, network
from torch import Tensor, nn
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = network()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(epochs: int) -> None:
    torch.manual_seed(0)
    data, model, saver = dataset(), Classifier(), ddpl.lightning.Callback()
    loader = DataLoader(data, BATCH_SIZE // int(os.environ["WORLD_SIZE"]), shuffle=True, num_workers=1)
    trainer = lightning.Trainer(
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        precision="16-mixed" if torch.cuda.is_available() else "bf16-mixed",
        max_epochs=epochs,
        callbacks=[saver],
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(model, loader, ckpt_path=saver.newest())
    trainer.save_checkpoint(ddpl.run_dir() / "final.ckpt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    main(parser.parse_args().epochs)
