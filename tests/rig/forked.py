"""Ranks that need no launcher are forked from one server, since importing torch takes longer than most tests."""

import multiprocessing
import os

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])


class Forked:
    """A worker, with as much of `subprocess.Popen` as a cluster uses. It leads a process group of its own."""

    def __init__(self, arguments, environment, folder, log):
        self._process = _CONTEXT.Process(target=_work, args=(arguments, environment, folder, log))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)


def _work(arguments, environment, folder, log):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # as in a new process
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    from tests.rig import worker

    worker.main(*arguments)
