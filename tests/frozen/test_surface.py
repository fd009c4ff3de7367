import pytest

from tests.frozen.surface import PARTS, recorded


@pytest.mark.parametrize("part", PARTS)
def test_the_public_surface_is_as_recorded(part):
    now, promised = set(PARTS[part]()), recorded(part)
    assert sorted(promised - now) == [], "users rely on these, so they must stay"
    assert sorted(now - promised) == [], "to promise these for good: python -m tests.frozen.surface"
