import os

import pytest


@pytest.fixture(autouse=True)
def no_flags(monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("BYTEPS_", "SYNCBN_")):
            monkeypatch.delenv(variable)
