import pytest
from simulated import Device


@pytest.fixture(scope="module")
def device():
    return Device()
