"""The examples of docs/http.md and docs/events.md, and the credentials of docs/security.md."""

import json
import shlex

import yaml

from onceward.access import Access
from onceward.settings.http import HttpSettings
from tests.api.desk import token_of
from tests.api.schemas import validate_event
from tests.docs.test_docs import blocks
from tests.support.sidecars import ROOT

HTTP, EVENTS = ROOT / "docs/http.md", ROOT / "docs/events.md"
SECURITY = ROOT / "docs/security.md"


def test_the_first_request_gets_the_answer_that_is_shown(desk):
    _, url, _, header, _, body = shlex.split(blocks(HTTP, "sh")[0].replace("\\\n", ""))
    path = url.removeprefix(f"http://{HttpSettings().http}")
    answer = desk.ask("POST", path, content=body, headers=dict([header.split(": ")])).json()
    assert json.loads(blocks(HTTP, "json")[0]).items() <= answer.items()


def test_the_credentials_load(tmp_path, monkeypatch):
    (tmp_path / "token").write_text(token_of("a"))
    monkeypatch.setenv("REFUND_DESK_TOKEN", token_of("b"))
    text = blocks(SECURITY, "yaml")[0].replace("/run/secrets/agent", str(tmp_path))
    access = Access(HttpSettings(**yaml.safe_load(text)))
    assert access.identify(token_of("a")).covers("mail.send")
    assert access.identify(token_of("b")).may("approve")


def test_the_events_fit_their_schemas():
    events = [json.loads(it) for it in blocks(EVENTS, "json")]
    assert [it["type"] for it in events] == ["shop.refund", "onceward.cancel"]
    for event in events:
        validate_event(event)
