"""What a handler or an effect starts, in a task or a thread, is part of it until it ends (R17)."""

import asyncio
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import anyio.to_thread
import pytest

from onceward import NotApplied, Rejected, effect, handler
from onceward.cli.process import Loop
from onceward.testing import Sidecar, host
from tests.rules.bank import whats
from tests.rules.test_handlers import outcome, performing

LIBRARY = """
import asyncio, threading

class Pool:
    def __init__(self):
        self.tasks, self.closed = [], threading.Event()

    def connect(self):
        self.tasks.append(asyncio.create_task(asyncio.Event().wait()))
        self.tasks.append(asyncio.create_task(asyncio.to_thread(self.closed.wait, 60)))

    def spawn(self, work):
        self.tasks.append(asyncio.create_task(work))
"""
KEPT = []


@pytest.fixture
async def pool():
    """Of an installed library."""
    names = {"__name__": "pools"}
    exec(compile(LIBRARY, "/lib/site-packages/pools.py", "exec"), names)
    pool = names["Pool"]()
    yield pool
    pool.closed.set()


def start(work):
    KEPT.append(asyncio.ensure_future(work))
    return KEPT[-1]


async def turns(number=20):
    for _ in range(number):
        await asyncio.sleep(0)


async def later(ctx, pay):
    await turns()
    await ctx.perform(pay, None)


async def hands_on(ctx, pay):
    await turns()
    start(later(ctx, pay))


async def from_a_thread(ctx, pay):
    loop = asyncio.get_running_loop()
    loop.run_in_executor(
        None, lambda: asyncio.run_coroutine_threadsafe(later(ctx, pay), loop).result()
    )


@pytest.mark.parametrize("work", [later, hands_on, from_a_thread])
async def test_a_handler_ends_only_after_the_step_that_it_left_behind(bank, work):
    pay = bank.effect("pay")

    @handler("t", key="k")
    async def handle(ctx, _):
        start(work(ctx, pay))

    action = await outcome(handle)
    assert (action.state, action.attempts, bank.names) == ("succeeded", 1, ["pay"])


async def test_a_step_that_was_given_to_a_library_is_waited_for(bank, pool):
    pay = bank.effect("pay")

    @handler("t", key="k")
    async def handle(ctx, _):
        pool.connect()
        pool.spawn(later(ctx, pay))

    action = await outcome(handle)
    assert (action.state, action.attempts, bank.names) == ("succeeded", 1, ["pay"])


@pytest.mark.parametrize(
    ("then", "state"), [("return", "failed"), ("wait", "failed"), ("catch", "succeeded")]
)
async def test_a_rejection_that_nobody_catches_is_the_handlers(bank, then, state):
    pay = bank.effect("pay", Rejected("declined"))

    @handler("t", key="k")
    async def handle(ctx, _):
        task = start(later(ctx, pay))
        if then == "wait":
            await asyncio.wait([task])
        if then == "catch":
            await asyncio.gather(task, return_exceptions=True)

    assert (await outcome(handle)).state == state


@pytest.mark.parametrize("in_a_cycle", [False, True])
async def test_a_task_that_cannot_perform_a_step_does_not_hold_up_its_handler(
    bank, pool, in_a_cycle
):
    def decline():
        raise Rejected

    pay, declined = bank.effect("pay"), bank.effect("declined", decline)

    @handler("t", key="k")
    async def handle(ctx, _):
        pool.connect()
        start(asyncio.Event().wait())
        garbage = [ctx]
        garbage.append(garbage if in_a_cycle else None)
        try:
            await ctx.perform(declined, None)
        except Rejected:
            await ctx.perform(pay, None)

    assert (await outcome(handle, max_attempts=1)).state == "succeeded"


async def test_a_task_that_keeps_ctx_for_ever_is_bounded_and_no_success(bank):
    async def hang(ctx):
        await asyncio.Event().wait()

    @handler("t", key="k")
    async def handle(ctx, _):
        start(hang(ctx))

    action = await outcome(handle, max_attempts=1, handler_timeout=0.1, lease=0.6)
    assert action.state != "succeeded"
    assert "the handler ran for more than 0.1 s" in action.reason


