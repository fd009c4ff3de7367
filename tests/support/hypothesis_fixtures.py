"""Property tests are seeded and quick. ONCEWARD_FUZZ_EXAMPLES=N tries N fresh examples on each."""

import os

import pytest
from hypothesis import HealthCheck, settings

EXAMPLES = int(os.environ.get("ONCEWARD_FUZZ_EXAMPLES") or 0)

settings.register_profile(
    "onceward",
    max_examples=EXAMPLES or 100,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("onceward")


def pytest_collection_modifyitems(items):
    """A long run takes as long as was asked for."""
    for item in items:
        if EXAMPLES and hasattr(getattr(item, "obj", None), "hypothesis"):
            item.add_marker(pytest.mark.timeout(0))
