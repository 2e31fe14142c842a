"""What the drivers of Horovod and BytePS share, and whole jobs under their launchers."""

import subprocess
import sys
from pathlib import Path

from tests.rig.cluster import ROOT, clean_environment

ISOLATE = str(ROOT / "tests/runtimes/isolate")


def node_sizes(layout):
    return [int(size) for size in layout.split()[0].split("+")]


def rank_command(layout, command):
    """In an "unwatched" layout the launcher does not notice a death, so that a test can see what the survivors do."""
    if "unwatched" not in layout:
        return command
    return [str(Path(__file__).with_name("outlive")), *command]


def module_command(module, *arguments):
    return [sys.executable, "-m", module, *arguments]


def run_command(command, folder, **variables):
    """The output of a command that must succeed. From `folder` it can import the tests, but no sources beside them."""
    (folder / "tests").symlink_to(ROOT / "tests")
    environment = clean_environment(TIME_LIMIT="200", **variables)
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    return done.stdout


def run_job(driver, layout, command, folder, **variables):
    """Run `command` as every rank. The variables are the launcher's, which must pass them on."""
    ((launcher, launchers_variables),) = driver.launch(layout, command)
    return run_command(launcher, folder, **launchers_variables, **variables)
