import asyncio
import json

from tests.audit import bank


def look_up(office, *events, flags=("--json",)):
    lines = [json.dumps({"type": f"bank.{type}", "data": data}) for type, data in events]
    arguments = "lookup", "-", "--handlers", "tests.audit.bank", *flags
    return office.cli(*arguments, input="\n".join(lines))


def outcomes(done):
    found = [json.loads(line)["effects"] for line in done.stdout.splitlines()]
    return [[(it["step"], it["outcome"]) for it in effects] for effects in found]


def test_it_finds_what_a_sidecar_sent_under_the_same_keys(office):
    async def send():
        async with office.open():
            await office.run("both", "a")

    asyncio.run(send())
    done = look_up(office, ("both", {"ref": "a", "customer": "carol"}))
    effects = json.loads(done.stdout)["effects"]
    assert [it["key"] for it in effects] == [key for key, _ in bank.ledger]
    assert outcomes(done) == [[("pay", "found"), ("post", "no_lookup")]]
    assert effects[0]["matches"] == [{"slip": "slip-of-a"}]
    assert done.exit_code == 3
    assert sum(bank.sends.values()) == 2


def test_it_never_sends_and_needs_no_server(office):
    payment = {"ref": "a", "customer": "carol"}
    done = look_up(office, ("both", payment), ("pay", payment))
    assert outcomes(done) == [
        [("pay", "not_found"), ("post", "not_reached")],
        [("pay", "not_found")],
    ]
    assert done.exit_code == 0
    assert look_up(office, ("secret", payment)).exit_code == 3
    assert not bank.sends


def test_a_duplicate_and_a_failed_lookup_are_told_apart(office):
    event = "pay", {"ref": "a", "customer": "carol"}
    key = json.loads(look_up(office, event).stdout)["effects"][0]["key"]
    bank.ledger.extend([(key, {})] * 2)
    done = look_up(office, event, ("pay", event[1] | {"fate": "unreadable"}))
    assert outcomes(done) == [[("pay", "duplicate")], [("pay", "error")]]
    assert f"{key}  duplicate" in look_up(office, event, flags=()).stdout


def test_a_bad_event_is_named_and_the_rest_are_looked_up(office):
    done = look_up(office, ("x", {}), ("pay", {}), ("pay", {"ref": "a", "customer": "carol"}))
    assert (done.exit_code, outcomes(done)) == (1, [[("pay", "not_found")]])
    assert "line 1: no handler is for 'bank.x'" in done.stderr
    assert "line 2: " in done.stderr
