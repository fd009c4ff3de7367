"""The `remote` handler, its schemas, and the TypeScript example."""

import json
from datetime import UTC, datetime

import jsonschema
import pytest

from onceward.testing import Sidecar, drill
from onceward_handlers import entries
from onceward_handlers.remote.protocol import schema_files
from tests.handlers import cases

SCHEMAS = cases.ROOT / "schemas/remote"
TIMES = {"timeout": 60, "settle": 1}
APPLIED = 200, {"outcome": "applied", "result": 7}


def declared(server, *steps):
    actions = {"job": {"key": "id", "steps": [TIMES | step for step in steps]}}
    section = {"agent": {"url": server.url, "actions": actions, "max_response_bytes": 1000}}
    return cases.Case("remote", section, "job", lambda word: {"id": word}, len, server.proxy)


def conforms(message, name):
    jsonschema.validate(message, json.loads((SCHEMAS / f"{name}.schema.json").read_text()))


def test_the_published_schemas_are_those_of_the_models():
    remedy = "Run: python -m onceward_handlers.remote.protocol schemas/remote"
    assert {it.name: it.read_text() for it in SCHEMAS.iterdir()} == schema_files(), remedy


async def test_each_call_conforms_and_carries_key_deadline_and_earlier_results(scripted):
    replies = {
        "/a/send": APPLIED,
        "/b/check": (200, {"verdict": "clear"}),
        "/b/send": (200, {"outcome": "accepted"}),
        "/b/lookup": (200, {"matches": ["found"]}),
    }
    scripted.answer = lambda request: replies[request.path]
    case = declared(scripted, {"name": "a"}, {"name": "b", "lookup": True, "check": True})
    payload = {"id": "1", "key": '"}, "step": "x', "url": "/elsewhere"}
    action = await case.run(payload)
    assert action.result == {"a": 7, "b": "found"}

    calls = {it.path: json.loads(it.body) for it in scripted.requests}
    assert list(calls) == list(replies)
    for path, call in calls.items():
        verb = path.rpartition("/")[2]
        conforms(call, "send-call" if verb == "send" else "read-call")
        conforms(replies[path][1], f"{verb}-reply")
        assert call["data"] == payload
    sent = calls["/b/send"]
    assert (sent["key"], sent["send"], sent["results"]) == (action.effects[1]["key"], 1, {"a": 7})
    assert datetime.fromisoformat(sent["deadline"]) > datetime.now(UTC)


@pytest.mark.parametrize(
    ("answer", "state", "sends"),
    [
        ((200, {"outcome": "not_applied", "retry_after": 5}), "stalled", 3),
        ((200, {"outcome": "rejected", "reason": "no"}), "failed", 1),
        ((200, {"outcome": "applied", "error": "it failed"}), "unknown", 1),
        ((200, {"outcome": "applied", "result": "x" * 2000}), "unknown", 1),
        ((200, {}), "unknown", 1),
        ((204, b""), "unknown", 1),
        ((400, {"outcome": "rejected"}), "unknown", 1),
        ((500, {"outcome": "not_applied"}), "unknown", 1),
    ],
)
async def test_only_a_reply_of_the_protocol_settles_a_send(scripted, answer, state, sends):
    scripted.answer = lambda _: answer
    action = await declared(scripted, {"name": "a"}).run({"id": "1"})
    assert (action.state, len(scripted.requests)) == (state, sends)


async def test_null_matches_are_an_empty_list(scripted):
    replies = iter([(500, {}), APPLIED])
    scripted.answer = lambda it: next(replies) if it.path == "/a/send" else (200, {"matches": None})
    action = await declared(scripted, {"name": "a", "lookup": True}).run({"id": "1"})
    assert (action.state, action.effects[0]["sends"]) == ("succeeded", 2)


async def test_a_lookup_reply_without_matches_is_no_evidence(scripted):
    scripted.answer = lambda request: (500, {}) if request.path == "/a/send" else (200, {})
    action = await declared(scripted, {"name": "a", "lookup": True}).run({"id": "1"})
    assert (action.state, action.effects[0]["sends"]) == ("unknown", 1)
    assert "matches: Field required" in action.reason


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ((200, {"verdict": "stale", "dependency": "crm"}), "quarantined"),
        ((200, {"verdict": "obsolete", "reason": "answered"}), "superseded"),
        ((500, {}), "quarantined"),
    ],
)
async def test_a_check_that_is_not_clear_stops_the_send(scripted, answer, state):
    scripted.answer = lambda _: answer
    action = await declared(scripted, {"name": "a", "check": True}).run({"id": "1"})
    assert (action.state, {it.path for it in scripted.requests}) == (state, {"/a/check"})


@pytest.mark.servers
async def test_the_example_does_what_its_readme_says(agent):
    case = cases.remote(agent)
    events = map(json.loads, (cases.EXAMPLE / "events.jsonl").read_text().splitlines())
    async with Sidecar(entries.remote, plugins={"remote": case.section}) as sidecar:
        ran = [await sidecar.run(await sidecar.submit(it["type"], it["data"])) for it in events]
    assert [it.state for it in ran] == ["succeeded", "succeeded", "failed"]
    assert case.count({"order": "R-1"}) == {"debit": 1, "delivery": 1}
    assert case.count({"order": "R-2"}) == {"debit": 1, "refund": 1}
    assert (await case.run(case.fresh(credits=101))).state == "superseded"


@pytest.mark.servers
async def test_an_undo_passes_the_drill(agent):
    case = cases.remote(agent)
    faults = ["debit/undo:reply-lost", "debit/undo:request-lost", "debit/undo:crash-after-send"]
    report = await drill(
        entries.remote,
        lambda word: case.sample(word) | {"report": "hourly"},
        plugins={"remote": case.section},
        count=case.count,
        only=faults,
    )
    assert [it.onceward.provider for it in report.paths] == [{"debit": 1, "refund": 1}] * 4


@pytest.mark.servers
async def test_the_example_refuses_a_wrong_token_and_a_late_send(agent):
    case = cases.remote(agent)
    payload = case.fresh()
    call = {"key": "0" * 32, "data": payload, "deadline": "2020-01-01T00:00:00Z"}

    def post(token):
        headers = {"authorization": f"Bearer {token}"}
        return cases.direct.post(f"{agent.direct}/debit/send", json=call, headers=headers)

    assert post("wrong").status_code == 401
    assert post(cases.AGENT_TOKEN).json()["outcome"] == "not_applied"
    assert case.count(payload) == {}
