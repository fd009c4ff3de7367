"""The gate on real Kafka and Redis, judged by the CRM's own ledger."""

import time

from tests.support.sidecars_topics import event


def entries(shown, what):
    return [entry for entry in shown["history"] if entry["what"] == what]


def test_a_crash_between_the_repair_and_its_acknowledgement_leaves_one_repair(office):
    sidecar = office.fleet.start()
    reached, go = office.stall("POST /backfills")
    office.incident()
    names = [f"c{number}" for number in range(20)]
    office.propose(*names)
    office.until(reached.is_set)
    sidecar.kill()
    go.set()
    assert office.crm.entries("messages") == []

    office.fleet.start(name=sidecar.name)
    office.propose(*names)
    receipts = office.fleet.receipts(21)

    assert {receipt["state"] for receipt in receipts.values()} == {"succeeded"}
    assert len(office.crm.entries("backfills")) == 1
    assert sorted(it["contact"] for it in office.crm.entries("messages")) == sorted(names)
    office.judge()


def test_a_partial_backfill_and_a_stale_cache_each_keep_the_hold(office):
    crm = office.crm
    office.fleet.start()
    crm.syncing, crm.backfill_skips, crm.cache_stuck = False, 1, True
    crm.reply("partial", at=1)
    crm.reply("cached", at=2)
    office.incident()
    office.propose("partial", "cached", replies_seen=1)

    def explanation(name):
        told = office.state(name, "quarantined")["explanation"]
        return told if told["owner"] == "crm-oncall" else None

    partial, cached = (office.until(lambda n=n: explanation(n)) for n in ("partial", "cached"))
    assert "coverage (1 of 1 are missing)" in partial["next"] and "surface" not in partial["next"]
    assert "surface (" in cached["next"] and "coverage" not in cached["next"]
    assert [it["blockers"][0]["repair_state"] for it in (partial, cached)] == ["succeeded"] * 2
    assert crm.entries("messages") == []

    crm.cache_stuck = False
    crm.sync()
    office.fleet.receipts(3)
    assert sorted(it["contact"] for it in crm.entries("messages")) == ["cached", "partial"]
    assert len(crm.entries("backfills")) == 1
    office.judge()


def test_a_backfill_that_brings_an_older_reply_makes_the_follow_up_obsolete(office):
    office.fleet.start()
    office.crm.reply("globex", at=200)
    office.crm.syncing = False
    office.crm.reply("globex", at=100)
    office.incident()
    office.propose("globex", replies_seen=1)

    receipt = office.state("globex", "superseded")
    assert receipt["reason"] == "replies changed since it was read"
    assert [entry["kind"] for entry in office.crm.ledger] == ["backfills"]
    office.judge()


def test_a_cancel_during_verification_wins_and_nothing_late_revives_it(office):
    office.fleet.start()
    reached, go = office.stall("GET /mailbox")
    office.incident()
    office.propose("acme")
    office.until(reached.is_set)
    office.topics.send([event("onceward.cancel", office.named("acme"))])
    receipt = office.state("acme", "canceled")
    go.set()

    office.incident("reopened")
    office.propose("acme", "witness")
    office.state("witness", "succeeded")
    (sent,) = office.crm.entries("messages")
    callback = {"key": sent["key"][:8] + receipt["action"]["id"], "outcome": "applied"}
    office.control(office.signed("crm", "onceward.callback", callback))
    office.barrier()

    shown = office.show("acme")
    assert (shown["state"], shown["effects"], entries(shown, "released")) == ("canceled", [], [])
    assert sent["contact"] == "witness"
    assert len(office.crm.entries("backfills")) == 2
    assert "no effect has the external key" in office.reasons()
    office.judge()


def test_fifty_concurrent_retries_consume_one_approval_and_one_release(office):
    office.fleet.start_several(2)
    office.incident()
    office.propose(*["acme"] * 25, discount=10)
    approvals = [office.approval("acme") for _ in range(25)]
    office.control(*approvals, *approvals)
    office.propose(*["acme"] * 25, discount=10)
    office.state("acme", "succeeded")
    office.barrier()
    office.until(lambda: not office.topics.lag())

    shown = office.show("acme")
    once = ("approval_requested", "approved", "released", "release_consumed", "intent")
    assert {what: len(entries(shown, what)) for what in once} == dict.fromkeys(once, 1)
    assert len(entries(shown, "delivered")) >= 49
    asked = [it for it in office.topics.events if it["data"]["state"] == "awaiting_approval"]
    assert len(asked) == len(office.crm.entries("messages")) == 1
    office.judge()


