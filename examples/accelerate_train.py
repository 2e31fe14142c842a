"""Accelerate: convert the model before `prepare`.

torchrun --nproc-per-node 2 examples/accelerate_train.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from syncbn_adapters.torch_distributed import convert


def main() -> None:
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=2)
    model = convert(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), scope="global")
    replica, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.05), loader)
    for _ in range(2):
        for x, target in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.mse_loss(replica(x), target))
            optimizer.step()
    print(f"running variance {model.state_dict()['1.running_var'].tolist()}\n", end="")
    accelerator.end_training()


if __name__ == "__main__":
    main()
