"""The driver for torch.distributed over Gloo, and the model for those of other runtimes.

A driver may also have a `DEVICE`, `SWEEPS` of its own, `MORE_LAYOUTS` for `--full`, and `MOVES_BYTES_ONLY` if the layer
computes as it does here. That spares it the other kernel sets and the tests marked `layer_only`.
"""

import os

ADAPTER = "syncbn_adapters.torch_distributed"
LAYOUTS = ["2", "2+2"]  # ranks on each node


def nodes(layout):
    """The node of each rank."""
    return [node for node, size in enumerate(layout.split()[0].split("+")) for _ in range(int(size))]


def launch(layout, worker):
    """The commands that start the cluster, each with its variables. These are torchrun's, without its start-up time."""
    placed = nodes(layout)
    return [
        (worker, {"RANK": str(rank), "WORLD_SIZE": str(len(placed)), "GROUP_RANK": str(node)})
        for rank, node in enumerate(placed)
    ]


def start(folder, backend="gloo"):
    """Initialise the runtime in a worker, and return its rank."""
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=rank, world_size=size)
    return rank


def distribute(model, optimizer):
    """The model and optimizer that average gradients over all ranks."""
    from torch.nn.parallel import DistributedDataParallel

    return DistributedDataParallel(model), optimizer
