import pytest

from syncbn_adapters._native import MISSING, extension
from tests.native.arrays import DTYPES

assert not MISSING, MISSING


@pytest.fixture(scope="module", params=extension._instruction_sets())
def instruction_set(request):
    best = extension.instruction_set()
    extension._use_instruction_set(request.param)
    yield request.param
    extension._use_instruction_set(best)


@pytest.fixture(scope="module", params=DTYPES, ids=lambda dtype: dtype.name)
def dtype(request, instruction_set):
    """Each dtype, on each instruction set that this CPU has."""
    return request.param
