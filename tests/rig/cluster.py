"""pytest's side of a cluster: it starts the ranks and talks to them over a Unix socket, apart from any runtime."""

import contextlib
import importlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

from tests.rig.forked import Forked

ROOT = Path(__file__).parents[2]
START_LIMIT = 120
TEST_LIMIT = 240


def clean_environment(**variables):
    """This process's environment without the user's own syncbn settings, for ranks that share few cores."""
    ours = ("BYTEPS_SYNC_BN", "BYTEPS_SKIP_SYNC", "SYNCBN_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return {**kept, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), **variables}


class Cluster:
    def __init__(self, driver, layout):
        self.driver = driver
        self.layout = layout
        self._folder = Path(tempfile.mkdtemp(prefix="syncbn-test-"))
        self._processes, self._ranks = [], []
        try:
            self._start(driver)
        except BaseException:
            self.stop()
            raise

    def _start(self, driver_name):
        driver = importlib.import_module(driver_name)
        arguments = [driver_name, self.layout, str(self._folder)]
        worker = [sys.executable, "-m", "tests.rig.worker", *arguments]
        # These alone: with the whole checkout on their path, ranks would not import the installed syncbn_core.
        for package in ("tests", "benchmarks"):
            (self._folder / package).symlink_to(ROOT / package)
        path = os.pathsep.join(filter(None, [str(self._folder), os.environ.get("PYTHONPATH")]))
        with socket.socket(socket.AF_UNIX) as listener, open(self._folder / "log", "ab") as log:
            listener.bind(str(self._folder / "socket"))
            listener.listen(64)
            for command, variables in driver.launch(self.layout, worker):
                environment = clean_environment(PYTHONPATH=path, **variables)
                if command == worker:
                    process = Forked(arguments, environment, self._folder, log.name)
                else:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                    process = subprocess.Popen(
                        command, env=environment, cwd=self._folder, start_new_session=True, **streams
                    )
                self._processes.append(process)
            ranks, deadline = {}, time.monotonic() + START_LIMIT
            while len(ranks) < len(driver.nodes(self.layout)):
                if select.select([listener], [], [], 0.1)[0]:
                    connection = Connection(listener.accept()[0].detach())
                    ranks[connection.recv()] = connection
                elif time.monotonic() > deadline or any(process.poll() is not None for process in self._processes):
                    raise RuntimeError(f"the {self.layout} cluster did not start\n{self._log()}")
        self._ranks = [ranks[rank] for rank in range(len(ranks))]

    def run(self, module, function, arguments, variables):
        """Call the function on every rank. Returns what went wrong, or None."""
        for connection in self._ranks:
            connection.send((module, function, arguments, variables))
        running, shared, deadline = list(self._ranks), {}, time.monotonic() + TEST_LIMIT
        while running:
            ready = wait(running, deadline - time.monotonic())
            if not ready:
                late = [self._ranks.index(connection) for connection in running]
                return f"ranks {late} did not finish in {TEST_LIMIT} s\n{self._log()}"
            for connection in ready:
                rank = self._ranks.index(connection)
                try:
                    kind, value = connection.recv()
                except (EOFError, OSError):
                    return f"rank {rank} died\n{self._log()}"
                if kind == "failed":
                    return f"on rank {rank}:\n{value}\n{self._log()}"
                if kind == "passed":
                    running.remove(connection)
                else:
                    shared[rank] = value
            if running and len(shared) == len(running):
                for connection in running:
                    connection.send([shared[rank] for rank in sorted(shared)])
                shared = {}
        return None

    def _log(self):
        return "output of the ranks:\n" + (self._folder / "log").read_text(errors="replace")[-4000:]

    def stop(self):
        for connection in self._ranks:
            connection.close()
        # Each launcher leads a process group of its own. Ask first, so that it can end what it started elsewhere.
        for number in (signal.SIGTERM, signal.SIGKILL):
            for process in self._processes:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
        shutil.rmtree(self._folder, ignore_errors=True)
