"""An embedded sidecar at a provider whose behaviour each order's name chooses."""

import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx2

from tests.support.provider import Act, Hold, Provider
from tests.support.sidecars import Sidecar, wait_for

HANDLERS = ["tests.support.shop", "tests.api.handlers"]
CREDENTIALS = {
    "bot": {"role": "agent", "previous_token": "the-previous-token-of-bot"},
    "clerk": {"role": "agent", "types": ["desk.*"]},
    "auditor": {"role": "viewer"},
    "manager": {"role": "approver"},
    "oncall": {"role": "operator"},
    "deskhand": {"role": "operator", "types": ["desk.*"]},
    "writeonly": {"role": "provider"},
    "lookup": {"role": "provider"},
    "prober": {"role": "monitor"},
    "kubelet": {"role": "drain"},
}


def token_of(name):
    return f"the-present-token-of-{name}"


def credentials():
    return {name: it | {"token": token_of(name)} for name, it in CREDENTIALS.items()}


def new_order(fate="pay", **more):
    """`fate` is pay, lose (the reply), decline, or hold (until `Desk.release`)."""
    return {"order": f"{fate}-{uuid.uuid4().hex[:12]}", "customer": "c", **more}


@dataclass
class Desk:
    sidecar: Sidecar
    provider: Provider
    holds: dict
    http: httpx2.Client

    @property
    def url(self):
        return self.sidecar.url

    def ask(self, method, path, by=None, headers=None, **more):
        bearer = {"authorization": f"Bearer {token_of(by)}"} if by else {}
        return self.http.request(method, path, headers=bearer | (headers or {}), **more)

    def propose(self, type, data, by=None, *, attributes=None, **query):
        event = {"type": type, "data": data, **(attributes or {})}
        return self.ask("POST", "/v1/actions", by, json=event, params=query)

    def blocked(self, type, data, by=None):
        return self.propose(type, data, by, wait=60, until="blocked").json()

    def ending(self, id, by=None):
        return self.ask("GET", f"/v1/actions/{id}?wait=60", by).json()

    def effects(self, order):
        return self.provider.applied()[order["order"]]

    def held(self, order):
        wait_for(lambda: self.holds.setdefault(order["order"], Hold()).arrived, "the send")

    def release(self, order):
        self.holds.setdefault(order["order"], Hold()).release()


@contextmanager
def open_desk(folder, cold=False, **settings):
    holds = {}

    def script(request):
        fate = (request.order or "").partition("-")[0]
        if fate == "hold":
            return Act(hold_before=holds.setdefault(request.order, Hold()))
        return {"lose": Act(lose=True), "decline": Act(status=402)}.get(fate)

    with ExitStack() as stack:
        provider = stack.enter_context(Provider(script=script))
        settings = {
            "embedded": True,
            "data_dir": folder / "data",
            "handlers": HANDLERS,
            "plugins": {"shop": {"url": provider.url}},
            "backoff": 0.05,
        } | settings
        sidecar = Sidecar(settings, folder / "sidecar.log", env={"SHOP_TIMEOUT": 60}, cold=cold)
        stack.callback(sidecar.kill)
        http = httpx2.Client(base_url=sidecar.ready().url, trust_env=False, timeout=90)
        yield Desk(sidecar, provider, holds, stack.enter_context(http))
        http.close()
        assert "Traceback" not in sidecar.log
