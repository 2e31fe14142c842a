"""A step whose results are looked at later, so that the host can run ahead of its device."""

import torch

from tests.rig.oracle import TOLERANCE, assert_close, exact, joined_norm, make_batch


class LaterStep:
    """Its tensors are on the device before it runs. It can also be captured, and replayed on other data."""

    def __init__(self, job, layer, group=None, seed=0):
        self._job, self._layer, self._group = job, layer, list(group or job.everyone)
        self.x, self.dy = (torch.empty(self._shape(job.rank), device=job.device) for _ in range(2))
        self.x.requires_grad_()
        self.fill(seed)

    def _shape(self, rank):
        return rank + 2, self._layer.num_features, 4

    def fill(self, seed):
        self._batches = {rank: make_batch(rank, self._shape(rank), seed=seed) for rank in self._group}
        for tensor, values in zip((self.x, self.dy), self._batches[self._job.rank]):
            tensor.detach().copy_(values)

    def __call__(self):
        self.y = self._layer(self.x)
        [self.dx] = torch.autograd.grad(self.y, self.x, self.dy)
        return self

    def captured(self, stream=None):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self()
        return graph

    def check(self):
        size, mine = len(self._group), self._group.index(self._job.rank)
        inputs = [exact(batch.x).requires_grad_() for batch in self._batches.values()]
        outputs = joined_norm(
            inputs, [None] * size, [exact(self._layer.weight)] * size, [exact(self._layer.bias)] * size
        )
        torch.autograd.backward(outputs, [exact(batch.dy) for batch in self._batches.values()])
        assert_close(self.y, outputs[mine], TOLERANCE[torch.float32], "the output")
        assert_close(self.dx, inputs[mine].grad, TOLERANCE[torch.float32], "the input gradient")


def warm_layer(job, width=3, **options):
    """One that has taken a step, so that nothing is left to set up."""
    layer = job.layer(width, **options)
    LaterStep(job, layer, job.my_node if options.get("scope") == "node" else None)().check()
    return layer
