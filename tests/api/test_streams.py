"""Readers of the stream of changes that do not keep up."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pytest

from onceward.api import feed
from onceward.api.feed import MISSED, Entry, Feed
from onceward.client.clients import read_changes
from onceward.errors import Unavailable
from tests.api.desk import new_order, open_desk
from tests.api.test_connections import connect, get


def read_all(shared, reader):
    return b"".join(iter(lambda: shared.read(reader, shared.end), b""))


def test_readers_get_whole_events_of_their_types_and_only_a_slow_one_is_dropped(monkeypatch):
    monkeypatch.setattr(feed, "MAX_BYTES", 100_000)
    shared, dropped = Feed(), []
    sizes = (1, 16_383, 16_384, 16_385, 40_000)
    with (
        shared.reader(lambda it: it.type == "a", lambda: dropped.append("quick")) as quick,
        shared.reader(lambda it: True, lambda: dropped.append("slow")) as slow,
    ):
        for n, size in enumerate(sizes):
            event = bytes([n]) * size
            shared.extend([Entry(event, "a", "a"), Entry(b"other", "b", "b"), MISSED])
            assert read_all(shared, quick) == event + MISSED.event
        assert dropped == []
        shared.extend([Entry(b"x" * 20_000, "b", "b")])
        assert (dropped, read_all(shared, slow)) == (["slow"], b"")
    assert not shared._entries


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="/proc")
def test_slow_watchers_share_one_copy_and_learn_that_they_were_dropped(tmp_path):
    count, size = 170, 240_000  # More than the feed holds.
    with ThreadPoolExecutor() as pool, open_desk(tmp_path, cold=True) as desk, ExitStack() as stack:

        def peak_mb():
            status = Path(f"/proc/{desk.sidecar.process.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024

        watchers = [connect(desk.sidecar.port, get("/v1/changes")) for _ in range(100)]
        assert {stack.enter_context(it).recv(12)[9:] for it in watchers} == {b"200"}
        slow, quick = (
            read_changes(stack.enter_context(desk.http.stream("GET", "/v1/changes")), one=False)
            for _ in range(2)
        )
        ended = ((it.key, len(str(it.result))) for it in quick if it.ended)
        heard, before = pool.submit(lambda: dict(islice(ended, count + 1))), peak_mb()
        for n in range(count):
            key = {"actionkey": str(n)}
            assert desk.propose("desk.echo", "x" * size, attributes=key, wait=60).status_code == 200
        order = new_order()
        desk.propose("shop.lookup", order, wait=60)

        assert list(heard.result(60).values()).count(size) == count
        assert desk.effects(order) == 1
        assert peak_mb() - before < 100
        with pytest.raises(Unavailable, match=r"changes may be missed \((Remote|Read)"):
            list(slow)
