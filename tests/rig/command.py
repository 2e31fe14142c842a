"""Running the `syncbn` command."""

import subprocess
import sys
from pathlib import Path

from tests.rig.cluster import clean_environment

SYNCBN = str(Path(sys.executable).with_name("syncbn"))


def run(*command, cwd, **variables):
    (cwd / "temporary").mkdir(exist_ok=True)
    environment = clean_environment(CUDA_VISIBLE_DEVICES="", TMPDIR=str(cwd / "temporary"), **variables)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200)
    assert not list((cwd / "temporary").glob("syncbn*"))
    return done


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("syncbn")]
