"""A provider, and a fleet of real sidecars that charge orders at it."""

import pytest


@pytest.fixture
def provider():
    """A running `provider.Provider`."""
    from tests.support.provider import Provider

    with Provider() as running:
        yield running


@pytest.fixture
def fleet(kafka, redis_url, namespace, tmp_path, provider):
    """A `sidecars.Fleet` with no sidecar started. Those that the test starts are killed after."""
    from tests.support.sidecars import Fleet

    with Fleet(kafka, redis_url, namespace, tmp_path, provider) as made:
        yield made
