"""Running a script under the real torchrun, on loopback."""

import socket
import subprocess
import sys

from tests.rig.cluster import clean_environment


def launchers(node_sizes):
    """The start of each node's command."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher += ["--local-addr=127.0.0.1", f"--nnodes={len(node_sizes)}"]
    return [[*launcher, f"--nproc-per-node={size}", f"--node-rank={node}"] for node, size in enumerate(node_sizes)]


def torchrun(*command, nodes=({},), ranks=2):
    """One real torchrun for each node, with that node's variables. Returns each one's exit code, stdout and stderr."""
    processes = [
        subprocess.Popen(
            [*launcher, *command],
            env=clean_environment(CUDA_VISIBLE_DEVICES="", **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for launcher, variables in zip(launchers([ranks] * len(nodes)), nodes)
    ]
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return [(process.returncode, *output) for process, output in zip(processes, outputs)]
