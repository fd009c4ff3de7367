"""An `async def` action runs on the application's event loop, which is left as it was."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anyio
import httpx2
import pytest
import uvloop

from onceward import NotApplied, action, conversation, resource
from onceward.client import AsyncClient, toolbox
from onceward.embedded import Embedded


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_client_of_the_applications_loop_works_in_an_action_and_its_lookup(run, tmp_path):
    async def main():
        loop, requests, ledger = asyncio.get_running_loop(), asyncio.Queue(), []

        async def provider():
            while True:
                order, reply = await requests.get()
                assert loop.get_task_factory() is None and "create_future" not in vars(loop)
                ledger.append(order)
                reply.set_result(None)

        @action("shop.refund", key="order", settle=0)
        async def refund(order: str) -> str:
            requests.put_nowait((order, reply := loop.create_future()))
            await asyncio.gather(asyncio.wait_for(reply, 30), asyncio.to_thread(int))
            raise ConnectionResetError

        @refund.lookup
        async def find(key, order):
            assert asyncio.get_running_loop() is loop
            return [it for it in ledger if it == order]

        serving = asyncio.create_task(provider())
        async with Embedded(refund, data_dir=tmp_path, backoff=0.01) as onceward:
            assert await asyncio.gather(*map(refund, "aab")) == list("aab")
            proposed = await onceward.submit("shop.refund", {"order": "c"})
            assert (await onceward.get(proposed.id, wait=30)).result == "c"
        assert sorted(ledger) == list("abc") and not serving.done()
        assert asyncio.all_tasks() == {serving, asyncio.current_task()}

    run(main())


async def test_an_http_client_that_the_application_has_used_works_in_an_action(provider, tmp_path):
    @action("shop.refund", key="order", timeout=30)
    async def refund(order: str) -> int:
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            response = await http.post("/lookup", json={"order": order})
            group.cancel_scope.cancel()
        return response.json()["id"]

    async with httpx2.AsyncClient(base_url=provider.url, trust_env=False) as http:
        await http.get("/lookup")
        async with Embedded(refund, data_dir=tmp_path):
            assert sorted(await asyncio.gather(*map(refund, "abc"))) == [1, 2, 3]
        assert len((await http.get("/lookup")).json()) == 3


def test_each_threads_loop_runs_the_actions_that_it_awaits(tmp_path):
    @action("shop.where", key="order")
    async def where(order: int) -> int:
        return threading.get_ident()

    async def main(order):
        proposed = await AsyncClient(onceward).submit("shop.where", {"order": -order}, wait=30)
        return await where(order) == proposed.result == threading.get_ident()

    with Embedded(where, data_dir=tmp_path) as onceward, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda order: asyncio.run(main(order)), range(1, 9)))
        assert onceward.submit("shop.where", {"order": 0}, wait=30).state == "succeeded"


async def test_an_action_stays_on_the_loop_of_its_resource(tmp_path):
    @resource
    async def home():
        yield asyncio.get_running_loop()

    @action("shop.where", key="order")
    async def at_home(order: int) -> bool:
        return home() is asyncio.get_running_loop()

    async with Embedded(at_home, data_dir=tmp_path):
        assert await at_home(1)


@pytest.mark.parametrize("how", ["task", "task of a task", "thread", "shield"])
async def test_no_absence_is_proof_while_work_that_it_started_goes_on(how, tmp_path):
    ledger, sends, kept = [], [], []
    release, looked = threading.Event(), asyncio.Event()

    async def write():
        while not release.is_set():
            await asyncio.sleep(0.01)
        ledger.append("refund")

    async def hand_on():
        await asyncio.sleep(0)
        kept.append(asyncio.create_task(write()))

    @action("shop.refund", key="order", timeout=0.3, settle=0)
    async def refund(order: str) -> str:
        sends.append(order)
        if how == "thread":
            await asyncio.to_thread(lambda: release.wait(30) and ledger.append("refund"))
        elif how == "shield":
            await asyncio.shield(write())
        else:
            kept.append(asyncio.create_task(write() if how == "task" else hand_on()))
        raise NotApplied("it gave up")

    @refund.lookup
    async def find(key):
        # This reading begins after the timeout, the settle and the skew have all passed.
        asyncio.get_running_loop().call_later(0.5, looked.set)
        return list(ledger)

    settings = {"backoff": 0.01, "max_backoff": 0.05, "max_skew": 0.05}
    async with Embedded(refund, data_dir=tmp_path, **settings):
        call = asyncio.create_task(refund("A-1"))
        await looked.wait()
        release.set()
        assert await call == "refund"
    assert (ledger, sends) == (["refund"], ["A-1"])


async def test_a_send_that_a_blocked_loop_delays_past_its_deadline_never_starts(tmp_path):
    ledger = []

    @action("shop.refund", key="order", timeout=0.2)
    async def refund(order: str) -> None:
        ledger.append(order)

    embedded = Embedded(refund, data_dir=tmp_path, max_attempts=1)
    async with embedded as onceward:
        blocking = embedded.submit("shop.refund", {"order": "A-1"}, wait=30, until="blocked")
        assert (await onceward.get(blocking.id)).effects[0].state == "not_applied"
    assert (blocking.state, ledger) == ("stalled", [])


async def test_a_cancelled_call_leaves_its_action_to_finish_before_the_close(tmp_path):
    sending, release = asyncio.Event(), asyncio.Event()

    @action("shop.refund", key="order")
    async def refund(order: str) -> str:
        sending.set()
        await release.wait()
        return "done"

    embedded = Embedded(refund, data_dir=tmp_path)
    async with embedded:
        call = asyncio.create_task(refund("A-1"))
        await sending.wait()
        call.cancel()
        asyncio.get_running_loop().call_later(0.05, release.set)
    async with embedded as onceward:
        assert (await onceward.find("shop.refund", "A-1")).result == "done"


def test_an_ordered_call_on_a_loop_that_has_stopped_does_not_hold_its_scope(tmp_path, monkeypatch):
    monkeypatch.setattr(toolbox, "ANSWER_WITHIN_S", 0.1)
    ledger, loop = [], asyncio.new_event_loop()

    @action("note", key="n", scope="customer", ordered=True, wait=1)
    def note(n: int, customer: str) -> None:
        ledger.append(n)

    with Embedded(note, data_dir=tmp_path) as onceward, conversation(scope="acme"), closing(loop):
        left = loop.create_task(note.tool(1))
        loop.stop()  # After one step, as Ctrl-C stops `run_until_complete`.
        loop.run_forever()
        onceward.find("note", 1, "acme", wait=30)
        asyncio.run(asyncio.wait_for(note.tool(2), 10))
        monkeypatch.undo()  # The next call does not wait for it again.
        asyncio.run(asyncio.wait_for(note.tool(3), 10))
        onceward.find("note", 3, "acme", wait=30)
        loop.run_until_complete(left)
    assert ledger == [1, 2, 3]
