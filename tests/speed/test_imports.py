"""A sidecar's memory and its time to start are mostly its imports."""

import re

from tests.support.sidecars_topics import order

NOT_NEEDED = {
    *("cloudevents", "cryptography.hazmat", "httpx2", "jinja2", "pygments"),
    *("redis", "rich.console", "sqlite3", "yaml"),
    *("onceward.api.spec", "onceward.client", "onceward.console", "onceward.demo"),
    *("onceward.observe.tracing", "onceward.testing", "onceward_handlers.common"),
}


def test_a_running_sidecar_loads_nothing_that_it_does_not_use(fleet):
    sidecar = fleet.start(env={"PYTHONVERBOSE": 1}, cold=True)
    fleet.topics.send([order("lookup", "A-1")])
    fleet.receipts(1)
    assert sidecar.get("/metrics")[0] == 200

    loaded = set(re.findall(r"^import '([\w.]+)'", sidecar.log, re.MULTILINE))
    assert {"aiokafka", "onceward.runtime.worker"} <= loaded
    assert sorted(loaded & NOT_NEEDED) == []
