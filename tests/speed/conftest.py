import pytest

from tests.rules.bank import Bank
from tests.speed.pods import pods_on


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
async def pods(own_redis):
    async with pods_on(own_redis) as pods:
        yield pods
