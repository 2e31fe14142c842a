import importlib

import pytest


@pytest.fixture
def driver(request):
    return importlib.import_module(request.config.option.driver)
