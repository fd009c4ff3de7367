"""A real sidecar with a console, and ways to bring its actions into each state."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import structlog
from click.testing import CliRunner

from onceward.cli.main import main
from onceward.core.identity import action_id
from tests.support.provider import Act
from tests.support.sidecars import environment
from tests.support.sidecars_topics import event

ROLES = {
    "on-call": {"role": "operator"},
    "finance": {"role": "approver"},
    "audit": {"role": "viewer"},
    "ledger": {"role": "viewer", "scopes": ["c-ledger"]},
    "agent": {"role": "agent"},
    "payouts": {"role": "operator", "types": ["shop.payout"]},
}
TOKENS = {name: uuid.uuid4().hex for name in ROLES}
SETTINGS = {
    "handlers": ["tests.console.handlers", "tests.console.checkout"],
    "credentials": {name: {**it, "token": TOKENS[name]} for name, it in ROLES.items()},
    "reconcile_budget": 0.5,
    "max_attempts": 2,
}


def follow(control):
    """Click a link or a button, and return the response once all of its page has loaded."""
    with control.page.expect_navigation() as arrived:
        control.click()
    return arrived.value


class Desk:
    def __init__(self, fleet, provider, http):
        self.fleet, self.provider, self.http = fleet, provider, http
        self.acts = {}
        """By order, what the provider does with its first send."""
        self.blind = set()
        """Orders whose lookups fail."""
        self._orders = {}
        provider.script = self._act
        self.sidecar = fleet.start()
        self.url = f"{self.sidecar.url}/console"

    def _act(self, request):
        if request.method == "GET":
            return Act(status=503) if self._orders.get(request.key) in self.blind else None
        self._orders[request.key] = request.order
        return self.acts.get(request.order) if request.number == 1 else None

    def propose(self, type, order=None, *, customer="c-1", attributes=None, **fields):
        """The action's id. Its key is new unless `order` is given."""
        data = {"order": order or new_key(), "customer": customer, **fields}
        self.fleet.topics.send([event(type, data, **(attributes or {}))])
        return action_id(self.fleet.settings["namespace"], type, customer, data["order"])

    def view(self, id):
        return self.http.get(f"{self.sidecar.url}/v1/actions/{id}", headers=bearer("audit")).json()

    def until(self, id, state, owner=None):
        def reached():
            view = self.view(id)
            if view.get("state") == state and owner in (None, view["explanation"]["owner"]):
                return view

        return self.fleet.until(reached, f"{id} to be {state}")

    def lost(self, type="shop.payout", order=None, **more):
        """Propose an action that is applied and never hears so."""
        order = order or new_key()
        self.acts[order] = Act(lose=True)
        self.blind.add(order)
        return self.propose(type, order, **more)

    def unknown(self, *given, **more):
        return self.until(self.lost(*given, **more), "unknown")

    def command(self, *arguments):
        return self.run(*arguments).stdout

    def run(self, *arguments, status=0, **settings):
        """In this process, to save its start, but in a thread, since Playwright has the loop."""
        env = environment(self.fleet.settings | settings)
        with ThreadPoolExecutor() as pool:
            words = [*map(str, arguments)]
            done = pool.submit(CliRunner().invoke, main, words, env=env, catch_exceptions=False)
        structlog.reset_defaults()
        assert done.result().exit_code == status, done.result().stderr
        return done.result()

    def history(self, id):
        return json.loads(self.command("show", id, "--json"))["history"]


def new_key():
    return f"o-{uuid.uuid4().hex[:8]}"


def bearer(name):
    return {"authorization": f"Bearer {TOKENS[name]}"}
