"""Running the code blocks of docs/recipes.md, and the one process that they are compared with."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tests.rig.manual import run_block
from tests.rig.oracle import assert_close, make_batch, randomise

TOLERANCE = 1e-10
LEARNING_RATE = 0.1


def run_recipe(heading, **names):
    return run_block("recipes.md", heading, **{"device": "cpu", **names})


def as_under_torchrun(job):
    """The variables by which a library finds that its ranks are running already."""
    job.set(LOCAL_RANK=str(job.my_node.index(job.rank)), LOCAL_WORLD_SIZE=str(len(job.my_node)))
    job.set(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(4, 4), randomise(nn.BatchNorm1d(4)), nn.SiLU()) for _ in range(2))
        self.blocks = nn.Sequential(*blocks).double()

    def forward(self, x):
        return self.blocks(x)


def samples(ranks, seed=0):
    """The inputs and targets of those ranks, four of each rank."""
    batches = [make_batch(rank, (4, 4), torch.float64, seed=seed) for rank in ranks]
    return torch.cat([batch.x for batch in batches]), torch.cat([batch.dy for batch in batches])


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for x, target in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_state(model, reference):
    state = model.state_dict()
    assert state.keys() == reference.state_dict().keys()
    for name, expected in reference.state_dict().items():
        assert_close(whole(state[name]), expected, TOLERANCE, name)