async def test_a_step_that_comes_after_the_receipt_raises_an_alarm(bank):
    pay, queue = bank.effect("pay"), []

    @handler("t", key="k", uses=[pay])
    async def handle(ctx, _):
        queue.append(ctx)

    async with Sidecar(handle) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        await asyncio.gather(later(queue.pop(), pay), return_exceptions=True)
        assert ((await sidecar.run(action)).alarms, bank.names) == (["contradiction"], [])


class Slow:
    """A provider whose first request hangs until `release`, and then lands or is dropped."""

    def __init__(self, way, *, lands=True, lookup=True, **terms):
        self.ledger, self.calls, self.release = [], 0, threading.Event()
        self._lands = lands

        @effect(timeout=0.05, settle=1, **terms)
        async def charge(key: str, request) -> None:
            await way(self, key)

        if lookup:
            charge.lookup(lambda key, _: [None] * self.ledger.count(key))
        self.handler = performing(charge)

    def post(self, key):
        self.calls += 1
        if self.calls > 1 or (self.release.wait(60) and self._lands):
            self.ledger.append(key)

    async def post_async(self, key):
        self.calls += 1
        if first := self.calls == 1:
            for _ in range(6000):
                if not self.release.is_set():
                    await asyncio.sleep(0.01)
        if self._lands or not first:
            self.ledger.append(key)


async def to_thread(slow, key):
    await asyncio.to_thread(slow.post, key)


async def in_gather(slow, key):
    await asyncio.gather(asyncio.to_thread(slow.post, key))


async def shielded(slow, key):
    await asyncio.shield(slow.post_async(key))


async def never_awaited(slow, key):
    asyncio.get_running_loop().run_in_executor(None, slow.post, key)


async def in_a_task(slow, key):
    start(slow.post_async(key))


async def refuses_too_soon(slow, key):
    try:
        await asyncio.wait_for(asyncio.to_thread(slow.post, key), 0.02 if not slow.calls else 9)
    except TimeoutError:
        raise NotApplied("it took too long") from None


async def in_its_own_pool(slow, key):
    await asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1), slow.post, key)


async def wrapped(slow, key):
    await asyncio.wrap_future(ThreadPoolExecutor(1).submit(slow.post, key))


WAYS = [to_thread, in_gather, shielded, never_awaited, in_a_task, refuses_too_soon]
WAYS += [in_its_own_pool, wrapped]


@pytest.fixture
def impatient(monkeypatch):
    """The test kit skips time at once, although a send's work is still running."""
    monkeypatch.setattr(host, "_LEFT_RUNNING_S", 0)


async def released_after_settle(slow):
    async with Sidecar(slow.handler) as sidecar:
        action = await sidecar.submit("t", {"k": 1})
        await sidecar.advance(600)
        assert ((await sidecar.get(action)).state, slow.calls) == ("reconciling", 1)
        slow.release.set()
        for _ in range(6000):
            if whats(await sidecar.get(action), "work_ended"):
                break
            await asyncio.sleep(0.01)
        return await sidecar.run(action)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("lands", [True, False])
async def test_an_effect_is_neither_absent_nor_applied_while_its_work_runs(impatient, way, lands):
    slow = Slow(way, lands=lands)
    action = await released_after_settle(slow)
    assert (action.state, len(slow.ledger), slow.calls) == ("succeeded", 1, 1 if lands else 2)


@pytest.mark.parametrize("way", [to_thread, in_a_task, in_its_own_pool, wrapped])
def test_the_sidecars_own_loop_also_follows_a_pool_of_the_effects(impatient, way):
    slow = Slow(way)
    with asyncio.Runner(loop_factory=Loop) as runner:
        action = runner.run(released_after_settle(slow))
    assert (action.state, slow.calls) == ("succeeded", 1)


