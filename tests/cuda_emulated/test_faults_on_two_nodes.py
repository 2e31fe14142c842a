"""The contract's faults on two nodes under Gloo, where the messages between them pass through the hosts."""

import pytest

from tests.contract.test_faults import *  # noqa: F403

pytestmark = pytest.mark.layout("2+2")
