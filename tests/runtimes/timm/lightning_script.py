"""A script with Lightning's `sync_batchnorm=True`. Lightning starts the second rank by running this file again."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.runtimes.timm.recipes import LEARNING_RATE, Network, assert_same_state, samples, train


class Regressor(Network, lightning.LightningModule):
    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LEARNING_RATE)


if __name__ == "__main__":
    model, data = Regressor(), samples([0, 1])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=3, sync_batchnorm=True, **quiet)
    trainer.fit(model, DataLoader(TensorDataset(*data), batch_size=4))
    assert_same_state(model, train(Network(), [data] * 3))
    print(f"rank {trainer.global_rank} matches")
