"""Every handler against its server: the drill, a lost reply, and kill -9. The server counts."""

import json
import subprocess
import sys

import pytest

from onceward.testing import drill
from onceward_handlers import entries
from tests.handlers import cases
from tests.support.ports import free_port
from tests.support.sidecars import environment, wait_for

pytestmark = pytest.mark.servers


@pytest.fixture(params=cases.SERVER_OF, ids=lambda make: make.__name__)
def case(request):
    return request.param(request.getfixturevalue(cases.SERVER_OF[request.param]))


def once(case):
    return {"debit": 1, "delivery": 1} if case.plugin == "remote" else 1


def write_only(case):
    return case.plugin == "webhook" and not case.section["billing"]["key_window"]


@pytest.mark.timeout(1200)  # The browser's drill starts Chromium sixteen times.
async def test_passes_the_drill_also_with_a_reply_or_a_request_lost_on_the_wire(case):
    struck = case.proxy.struck
    report = await drill(
        getattr(entries, case.plugin),
        case.sample,
        type=case.type,
        plugins={case.plugin: case.section},
        # Each look at a history opens a page, so fewer are taken within the settle time.
        settings={"backoff": 40} if case.plugin == "browser" else None,
        count=case.count,
        callback=case.callback,
        faults={"wire-reply": case.proxy.lose_reply, "wire-request": case.proxy.lose_request},
    )
    steps = 2 if case.plugin == "remote" else 1
    assert case.proxy.struck - struck == 2 * steps
    verdicts = {path.name.rpartition(":")[2]: path.onceward.verdict for path in report.paths}
    assert verdicts["clean"] == "effect"
    assert verdicts["wire-reply"] == ("unknown" if write_only(case) else "effect")
    cannot_prove_absence = write_only(case) or case.plugin in ("email", "sms")
    assert verdicts["wire-request"] == ("unknown" if cannot_prove_absence else "effect")


@pytest.mark.parametrize("case", [cases.email, cases.sms, cases.webhook], indirect=True)
async def test_an_operator_can_settle_an_unknown_without_knowing_its_result(case):
    case.section.pop("imap", None)
    case.proxy.lose_reply()
    payload = case.fresh()
    async with case.sidecar() as sidecar:
        action = await sidecar.submit(case.type, payload)
        await sidecar.advance(2 * 3600)
        assert (await sidecar.get(action)).state == "unknown"
        action = await sidecar.resolve(action, "applied", None)
    assert (action.state, case.count(payload)) == ("succeeded", 1)


def test_a_sidecar_killed_once_the_server_has_applied_does_not_apply_again(case, tmp_path):
    payload, port = case.fresh(), free_port()
    if write_only(case):
        case.section["billing"]["timeout"] = 5  # The lost worker is awaited until its deadline.
    settings = {"embedded": True, "lease": 2, "backoff": 0.05, "lanes": ["sales"]}
    settings |= {"plugins": {case.plugin: case.section}, "http": f"127.0.0.1:{port}"}
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    (tmp_path / "events.jsonl").write_text(json.dumps({"type": case.type, "data": payload}))
    command = [sys.executable, "-m", "onceward", "run", "--config", "config.yaml"]
    outbox = tmp_path / ".onceward/outbox.jsonl"

    def start(*more):
        return subprocess.Popen([*command, *more], cwd=tmp_path, env=environment({}))

    def published():
        lines = outbox.read_text().split("\n")[:-1] if outbox.exists() else []
        events = [json.loads(line) for line in lines]
        return [it["data"] for it in events if it["type"] in ("onceward.receipt", "onceward.state")]

    sidecar = start("--input", "events.jsonl")
    try:
        case.proxy.lose_reply(then=lambda: (sidecar.kill(), sidecar.wait()))
        assert sidecar.wait(120) == -9
        assert case.count(payload) in (1, {"debit": 1})
        assert not published()

        sidecar = start() if case.callback else start("--input", "events.jsonl")
        if case.callback:
            wait_for(lambda: _call_back(case, port), "the callback to be taken")
            wait_for(lambda: any(it["state"] == "succeeded" for it in published()), "a receipt")
        else:
            assert sidecar.wait(120) == (3 if write_only(case) else 0)
    finally:
        sidecar.kill()
        sidecar.wait()
    endings = [it["state"] for it in published() if it["state"] not in ("pending", "reconciling")]
    assert endings == ["unknown" if write_only(case) else "succeeded"]
    assert case.count(payload) == once(case)


def _call_back(case, port):
    told = case.callback("key=")
    url = f"http://127.0.0.1:{port}/v1/callbacks/sms?{told.query}"
    try:
        return cases.direct.post(url, content=told.body, headers=told.headers).status_code == 204
    except cases.httpx2.ConnectError:
        return False
