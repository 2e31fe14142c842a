"""Third-party process-group backends that take one kind of device. Gloo moves their bytes, out of torch's sight."""

import os

import torch
import torch.distributed as dist

from tests.custom_device.toy_device import unwrap


class _Work(dist.Work):
    """Its results appear only in `wait`, which takes no time limit."""

    def __init__(self, work, deliver):
        super().__init__()
        self._work, self._deliver = work, deliver

    def wait(self):
        self._work.wait()
        self._deliver()
        return True


class ListOnly(dist.ProcessGroup):
    """The allgather into a list, and no other collective."""

    def __init__(self, device_type, store, rank, size, timeout):
        super().__init__(rank, size)
        self._device_type = device_type
        self._wire = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return type(self).__name__.lower()

    def allgather(self, outputs, inputs, options=None):
        return self._gather(inputs[0], lambda rows: [self._memory(o).copy_(row) for o, row in zip(outputs[0], rows)])

    def _gather(self, tensor, deliver):
        memory = self._memory(tensor)
        rows = [torch.empty_like(memory) for _ in range(self.size())]
        return _Work(self._wire.allgather([rows], [memory]), lambda: deliver(rows))

    def _memory(self, tensor):
        if tensor.device.type != self._device_type:
            raise RuntimeError(f"{self.getBackendName()} does not support {tensor.device.type} tensors")
        return unwrap(tensor)


class WithAllreduce(ListOnly):
    def allreduce(self, tensors, options=None):
        return self._gather(tensors[0], lambda rows: self._memory(tensors[0]).copy_(torch.stack(rows).sum(0)))


def start(folder, device_type):
    """Initialise torch.distributed with `ListOnly`, and return the rank."""
    for backend in (ListOnly, WithAllreduce):
        dist.Backend.register_backend(
            backend.__name__.lower(),
            lambda *given, backend=backend: backend(device_type, *given),
            devices=[device_type],
        )
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("listonly", init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    return rank
