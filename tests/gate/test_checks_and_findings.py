import hashlib
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx2
import pytest

from onceward import Clear, Obsolete, Stale, checks, verify


def serving(*arguments, **options):
    transport = httpx2.MockTransport(lambda _: httpx2.Response(*arguments, **options))
    return httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")


@pytest.mark.parametrize(
    ("seen", "verdict"), [('"a"', Clear), ("a", Clear), ('W/"a"', Clear), ('"b"', Obsolete)]
)
async def test_an_etag_is_compared_however_it_is_quoted(seen, verdict):
    client = serving(200, headers={"ETag": '"a"'})
    assert type(await checks.etag_unchanged(client, "/x", seen)) is verdict


async def test_a_field_is_found_inside_and_compared_exactly():
    client = serving(200, content=b'{"a": [{"n": 9007199254740993, "on": true}]}')
    assert type(await checks.field_unchanged(client, "/x", "a.0.n", 9007199254740993)) is Clear
    assert type(await checks.field_unchanged(client, "/x", "a.0.n", 9007199254740992)) is Obsolete
    assert type(await checks.field_unchanged(client, "/x", "a.0.on", 1)) is Obsolete


async def test_a_change_can_hold_instead_of_ending():
    stale = Stale("crm")
    assert await checks.etag_unchanged(serving(404), "/x", "a", otherwise=stale) is stale
    assert await checks.field_unchanged(serving(410), "/x", "a", 1, otherwise=stale) is stale


@pytest.mark.parametrize(
    ("response", "error"),
    [
        ({"status_code": 500}, "answered 500"),
        ({"status_code": 302, "headers": {"Location": "/y"}}, "answered 302"),
        ({"status_code": 200, "json": {"b": 1}}, "has no"),
        ({"status_code": 200, "content": b" " * (2**20 + 1)}, "larger than|has no"),
    ],
)
async def test_a_check_that_cannot_tell_raises(response, error):
    with pytest.raises(Exception, match=error):
        await checks.field_unchanged(serving(**response), "/x", "a", 1)
    with pytest.raises(Exception, match=error):
        await checks.etag_unchanged(serving(**response), "/x", "a")


async def test_a_file_is_compared_by_its_digest(tmp_path):
    path = tmp_path / "terms.pdf"
    path.write_bytes(b"one")
    seen = hashlib.sha256(b"one").hexdigest()
    assert type(await checks.file_unchanged(path, f"sha256:{seen.upper()}")) is Clear
    path.write_bytes(b"two")
    assert await checks.file_unchanged(path, seen) == Obsolete(
        "terms.pdf changed since it was read"
    )
    path.unlink()
    with pytest.raises(FileNotFoundError):
        await checks.file_unchanged(path, seen)


def test_evidence_has_a_maximum_age_and_cannot_come_from_the_future():
    now, hour = datetime.now(UTC), timedelta(hours=1)
    assert type(checks.max_age(now - hour, 2 * hour)) is Clear
    assert type(checks.max_age(now - 3 * hour, 2 * hour)) is Obsolete
    with pytest.raises(ValueError, match="future"):
        checks.max_age(now + hour, 2 * hour)
    with pytest.raises(ValueError, match="time zone"):
        checks.max_age(datetime.now(), hour)


@pytest.mark.parametrize(
    ("good", "bad", "detail"),
    [
        (
            verify.identity(expected=1, found=[1]),
            verify.identity(expected=1, found=[1, 1]),
            "2 objects match, not 1",
        ),
        (
            verify.identity(expected=1, found=[1]),
            verify.identity(expected=1, found=[2]),
            "another object matches",
        ),
        (
            verify.mapping(expected="v3", found="v3"),
            verify.mapping(expected="v3", found="v2"),
            "version v2, not v3",
        ),
        (
            verify.authority(expected={"email": "crm"}, found={"email": "crm", "x": "y"}),
            verify.authority(expected={"email": "crm"}, found={"email": "import"}),
            "not written by its owner: email",
        ),
        (verify.order([1, 2, 2]), verify.order([1, 3, 2]), "1 of 3 are out of order"),
        (
            verify.coverage(expected=[1, 2], found=[2, 1, 3]),
            verify.coverage(expected=[1, 2], found=[2]),
            "1 of 2 are missing",
        ),
        (
            verify.surface(source={"a": "new"}, seen={"a": "new"}),
            verify.surface(source={"a": "new", "b": None}, seen={"a": "old"}),
            "the agent reads something else in a, b",
        ),
    ],
)
def test_each_finding_passes_or_says_what_is_wrong(good, bad, detail):
    assert (good.passed, bad.passed, bad.detail) == (True, False, detail)
    assert good.digest != bad.digest


def test_leaving_an_aspect_out_needs_a_reason():
    assert verify.not_applicable("order", "it has no events").passed
    with pytest.raises(ValueError, match="say why"):
        verify.not_applicable("order", " ")


@pytest.mark.slow
def test_the_crm_example_runs_in_one_command():
    script = Path(__file__).parents[2] / "examples/crm/run.py"
    printed = subprocess.check_output([sys.executable, script], text=True)
    ledger = printed.split("own ledger:")[1].split("Why")[0].split()
    assert [ledger.count(it) for it in ("backfills", "acme", "initech", "globex")] == [1, 1, 1, 0]
    assert "globex   superseded" in printed