async def test_a_key_window_allows_no_resend_until_the_work_has_ended(impatient):
    slow = Slow(to_thread, lands=False, lookup=False, key_window=7200)
    assert ((await released_after_settle(slow)).state, len(slow.ledger)) == ("succeeded", 1)


async def test_work_that_never_ends_goes_to_an_operator_who_can_settle_it(impatient):
    slow = Slow(to_thread, lands=False)
    async with Sidecar(slow.handler) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        assert (action.state, slow.calls) == ("unknown", 1)
        assert "was not seen to end" in action.reason
        assert (await sidecar.resolve(action, "not_applied")).state == "succeeded"
    slow.release.set()


@pytest.mark.parametrize("way", ["anyio", "future", "subprocess"])
async def test_work_whose_end_cannot_be_seen_is_found_but_never_absent(way):
    children = []

    async def unseen(slow, key):
        if way == "anyio":
            await anyio.to_thread.run_sync(slow.post, key, abandon_on_cancel=True)
        elif way == "future":
            threading.Thread(target=slow.post, args=[key]).start()
            await asyncio.wrap_future(Future())
        else:
            slow.calls += 1
            await children[0].wait()

    command = sys.executable, "-c", "input()"
    children.append(await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE))
    slow = Slow(unseen, lands=False)
    async with Sidecar(slow.handler) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        slow.release.set()
        await children[0].communicate(b"\n")
        assert (action.state, slow.calls) == ("unknown", 1)
        slow.ledger.append(action.effects[0]["key"])
        assert (await sidecar.resolve(action, "recheck")).state == "succeeded"


async def test_the_test_kit_skips_no_time_while_the_work_runs():
    async def overruns(slow, key):
        try:
            await to_thread(slow, key)
        finally:
            asyncio.get_running_loop().call_later(0.5, slow.release.set)

    slow = Slow(overruns)
    assert ((await outcome(slow.handler)).state, slow.calls) == ("succeeded", 1)


@pytest.mark.parametrize("ends", ["before", "after"])
async def test_an_effect_whose_task_failed_unseen_is_not_applied(ends):
    async def post():
        await turns()
        raise ConnectionResetError

    @effect(timeout=10, settle=1)
    async def charge(key: str, request) -> None:
        start(post())
        await turns(50 if ends == "before" else 0)

    action = await outcome(performing(charge))
    assert (action.state, action.effects[0]["state"]) == ("unknown", "open")
    assert "left behind raised ConnectionResetError" in str(action.history)


async def test_work_that_an_effect_tidies_up_changes_nothing():
    async def fail():
        raise KeyError

    @effect(timeout=10, settle=1)
    async def charge(key: str, request) -> None:
        with pytest.raises(KeyError):
            await start(fail())
        with pytest.raises(ZeroDivisionError):
            await asyncio.to_thread(divmod, 1, 0)
        start(asyncio.Event().wait()).cancel()
        raise Rejected("declined")

    assert (await outcome(performing(charge))).reason == "declined"


async def test_a_librarys_helpers_are_no_part_of_the_effect_that_started_them(bank, pool):
    async def connect_and_time_out():
        pool.connect()
        await turns()
        raise TimeoutError

    action = await outcome(performing(bank.effect("a", connect_and_time_out, pool.connect)))
    assert (action.state, bank.sends, bank.names) == ("succeeded", 2, ["a"])
    assert not any(task.done() for task in pool.tasks)


async def test_a_task_factory_that_was_there_before_still_makes_the_tasks(bank):
    made, pay = [], bank.effect("pay")

    def factory(loop, coro, **options):
        made.append(coro.__name__)
        return asyncio.Task(coro, loop=loop, **options)

    @handler("t", key="k")
    async def handle(ctx, _):
        start(later(ctx, pay))

    asyncio.get_running_loop().set_task_factory(factory)
    assert ((await outcome(handle)).state, bank.names) == ("succeeded", ["pay"])
    assert "later" in made
