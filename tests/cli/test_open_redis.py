import pytest

from onceward.app.check import Checker
from onceward.settings.load import load_settings


@pytest.mark.parametrize(
    ("default_user", "is_open"),
    [("on", True), ("off", False), (">another-password", False), ("resetkeys", False)],
)
async def test_check_fails_while_the_store_can_be_used_without_the_password(
    own_redis, default_user, is_open
):
    own_redis.call("ACL", "SETUSER", "sidecar", "on", ">its-password", "~*", "&*", "+@all")
    own_redis.call("ACL", "SETUSER", "default", default_user)
    url = own_redis.url.replace("//", "//sidecar:its-password@")
    findings = await Checker(load_settings({"redis": url}, {})).run()
    results = {it.what: it.ok for it in findings}
    assert (results["Redis"], results.get("Redis login", True)) == (True, not is_open)
