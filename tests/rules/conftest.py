import pytest

from tests.rules.bank import Bank


@pytest.fixture
def bank():
    return Bank()
