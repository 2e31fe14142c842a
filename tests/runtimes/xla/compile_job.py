"""`torch.compile(backend="openxla")` with no launch. torch_xla does not support it where replicas are threads."""

from types import SimpleNamespace

import torch
import torch_xla

from syncbn_adapters import xla
from tests.rig.oracle import TOLERANCE, assert_close, check_step, exact, make_batch, randomise

job = SimpleNamespace(rank=0, everyone=[0], device=torch_xla.device(), end_step=torch_xla.sync)
layer = randomise(xla.SyncBatchNorm(3)).to(job.device)
compiled = torch.compile(lambda half: layer(half + half), backend="openxla")
for seed in range(2):
    check_step(job, layer, [make_batch(0, (4, 3, 5), seed=seed)], call=lambda x: compiled(x / 2))

x = make_batch(0, (4, 3, 5)).x
vectors = map(exact, (layer.running_mean, layer.running_var, layer.weight, layer.bias))
expected = torch.nn.functional.batch_norm(exact(x), *vectors)
layer.eval()
with torch.no_grad():
    assert_close(compiled((x / 2).to(job.device)), expected, TOLERANCE[torch.float32])
print("the compiled model matches the oracle")
