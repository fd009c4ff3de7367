"""Notices of an embedded sidecar, whose rounds the test begins."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest

from onceward.app.backend import load_catalog
from onceward.app.check import Checker
from onceward.app.sidecar import Sidecar
from onceward.core import indexes, notices
from onceward.core.change import Change, FactsChanged
from onceward.core.control import IncidentData
from onceward.core.rules import approvals, endings, erasure
from onceward.core.rules.operator import Acknowledge, Answer, Decision
from onceward.core.states import State
from onceward.errors import BadInput, SetupError
from onceward.runtime import notifier
from onceward.settings.load import load_settings
from onceward.store.records import unpack
from onceward.transport.message import Event
from tests.frozen import stored
from tests.frozen.test_format1 import fixture
from tests.notices.conftest import SECRET
from tests.support.sidecars import ROOT

ANA = Decision("ana", "I looked")
HOSTILE = (
    "` <!channel> <@U1> <#C1> @everyone @here *bold* [x](https://evil.example) "
    "<https://evil.example|here> &lt; ```\n# Heading \u202e"
)


async def until(condition):
    async with asyncio.timeout(60):
        while not (await it if asyncio.iscoroutine(it := condition()) else it):
            await asyncio.sleep(0.01)


class Desk:
    def __init__(self, sidecar):
        self.sidecar, self.engine = sidecar, sidecar.engine
        self.operations, self.notifier = sidecar.node.operations, sidecar.node.notifier

    async def run(self, ref, state="unknown", type="desk.job", **job):
        event = Event(ref, "/agent", type, {"ref": ref, "customer": "acme", "how": state} | job)
        event.attributes["correlationid"] = f"chat-{ref}"
        admitted = await self.sidecar.node.admitter.admit(event, "test")
        return await self.reach(admitted.record.id, state)

    async def reach(self, id, state):
        async def is_there():
            return (await self.engine.record(id)).state == state

        await until(is_there)
        return await self.engine.record(id)

    async def round(self):
        await asyncio.sleep(0.003)  # A round is named by its millisecond.
        await self.notifier._tell(hurry=True)

    async def stored(self):
        return await self.engine.store.scan(indexes.NOTICES, limit=100)

    async def tell(self):
        """Make a round, and wait until all notices are delivered."""

        async def is_done():
            found = await self.engine.store.load([it.id for it in await self.stored()])
            return all(unpack(it).terminal for it in found)

        await self.round()
        await until(is_done)


@pytest.fixture
def settings(tmp_path):
    flags = {"embedded": True, "data_dir": tmp_path, "handlers": "tests.notices.desk"}
    flags |= {"lease": 3600, "max_attempts": 1, "backoff": 0.01, "max_skew": 30}
    flags |= {"entry_points": False, "limits": {"*": {"breaker_failures": 0, "ramp": 0}}}
    return lambda **more: load_settings(flags | more, {})


@pytest.fixture
def open_desk(settings, receiver):
    @asynccontextmanager
    async def opened(notify=None, **more):
        given = settings(notify={"on-call": receiver.signed} if notify is None else notify, **more)
        sidecar = Sidecar(given, load_catalog(given))
        try:
            await sidecar.start()
            yield Desk(sidecar)
        finally:
            await sidecar.stop()

    return opened


async def test_a_person_is_told_once_and_again_when_it_is_over(open_desk, receiver):
    to = {"on-call": receiver.signed | {"console": "https://ops.example/console/"}}
    async with open_desk(to) as desk:
        id = (await desk.run("A")).id
        await desk.run("fine", "succeeded")
        await desk.tell()
        await desk.run("A")
    async with open_desk(to) as desk:
        await desk.tell()
        await desk.operations.resolve(id, ANA, "applied")
        await desk.reach(id, "succeeded")
    assert receiver.brief == [("needed", "A", "unknown"), ("over", "A", "unknown")]
    (_, needed), (_, over) = receiver.notices
    assert needed["url"] == over["url"] == f"https://ops.example/console/actions/{id}"
    assert needed["correlationid"] == "chat-A"
    assert needed["explanation"]["look_up"]["key"].endswith(id)
    assert (needed["state"], over["state"]) == ("unknown", "succeeded")


async def test_each_kind_of_need_begins_and_ends(open_desk, receiver, listen):
    approver = listen()
    to = {"all": receiver.signed, "approver": approver.signed | {"when": "awaiting_approval"}}
    async with open_desk(to) as desk:
        stalled = await desk.run("S", "stalled")
        asked = await desk.run("P", "awaiting_approval", how="approval")
        (_, undo), *_ = (await desk.run("U", "failed", how="alarm")).links
        undo = await desk.reach(undo, "failed")
        await desk.tell()
        await desk.operations.cancel(stalled.id, ANA)
        await desk.operations.decide(undo.id, ANA, Acknowledge())
        for state in ("awaiting_approval", "succeeded"):
            answer = Answer(True, approvals.awaited(asked).digest)
            await desk.operations.decide(asked.id, ANA, answer)
            asked = await desk.reach(asked.id, state)
            await desk.tell()
        incident = IncidentData(dependency="crm", incident="sync", status="open")
        await desk.operations.report_incident(incident, "monitor")
        held = await desk.run("Q", "quarantined")
        await until(lambda: desk.engine.store.scan(indexes.OWNED, limit=1))
        await desk.tell()
        await desk.operations.cancel(held.id, ANA)
    twice = [(it, "P", "awaiting_approval") for it in ("needed", "needed", "over")]
    assert approver.brief == twice
    others = [("S", "stalled"), (undo.key, "alarm"), ("Q", "quarantined")]
    pairs = [(event, *it) for it in others for event in ("needed", "over")]
    assert sorted(receiver.brief) == sorted(twice + pairs)


async def test_a_recheck_that_settles_nothing_is_no_news(open_desk, receiver):
    async with open_desk() as desk:
        id = (await desk.run("A")).id
        await desk.tell()
        rechecked = await desk.operations.resolve(id, ANA, "recheck")
        assert rechecked.state is State.RECONCILING and not notices.is_untold(rechecked)
        await desk.reach(id, "unknown")
    assert receiver.brief == [("needed", "A", "unknown")]


async def test_a_storm_is_one_digest_and_so_is_its_end(open_desk, receiver, listen):
    chat = listen()
    async with open_desk({}) as desk:
        records = await asyncio.gather(*[desk.run(f"A{n}", "stalled") for n in range(300)])
    async with open_desk({"hook": receiver.signed, "chat": {"url": chat.url}}) as desk:
        await desk.tell()
        await asyncio.gather(*[desk.operations.cancel(it.id, ANA) for it in records])
        await desk.tell()
    count = {"type": "desk.job", "needs": ["stalled"], "count": 300}
    assert [(event, it["counts"]) for event, it in receiver.notices] == [
        ("digest", [count | {"event": it}]) for it in ("needed", "over")
    ]
    assert chat.texts[0].splitlines() == [
        "Digest of 300 actions",
        "Need a person (stalled): 300 of `desk.job`",
        "<http://localhost:8474/console/>",
    ]


async def test_what_needs_a_person_in_a_format_1_store_is_told(receiver, tmp_path):
    saved = fixture("sqlite")
    settings = stored.settings_of("sqlite", tmp_path, notify={"on-call": receiver.signed})
    await stored.restore("sqlite", settings, saved["store"])
    for _ in range(2):
        async with stored.running(settings, stored.Shop(saved["ledger"])) as sidecar:
            await Desk(sidecar).tell()
    for need in ("unknown", "awaiting_approval"):
        assert receiver.brief.count(("needed", need, need)) == 1


async def test_rounds_slow_down_while_news_keeps_coming(open_desk, receiver, monkeypatch):
    async with open_desk(lease=15) as desk:
        desk.sidecar.node._duties["notices"].cancel()
        clock, began_s = desk.engine.clock, []
        start_ms = clock.now_ms()
        for second in [*range(0, 200, 5), 600, 605]:
            await desk.run(f"A{second}", "stalled")
            before = await desk.stored()
            with monkeypatch.context() as patch:
                patch.setattr(clock, "now_ms", partial(int, start_ms + second * 1001))
                await desk.notifier._tell(hurry=False)
            began_s += [second] * (await desk.stored() != before)
        desk.notifier._alone = False
    assert began_s == [0, 5, 15, 35, 75, 135, 195, 600, 605]


async def test_users_text_is_inert_in_a_chat(open_desk, receiver):
    async with open_desk({"chat": {"url": receiver.url}}) as desk:
        key = HOSTILE.replace("\n", " ")
        await desk.run(key, "awaiting_approval", how="approval", customer=key, text=HOSTILE * 7)
        await desk.run("long", "stalled", text="&" * 5000 + HOSTILE)
    assert len(receiver.texts) == 2
    for text in receiver.texts:
        *lines, link = text.splitlines()
        assert re.fullmatch(r"<http://localhost:8474/console/actions/[0-9a-f]{24}>", link)
        assert len(text) < 2000
        for line in lines:
            assert re.fullmatch(r"[A-Z][a-z ()]+:( `[^`<>\u202e]+`)+", line)
            assert not re.search(r"@\w|://", line)
    assert "&lt;!channel&gt;" in "".join(receiver.texts)


async def test_a_receiver_learns_no_concealed_key_and_nothing_of_other_tenants(
    open_desk, receiver, listen
):
    chat, tenant = listen(), listen()
    to = {"all": receiver.signed, "chat": {"url": chat.url}}
    async with open_desk(to | {"acme": tenant.signed | {"scopes": ["acme"]}}) as desk:
        await desk.run("hush-key", type="desk.private", customer="hush-scope", text="hush-error")
        await desk.run("A")
    assert len(receiver.taken) == len(chat.taken) == 2
    assert not any(b"hush" in body for _, body in receiver.taken + chat.taken)
    assert tenant.brief == [("needed", "A", "unknown")]


async def test_a_notice_that_waits_holds_no_content_and_sends_none_once_erased(open_desk, receiver):
    receiver.answer = lambda _: 503
    async with open_desk() as desk:
        id = (await desk.run("hush-key", "stalled", customer="hush-scope", text="hush")).id
        await desk.round()
        await until(lambda: receiver.requests and desk.notifier.worker.scheduler.is_idle())
        (found,) = await desk.engine.store.load([it.id for it in await desk.stored()])
        assert b"HTTP 503" in found.body and b"hush" not in found.body
        await desk.operations.cancel(id, ANA)
        erase = partial(erasure.erase, scope="hush-scope", decision=ANA, secret=b"", cancel=False)
        await desk.engine.submit(id, erase)
        receiver.answer = lambda _: 200
        await desk.tell()
    assert receiver.brief == [("needed", "", "stalled"), ("over", "", "stalled")]
    assert not any(b"hush" in body for _, body in receiver.taken)


async def test_a_dead_receiver_holds_up_no_action_and_no_other_receiver(
    open_desk, receiver, listen
):
    dead = listen()
    dead.answer = dead.hang
    async with open_desk({"dead": dead.signed, "live": receiver.signed}, concurrency=1) as desk:
        for n in range(3):
            await desk.run(f"A{n}")
            await desk.round()
            await until(lambda n=n: dead.requests and len(receiver.taken) == n + 1)
        assert len(dead.requests) == 1 and desk.notifier.worker.tasks
        dead.answer = lambda _: 200
        dead.woken.set()
        await desk.tell()
    assert dead.brief == receiver.brief
    assert dead.requests[0][0]["webhook-id"] == dead.requests[1][0]["webhook-id"]


async def test_a_send_that_a_stop_cuts_short_is_repeated_after_the_next_start(
    open_desk, receiver, monkeypatch
):
    receiver.answer = receiver.hang
    async with open_desk() as desk:
        await desk.run("A")
        await desk.round()
        await until(lambda: receiver.requests)
        monkeypatch.setattr(notifier, "_FINISH_S", 0.01)
    receiver.answer = lambda _: 200
    async with open_desk():
        await until(lambda: receiver.taken)
    assert [headers["webhook-id"] for headers, _ in receiver.requests] == [
        receiver.taken[0][0]["webhook-id"]
    ] * 2


async def test_a_chat_whose_reply_was_lost_gets_only_the_link(open_desk, receiver):
    receiver.answer = lambda _: [503, None, 200, 200][len(receiver.requests) - 1]
    async with open_desk({"chat": {"url": receiver.url}}) as desk:
        id = (await desk.run("A")).id
        await desk.run("B")
        await desk.tell()
    refused, lost, link, following = [json.loads(it)["text"] for _, it in receiver.requests]
    assert refused == lost and "`A`" in lost and "`B`" in following
    assert link.endswith(f"{id}>") and "`" not in link


async def test_a_refusal_after_a_lost_reply_holds_up_no_other_notice(open_desk, receiver):
    receiver.answer = lambda _: [None, 400, 200][len(receiver.requests) - 1]
    async with open_desk() as desk:
        for ref in "AB":
            await desk.run(ref)
            await desk.tell()
    assert receiver.brief == [("needed", "B", "unknown")]


async def test_a_backlog_is_one_digest_though_each_round_is_posted_twice(
    open_desk, receiver, monkeypatch
):
    async def twice(notifier, round, guard, once=notifier.Notifier._next):
        await once(notifier, round, guard)
        return await once(notifier, round, guard)

    monkeypatch.setattr(notifier.Notifier, "_next", twice)
    receiver.answer = receiver.hang
    async with open_desk() as desk:
        for n in range(9):
            await desk.run(f"A{n}")
            await desk.round()
        receiver.answer = lambda _: 200
        receiver.woken.set()
        await desk.tell()
    (_, first), (_, digest) = receiver.notices
    assert first["action"]["key"] == "A0"
    assert [it["count"] for it in digest["counts"]] == [len(digest["actions"])] == [8]


async def test_a_round_serves_the_receivers_of_other_sidecars(open_desk, receiver, listen):
    other = listen()
    theirs = {"theirs": other.signed | {"when": "stalled"}}
    async with open_desk(theirs) as desk:
        await desk.run("fine", "succeeded")
    async with open_desk() as desk:
        await desk.run("A")
        await desk.run("S", "stalled")
    async with open_desk(theirs):
        pass
    assert (len(receiver.taken), other.brief) == (2, [("needed", "S", "stalled")])


async def test_a_receiver_that_no_sidecar_names_gets_no_more(open_desk, receiver, monkeypatch):
    async with open_desk({"gone": receiver.signed}) as desk:
        await desk.run("fine", "succeeded")
    async with open_desk() as desk:
        assert set(await desk.notifier._receivers()) == {"gone", "on-call"}
        with monkeypatch.context() as patch:
            later_ms = desk.engine.clock.now_ms() + 3_600_000
            patch.setattr(desk.engine.clock, "now_ms", lambda: later_ms)
            assert set(await desk.notifier._receivers()) == {"on-call"}


async def test_the_url_is_in_no_log_and_not_in_the_store(open_desk, receiver, caplog, tmp_path):
    caplog.set_level("DEBUG")
    receiver.answer = lambda _: 200 if len(receiver.requests) > 1 else None
    async with open_desk({"chat": {"url": receiver.url}}) as desk:
        await desk.run("A")
        await desk.tell()
    assert "connect_tcp" in caplog.text and "a-token" not in caplog.text
    assert not any(b"a-token" in it.read_bytes() for it in tmp_path.iterdir())


async def test_notices_cause_none_count_nowhere_and_go_on_in_a_pause(open_desk, receiver, tmp_path):
    receiver.answer = lambda _: 400 if len(receiver.requests) == 1 else 200
    async with open_desk(relay_history=True) as desk:
        await desk.run("A")
        await desk.run("B")
        await desk.operations.pause("all", ANA)
        await desk.tell()
        await desk.tell()
        metrics = (await desk.sidecar.metrics.scrape()).decode()
        (notice,) = await desk.stored()
        with pytest.raises(BadInput):
            await desk.engine.record(notice.id)
        with pytest.raises(BadInput, match="no handler"):
            await desk.run("C", type="onceward.notice")
    assert (len(receiver.requests), receiver.brief) == (2, [("needed", "B", "unknown")])
    assert 'onceward_alarms_total{code="notice_failed"} 1.0' in metrics
    assert "onceward.notice" not in metrics + (tmp_path / "outbox.jsonl").read_text()


async def test_old_notices_are_deleted_and_an_unsent_one_raises_an_alarm(
    open_desk, receiver, monkeypatch
):
    async with open_desk() as desk:
        for ref, status in (("A", 200), ("B", 503), ("C", 503)):
            receiver.answer = lambda _, status=status: status
            await desk.run(ref)
            await (desk.tell() if status == 200 else desk.round())
        with monkeypatch.context() as patch:
            patch.setattr(notifier, "KEPT_MS", -1000)
            await desk.round()
        assert await desk.stored() == []
        assert b'{code="notice_failed"} 2.0' in await desk.sidecar.metrics.scrape()
        receiver.answer = lambda _: 200
        await desk.run("D")
        await desk.tell()
    assert [key for _, key, _ in receiver.brief] == ["A", "D"]


async def test_a_sidecar_that_wakes_in_an_old_round_adds_nothing(open_desk, receiver):
    async with open_desk() as desk:
        await desk.run("A")
        await desk.tell()
        await desk.run("B")
        with pytest.raises(FactsChanged):
            await desk.notifier._next(notifier._Round("", "collecting", 1), ((notifier.FACT, 1),))
    assert [key for _, key, _ in receiver.brief] == ["A", "B"]


async def test_retention_waits_for_the_notice_that_an_old_alarm_is_over(open_desk):
    async with open_desk(retention=60) as desk:
        (_, id), *_ = (await desk.run("U", "failed", how="alarm")).links
        await desk.reach(id, "failed")
        await desk.tell()
        record = await desk.operations.decide(id, ANA, Acknowledge())
        later = [Change(id, record, record.since_ms + it, desk.engine.policy) for it in (1e5, 4e6)]
    assert list(map(endings.retire, later)) == [False, True]


async def test_an_encrypted_store_shows_no_receiver(open_desk, receiver, tmp_path):
    (key := tmp_path / "key").write_text("ab" * 32)
    async with open_desk(data_key_file=key, data_dir=tmp_path / "data") as desk:
        await desk.run("A")
    assert receiver.brief == [("needed", "A", "unknown")]
    assert not any(b"on-call" in it.read_bytes() for it in (tmp_path / "data").iterdir())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"url": "hooks.example/a-token"}, "notify.x.url: give a fixed URL"),
        ({"url": "http://hooks.example/a-token"}, "notify.x: url is not encrypted"),
        ({"secret": "a-token"}, "notify.x.secret: a secret is whsec_"),
        ({"secret": None}, "x.secret.0: give a secret"),
        ({"secret": {"env": "NO_SUCH_HOOK"}}, "NO_SUCH_HOOK is not set"),
        ({"when": ["failed"]}, "'unknown', 'stalled'"),
        ({"when": []}, "at least 1"),
        ({"console": "ops.example"}, "x.console"),
        ({"channel": "ops"}, "x.channel"),
    ],
)
async def test_check_names_a_wrong_setting(settings, given, said):
    try:
        found = await Checker(settings(notify={"x": {"url": "https://x.example"} | given})).run()
        (problem,) = [it.detail for it in found if not it.ok]
    except SetupError as error:
        problem = str(error)
    assert said in problem and "a-token" not in problem


@pytest.mark.slow
def test_a_run_of_a_file_tells_before_it_exits_and_keeps_its_status(receiver, tmp_path):
    events = [
        {"type": "desk.job", "data": {"ref": it, "customer": "c", "how": it}}
        for it in ("fine", "unknown")
    ]
    notify = {"x": {"url": receiver.url, "secret": SECRET}}
    command = [sys.executable, "-m", "onceward", "run", "--embedded", "--data-dir", tmp_path]
    command += ["--handlers", "tests.notices.desk", "--notify", json.dumps(notify), "--input", "-"]
    lines = "\n".join(map(json.dumps, events))
    done = subprocess.run(command, input=lines, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, len(done.stdout.splitlines())) == (3, 1), done.stderr
    assert receiver.brief == [("needed", "unknown", "unknown")]
    assert "a-token" not in done.stderr
