"""Lightning: convert the model yourself, and leave `Trainer(sync_batchnorm=...)` off.

torchrun --nproc-per-node 2 examples/lightning_train.py
"""

import os

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from syncbn_adapters.torch_distributed import convert


class Regressor(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.net = convert(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), scope="global")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05)


def main() -> None:
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=2)
    model = Regressor()
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy="ddp", devices=ranks, num_nodes=int(os.environ["WORLD_SIZE"]) // ranks, max_epochs=2, barebones=True
    )
    trainer.fit(model, loader)
    print(f"running variance {model.state_dict()['net.1.running_var'].tolist()}\n", end="")


if __name__ == "__main__":
    main()