def test_an_approval_that_expires_during_a_hold_sends_nothing(office):
    office.fleet.start()
    _, go = office.stall("POST /backfills")
    office.incident()
    office.propose("acme", discount=10, approve_within=6)
    office.control(office.approval("acme"))

    assert office.state("acme", "expired")["reason"] == "its approval lapsed"
    go.set()
    office.fleet.receipts(2)
    assert len(entries(office.show("acme"), "approved")) == 1
    assert office.crm.entries("messages") == []
    office.judge()


def test_a_release_that_expires_sends_nothing_and_is_verified_again(office):
    office.fleet.start(release_ttl=3)
    office.incident()
    looks = []

    def outlast_the_first_release(route):
        looks.append(route)
        # After the check that met the hold, and the verifier's, comes the check before the send.
        if route == "GET /view" and looks.count(route) == 3:
            time.sleep(3.5)

    office.crm.before_reply = outlast_the_first_release
    office.propose("acme")
    office.state("acme", "succeeded")

    shown = office.show("acme")
    (consumed,), (intent,) = entries(shown, "release_consumed"), entries(shown, "intent")
    assert entries(shown, "release_voided")[0]["detail"]["release"] == 1
    assert consumed["detail"]["release"] == intent["detail"]["release"] > 1
    assert len(entries(shown, "verification")) == len(entries(shown, "released")) > 1
    assert len(office.crm.entries("messages")) == 1


def test_the_history_alone_tells_the_hold_the_repair_the_verification_and_the_release(office):
    office.fleet.start()
    office.incident()
    office.propose("acme")
    office.state("acme", "succeeded")
    shown = office.show("acme")
    (held,), (verified,), (released,), (intent,) = (
        [entry["detail"] | {"at_ms": entry["at_ms"]} for entry in entries(shown, what)]
        for what in ("held", "verification", "released", "intent")
    )
    repaired = entries(shown, "repair")[-1]["detail"]

    blocker = {"dependency": "crm", "incident": "sync-1", "generation": 1}
    for detail in (held, repaired, verified):
        assert blocker.items() <= detail.items()
    assert (held["observer"], held["reason"]) == ("incident", "sync down")
    assert (repaired["state"], repaired["attempt"]) == ("succeeded", 1)
    assert office.crm.entries("backfills")[0]["key"].endswith(repaired["repair"])
    assert verified["repair"] == repaired["repair"]
    assert [(it["aspect"], it["passed"], len(it["digest"])) for it in verified["findings"]] == [
        (aspect, True, 32)
        for aspect in ("identity", "mapping", "authority", "order", "coverage", "surface")
    ]
    assert released["verifications"] == [verified["verification"]]
    assert (released["policy"], released["mappings"], released["version"]) == ("2026-12", ["v3"], 0)
    assert intent["release"] == released["release"]
    assert verified["observed_ms"] <= released["at_ms"] <= intent["at_ms"] < released["expires_ms"]


def test_only_a_fresh_signature_of_the_right_role_and_not_the_proposer_counts(office):
    office.fleet.start()
    office.propose("acme", discount=10)
    digest = office.state("acme", "awaiting_approval")["explanation"]["approval"]["digest"]
    good = office.approval("acme")
    forged = office.approval("acme", reason="fine")
    forged.value = forged.value.replace(b'"fine"', b'"okay"')
    office.topics.send([good])
    office.control(
        event("onceward.approve", office.named("acme") | {"digest": digest}),
        forged,
        office.approval("acme", signer="monitor"),
        office.approval("acme", signer="planner"),
    )
    office.until(lambda: len(office.topics.dead) == 5)
    for reason in ("takes only onceward.cancel", "unsigned", "role", "proposed this action"):
        assert reason in office.reasons()
    assert office.show("acme")["state"] == "awaiting_approval"
    assert office.crm.ledger == []

    office.control(good, good)
    office.state("acme", "succeeded")
    office.until(lambda: "replayed" in office.reasons())
    assert len(office.crm.ledger) == 1


def test_a_thousand_actions_held_on_one_incident_share_one_repair(office):
    office.fleet.start_several(2)
    office.fleet.command("pause", "--type", "crm.backfill", "--why", "to hold them all first")
    office.incident()
    office.propose(*(f"c{number}" for number in range(1000)))
    office.until(lambda: len(office.topics.in_state("quarantined")) == 1000)
    office.fleet.command("resume", "--type", "crm.backfill", "--why", "all are held")

    receipts = office.fleet.receipts(1001, timeout_s=200)
    assert {receipt["state"] for receipt in receipts.values()} == {"succeeded"}
    assert len(office.crm.entries("backfills")) == 1
    assert len(office.crm.entries("messages")) == 1000
    office.judge()
