"""What every handler that reads over HTTP shares: fresh answers, and JSON in any encoding."""

import json
import time
from email.utils import formatdate

import pytest

from tests.handlers.test_http import LIST, answers, declared, key_sent


@pytest.mark.parametrize(
    "signs",
    [
        {"age": "600"},
        {"age": "0, 600"},
        {"content-type": "text/javascript; charset=UTF-8", "age": "600"},
        {"x-cache-status": "HIT"},
        {"x-cache": "STALE"},
        {"cache-status": "edge; hit"},
        {"date": formatdate(time.time() - 600, usegmt=True)},
    ],
    ids=lambda signs: next(iter(signs)),
)
async def test_an_old_copy_from_a_cache_is_no_proof_of_absence(scripted, signs):
    answers(scripted, (500, {}), (200, {"items": []}, signs))
    case = declared(scripted, lookup=LIST, timeout=10)
    action = await case.run({"id": "1"}, backoff=100)
    assert (action.state, len(scripted.writes)) == ("unknown", 1)
    assert "a cache answered with an old copy" in action.reason


@pytest.mark.parametrize(
    ("auth", "echo"),
    [
        ({"bearer": "hunter3/a+b="}, r"hunter3\/a+b="),
        ({"bearer": "hunter3/a+b="}, r"hunter3/a\u002Bb="),
        ({"bearer": "hunter3/a+b="}, r"hunter3/a+b\u003d"),
        ({"headers": {"Authorization": "Token hunter4"}}, "hunter4"),
    ],
)
async def test_an_echo_of_a_credential_is_blanked_out_in_any_spelling(scripted, auth, echo):
    answers(scripted, (401, f'{{"error": "no such token: {echo}"}}'.encode()))
    async with declared(scripted, {"auth": auth}).sidecar() as sidecar:
        action = await sidecar.run(await sidecar.submit("thing.make", {"id": "1"}))
    assert action.reason.endswith('no such token: ***"}')
    assert "hunter" not in f"{action.history}{sidecar.events}"


async def test_a_lookup_succeeds_once_the_cached_copy_has_expired(scripted):
    def cache(request):
        if len(scripted.requests) < 5:
            return 200, {"items": []}, {"age": "600"}
        return 200, {"items": [{"ref": key_sent(scripted)}]}, {"age": "0"}

    answers(scripted, (500, {}), cache)
    action = await declared(scripted, lookup=LIST).run({"id": "1"})
    assert (action.state, len(scripted.writes)) == ("succeeded", 1)


@pytest.mark.parametrize(
    "signs",
    [
        lambda: {"age": "0", "x-cache": "HIT"},
        lambda: {"x-cache": "MISS", "x-cache-hits": "0", "cache-control": "stale-if-error=9"},
        lambda: {"date": formatdate(time.time() - 3600, usegmt=True)},
        lambda: {"date": "today"},
    ],
    ids=["new copy", "miss", "slow clock", "no date"],
)
async def test_a_fresh_answer_proves_absence(scripted, signs):
    def answer(request):
        if request.method == "GET":
            return 200, {"items": []}, signs()
        return 201 if scripted.writes[1:] else 500, {}

    scripted.answer = answer
    action = await declared(scripted, lookup=LIST).run({"id": "1"})
    assert (action.state, len(scripted.writes)) == ("succeeded", 2)


@pytest.mark.parametrize(
    ("encoding", "charset"),
    [
        ("utf-8-sig", ""),
        ("utf-8-sig", "; charset=UTF8"),
        ("utf-16", ""),
        ("utf-16-be", "; charset=utf-16be"),
        ("cp1252", '; charset="windows-1252"'),
        ("utf-8", "; charset=utf8mb4"),
    ],
)
async def test_json_is_read_by_its_byte_order_mark_or_its_charset(scripted, encoding, charset):
    body = json.dumps({"payer": "Zoë €"}, ensure_ascii=False).encode(encoding)
    answers(scripted, (200, body, {"content-type": f"application/json{charset}"}))
    action = await declared(scripted, result={"payer": "/payer"}).run({"id": "1"})
    assert action.result == {"payer": "Zoë €"}
