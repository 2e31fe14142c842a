"""What `torch.cuda` and `torch._C._cuda_*` answer, which a CPU build leaves out or refuses."""

import importlib.metadata
import time
import warnings
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.cuda_emulated.emulation import streams
from tests.cuda_emulated.emulation.device import native

NCCL = "standinccl"  # Gloo as a backend that, like NCCL, takes CUDA tensors and no others
_CAPABILITIES = [(9, 0), (13, 0)]  # the second device is newer than any NVRTC of CUDA 12
_collectives = torch.library.Library("c10d", "IMPL")


def _index(device=None):
    return torch.cuda._get_device_index(device, optional=True)


def _properties(device=None):
    major, minor = _CAPABILITIES[_index(device)]
    return SimpleNamespace(name="emulated", major=major, minor=minor, multi_processor_count=132, total_memory=2**33)


def _exchange_device(index):
    return -1 if index < 0 else native().exchange_device(index)


class _Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity or {"device": torch.device("cuda", _index(device))})

    @property
    def cuda_stream(self):
        return self.stream_id


class _Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, "cuda", **options)

    def record(self, stream=None):
        with torch.cuda.stream(stream):
            streams.submit(lambda: setattr(self, "_time", time.perf_counter()))
        super().record(stream or _current_stream())

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def _current_stream(device=None):
    index = _index(device)
    kind = torch.accelerator.current_stream(index).device_type
    return _Stream(stream_id=native().current_stream(index), device_index=index, device_type=kind)


def _new_storage(cls, *size, **options):
    """For copies and pickles."""
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(size or 0, dtype=torch.uint8, **options).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *size, **options)


def _stand_in_for_nccl(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _new_group(*arguments, backend=None, **options):
    return dist.distributed_c10d.new_group(*arguments, backend=NCCL if backend == "nccl" else backend, **options)


def _allreduce(tensors, group, operation, *_):
    """Gloo's for CUDA is not in a CPU build. Its other collectives are."""
    options, backend = dist.AllreduceOptions(), dist.ProcessGroup.unbox(group)._get_backend(torch.device("cuda"))
    options.reduceOp = dist.ReduceOp.RedOpType(operation.op())
    allowed = native().let_host_wait(True)
    on_host = [tensor.cpu() for tensor in tensors]
    (work := backend.allreduce(on_host, options)).wait()
    for tensor, total in zip(tensors, on_host):
        tensor.copy_(total)
    native().let_host_wait(allowed)
    return tensors, work.boxed()


def install():
    with warnings.catch_warnings(action="ignore"):  # of the override
        _collectives.impl("allreduce_", _allreduce, "CUDA")
    dist.Backend.register_backend(NCCL, _stand_in_for_nccl, devices=["cuda"])
    dist.new_group = _new_group
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.version.cuda = ".".join(importlib.metadata.version("nvidia-cuda-nvrtc-cu12").split(".")[:2])
    vars(torch._C).update(
        _cuda_getDevice=lambda: native().current_device(),  # Dynamo hashes these, which a ctypes function refuses
        _cuda_setDevice=_exchange_device,
        _cuda_getCurrentRawStream=lambda index: native().current_stream(index),
        _cuda_isCurrentStreamCapturing=streams.is_capturing,
        _cuda_synchronize=torch.accelerator.synchronize,
    )
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = torch._C._cuda_isCurrentStreamCapturing
    vars(torch.cuda).update(
        _initialized=True,
        default_generators=(torch.Generator(),) * native().device_count(),  # random operators use the CPU's
        is_available=lambda: True,
        device_count=lambda: native().device_count(),
        get_device_properties=_properties,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # Dynamo wants two functions
        set_sync_debug_mode=lambda mode: native().let_host_wait(mode not in ("error", 2)),
        get_sync_debug_mode=lambda: 0 if native().host_may_wait_now() else 2,
        memory_allocated=lambda device=None: native().live_bytes(),
        max_memory_allocated=lambda device=None: native().most_bytes(),
        reset_peak_memory_stats=lambda device=None: native().reset_most_bytes(),
        _sleep=streams.sleep,
        CUDAGraph=streams.Graph,
        graph=streams.capture,
        Stream=_Stream,
        Event=_Event,
        current_stream=_current_stream,
        set_stream=torch.accelerator.set_stream,
    )
