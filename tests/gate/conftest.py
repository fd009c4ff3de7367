"""The CRM example on real sidecars, Kafka and Redis."""

import json
import threading
import uuid

import pytest

from examples.crm.crm import Crm
from onceward.transport import message
from onceward.transport.cloudevents import encode
from onceward.transport.signing import SigningKey, sign
from tests.support.checker import check
from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import Event, event

ROLES = {"monitor": "monitor", "desk": "approver", "crm": "provider", "planner": "approver"}


class Office:
    """An agent, a monitor and an approver at work on one CRM."""

    def __init__(self, fleet, crm, keys):
        self.fleet, self.crm, self.keys = fleet, crm, keys
        self.topics = fleet.topics
        self.stalls = []

    def proposal(self, name, **fields):
        data = {"contact": name, "campaign": name, "replies_seen": 0, **fields}
        return event("crm.followup", data, source="planner")

    def propose(self, *names, **fields):
        self.topics.send(self.proposal(name, **fields) for name in names)

    def signed(self, signer, type, data):
        unsigned = message.Event(uuid.uuid4().hex, "/tests", type, data)
        value = encode(sign(unsigned, self.keys[signer], self.fleet.settings["namespace"]))
        return Event(value, [("content-type", b"application/cloudevents+json")])

    def control(self, *events):
        self.topics.send(events, topic=self.topics.names.control)

    def incident(self, status="open"):
        """Report the incident, and wait until it is in force."""
        data = {"dependency": "crm", "incident": "sync-1", "status": status, "reason": "sync down"}
        data["repair"] = {"type": "crm.backfill", "data": {"since": 0}}
        self.control(self.signed("monitor", "onceward.incident", data))
        self.barrier()

    def barrier(self):
        """Control events are taken in order, so a dead letter shows that all before it were."""
        marker = event("onceward.marker", {})
        self.control(marker)
        self.until(lambda: any(it.value == marker.value for it in self.topics.dead))

    def approval(self, name, signer="desk", **more):
        request = self.state(name, "awaiting_approval")["explanation"]["approval"]
        data = {**self.named(name), "digest": request["digest"], "version": request["version"]}
        return self.signed(signer, "onceward.approve", data | more)

    def named(self, name):
        return {"type": "crm.followup", "key": name, "scope": name}

    def stall(self, route):
        """Hold back the replies of a route. Returns (was reached, let go)."""
        reached, go = threading.Event(), threading.Event()
        self.stalls.append(go)

        def before_reply(asked):
            if asked == route:
                reached.set()
                go.wait(120)

        self.crm.before_reply = before_reply
        return reached, go

    def until(self, condition):
        return self.fleet.until(condition, timeout_s=180)

    def state(self, name, state):
        return self.until(lambda: self.topics.in_state(state).get(name))

    def show(self, name):
        done = self.fleet.command(
            "show", "--type", "crm.followup", "--key", name, "--scope", name, "--json"
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def reasons(self):
        headers = [value for it in self.topics.dead for _, value in it.headers]
        return b" ".join(headers).decode()

    def judge(self):
        self.topics.catch_up()
        ledger = [entry["key"] for entry in self.crm.ledger]
        assert check(ledger=ledger, outbox=self.topics.events) == []


@pytest.fixture
def office(kafka, redis_url, namespace, tmp_path):
    keys = {name: SigningKey.generate(name) for name in ROLES}
    keyring = tmp_path / "keyring.yaml"
    keyring.write_text(json.dumps({"keys": [keys[n].keyring_entry([ROLES[n]]) for n in ROLES]}))
    with (
        Crm() as crm,
        Fleet(
            kafka,
            redis_url,
            namespace,
            tmp_path,
            handlers=["examples/crm/followup.py"],
            plugins={"crm": {"url": crm.url}},
            keyring=str(keyring),
            concurrency=20,
        ) as fleet,
    ):
        made = Office(fleet, crm, keys)
        yield made
        for go in made.stalls:
            go.set()
