"""Running the code blocks of docs/recipes.md, and the one process that they are compared with."""

import re
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tests.rig.oracle import assert_close, make_batch, randomise

PAGE = Path(__file__).resolve().parents[3] / "docs/recipes.md"  # ranks import this file through a link
TOLERANCE = 1e-10
LEARNING_RATE = 0.1


def run_recipe(heading, **names):
    """Run the code under that heading, which finds `names` defined. Returns the names as it leaves them."""
    before, section = PAGE.read_text().split(f"\n## {heading}\n")
    [block] = re.finditer(r"```python\n(.*?)```", section.split("\n## ")[0], re.DOTALL)
    lines_above = before.count("\n") + 2 + section.count("\n", 0, block.start(1))  # for tracebacks to quote the page
    names = {"device": "cpu", **names}
    exec(compile("\n" * lines_above + block[1], str(PAGE), "exec"), names)
    return names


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
