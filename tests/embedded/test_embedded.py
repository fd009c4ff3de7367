"""`Embedded` answers as a sidecar's client does."""

import asyncio
import json
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from onceward import ActionError, action, conversation, resource
from onceward.client import Conflict, Refused, Unavailable
from onceward.embedded import Embedded
from onceward.errors import SetupError
from tests.support import warm
from tests.support.sidecars import environment


def declare(ledger, before=lambda: None, **options):
    @action("shop.refund", key="order", **options)
    def refund(order: str, cents: int = 5) -> int:
        before()
        ledger.append(order)
        return cents

    return refund


def test_it_has_the_clients_methods(tmp_path):
    with Embedded(declare([]), data_dir=tmp_path) as onceward:
        with onceward.changes(type="shop.refund") as changes:
            first = onceward.submit("shop.refund", {"order": "a/b ü"}, wait=30)
            assert next(it for it in changes if it.ended).id == first.id
        assert (first.answer, first.result) == ("accepted", 5)
        assert onceward.find("shop.refund", "a/b ü") == onceward.get(first.id)
        assert onceward.find("shop.refund", "other") is None
        assert onceward.cancel(first.id).state == "succeeded"
        onceward.cancel_by_key("shop.refund", "late")
        assert onceward.submit("shop.refund", {"order": "late"}).state == "canceled"
        with pytest.raises(Conflict):
            onceward.submit("shop.refund", {"order": "a/b ü", "cents": 6})
        with pytest.raises(Refused, match="other"):
            onceward.submit("shop.other", {})
    with pytest.raises(Unavailable, match="closed"):
        onceward.types()


async def test_an_async_stream_of_changes_ends_with_the_action(tmp_path):
    async with Embedded(declare([]), data_dir=tmp_path) as onceward:
        proposed = await onceward.submit("shop.refund", {"order": "A-1"})
        async with onceward.changes(id=proposed.id) as changes:
            assert [it.state async for it in changes][-1] == "succeeded"


def test_threads_share_it(tmp_path):
    refund = declare(ledger := [])
    with Embedded(refund, data_dir=tmp_path), ThreadPoolExecutor(8) as pool:
        assert set(pool.map(refund, "abcd" * 8)) == {5}
    assert sorted(ledger) == list("abcd")


def test_a_caller_who_waits_at_the_close_gets_the_result(tmp_path):
    sending, release = threading.Event(), threading.Event()
    refund = declare([], lambda: (sending.set(), release.wait(30)))
    with ThreadPoolExecutor(1) as pool:
        with Embedded(refund, data_dir=tmp_path):
            call = pool.submit(refund, "A-1")
            assert sending.wait(30)
            threading.Timer(0.05, release.set).start()
        assert call.result() == 5


def test_a_thread_that_outlives_the_close_is_not_sent_again(tmp_path):
    sending, release, sends = threading.Event(), threading.Event(), []

    def hang_once():
        sends.append(1)
        if len(sends) == 1:
            sending.set()
            release.wait(30)

    refund = declare(ledger := [], hang_once, timeout=0.5, settle=0.01)
    refund.lookup(lambda key: [5 for _ in ledger])
    settings = {"data_dir": tmp_path, "lease": 1, "max_skew": 0.2, "reconcile_budget": 0.1}
    try:
        with Embedded(refund, shutdown_timeout=1, **settings) as onceward:
            proposed = onceward.submit("shop.refund", {"order": "A-1"})
            assert sending.wait(30)
        with Embedded(refund, **settings) as onceward:
            assert onceward.get(proposed.id, wait=30, until="blocked").state == "unknown"
    finally:
        release.set()
    assert sends == [1]


def test_an_unknown_names_the_result_that_did_not_fit(tmp_path):
    @action("shop.refund", key="order")
    def refund(order: str) -> dict:
        return None

    with Embedded(refund, data_dir=tmp_path), pytest.raises(ActionError, match="declared type"):
        refund("A-1")


def test_a_call_that_outlasts_its_wait_goes_on(tmp_path):
    release = threading.Event()
    refund = declare(ledger := [], lambda: release.wait(30), wait=0)
    with Embedded(refund, data_dir=tmp_path) as onceward:
        with pytest.raises(ActionError, match="under way") as raised:
            refund("A-1")
        release.set()
        assert onceward.get(raised.value.id, wait=30).result == refund("A-1") == 5
    assert ledger == ["A-1"]


def test_it_logs_only_through_its_own_standard_logger(tmp_path, caplog, capfd):
    refund = declare([], lambda: 1 / 0)
    with caplog.at_level(logging.INFO), Embedded(refund, data_dir=tmp_path):
        refund.tool("A-1")
    assert {it.name for it in caplog.records} == {"onceward"}
    assert "event='unknown'" in caplog.text
    assert tuple(capfd.readouterr()) == ("", "")


def test_what_cannot_work_is_refused_and_leaves_nothing_open(tmp_path, monkeypatch):
    @resource
    def broken():
        yield 1 / 0

    monkeypatch.delenv("ONCEWARD_URL", raising=False)
    monkeypatch.chdir(tmp_path)
    refund = declare([], uses=[broken])
    for mistake, words in [
        (lambda: Embedded(refund, kafka="127.0.0.1:1"), "takes no kafka"),
        (lambda: Embedded(refund, datadir="data"), "did you mean data_dir"),
        (lambda: Embedded(refund, data_dir="data"), "whole path"),
        (lambda: Embedded(declare), "no @action"),
        (lambda: Embedded(refund, data_dir=tmp_path).types(), "not open"),
        (lambda: Embedded(refund, data_dir=tmp_path).open(), "resource broken"),
        (lambda: refund("A-1"), "no open Embedded"),
    ]:
        with pytest.raises(SetupError, match=words):
            mistake()


@action("shop.leave", key="order")
async def leave(order: str) -> str:
    async def exit_at_once():
        sys.exit(1)

    return await asyncio.create_task(exit_at_once()) if order == "exit" else order


def test_sys_exit_in_a_task_does_not_end_the_runtime(tmp_path):
    with Embedded(leave, data_dir=tmp_path) as onceward:
        exited = onceward.submit("shop.leave", {"order": "exit"}, wait=30, until="blocked")
        assert exited.state == "unknown"
        assert onceward.submit("shop.leave", {"order": "next"}, wait=30).result == "next"


async def test_sys_exit_in_a_task_does_not_end_the_applications_loop(tmp_path):
    async with Embedded(leave, data_dir=tmp_path):
        with pytest.raises(ActionError, match="unknown"):
            await leave("exit")
        assert await leave("next") == "next"


def test_a_repeat_of_an_erased_action_has_no_result(tmp_path):
    ledger = []

    @action("shop.refund", key="order", scope="customer")
    def refund(order: str, customer: str) -> str | None:
        ledger.append(order)
        return "re_1"

    with Embedded(refund, data_dir=tmp_path):
        assert refund("A-1", "dora") == "re_1"
    erase = ["erase", "--embedded", "--data-dir", str(tmp_path), "--scope", "dora"]
    assert warm.run([*erase, "--why", "asked", "--yes"], environment({}), "", 120).returncode == 0
    with Embedded(refund, data_dir=tmp_path), conversation(scope="dora"):
        with pytest.raises(ActionError, match="content was erased") as raised:
            refund("A-1", "dora")
        assert "result" not in json.loads(refund.tool(order="A-1"))
    assert (raised.value.state, ledger) == ("succeeded", ["A-1"])
