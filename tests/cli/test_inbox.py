"""Pauses, dead letters and the causes of stalls on the command line."""

import asyncio
import json

import pytest

from onceward.app import letters
from onceward.app.backend import connect
from onceward.core import pauses
from onceward.core.rules.operator import Decision
from onceward.settings.load import load_settings
from onceward.transport.message import DeadLetter, Message

pytestmark = pytest.mark.slow


def by(name, why="it is time"):
    return "--by", name, "--why", why


def listed(shop, *command):
    return [json.loads(line) for line in shop(*command, "--json").stdout.splitlines()]


def test_a_resume_lifts_one_pause_however_often_it_is_run(shop):
    shop.run()
    for name, why in (("ana", "fraud"), ("ana", "fraud"), ("bo", "upgrade"), ("bo", "audit")):
        assert shop("pause", "--all", *by(name, why)).exit_code == 0
    exported = map(json.loads, shop("export").stdout.splitlines())
    kept = [it["detail"] for it in exported if it.get("kind") == "pause"]
    assert [it["why"] for it in kept] == ["fraud", "upgrade", "audit"]

    for name in ("cy", "bo"):
        assert f"{kept[1]['at_ms']} by bo: upgrade" in shop("resume", "--all", *by(name)).stderr
    for _ in range(2):
        lifted = shop("resume", "--all", "--pause", str(kept[1]["at_ms"]), *by("cy"))
        assert "all is still paused" in lifted.stdout
    assert [shop("resume", "--all", *by("ana")).exit_code for _ in range(2)] == [0, 1]
    assert (shop.run({"order": "A"}).receipts, shop.ledger) == ({}, [])
    assert shop("resume", "--all", *by("bo")).stdout == "Resumed all.\n"
    assert list(shop.run().receipts) == shop.ledger == ["A"]

    shop("pause", "--all", *by("ana"))
    assert shop("resume", "--all", *by("the next shift")).stdout == "Resumed all.\n"


def test_a_pause_of_format_1_stands_beside_a_new_one():
    halts = pauses.read_halts(b'{"pauses":{"all":{"by":"ana","why":"fraud","at_ms":5}}}')
    pauses.add(halts, "all", Decision("bo", "upgrade"), 5)
    assert pauses.brake(halts, ["t"], "p").reason == "ana paused all: fraud; bo paused all: upgrade"
    pauses.lift(halts, "all", 6, Decision("bo", "done"), 5)
    assert halts.pauses == {"all": pauses.Pause("ana", "fraud", 5)}


def test_letters_in_a_file_are_named_found_dismissed_and_redriven_once(shop):
    shop.run({"order": "A", "fate": 7})
    shop("send", "shop.chrage", "--data", '{"order": "B"}')
    event = {"specversion": "1.0", "id": "1", "source": "s", "type": "shop.charge"}
    sound = Message("t", 0, 1, json.dumps(event | {"data": {"order": "C"}}).encode())
    settings = load_settings({}, shop.env)

    async def search_and_redrive():
        async with connect(settings) as one, connect(settings) as other:
            await one.dead.put([DeadLetter(sound, "refused", "Onceward failed on it", 1)])
            found = [await letters.with_key(one, it) for it in ("a", "B", "c", "7")]
            assert [len(it) for it in found] == [1, 1, 1, 0]

            async def redrive(backend):
                ids, decision = [found[2][0].letter.id], Decision("ana", "it is mended")
                return [it async for _, it in letters.decide(backend, ids, "redriven", decision)]

            assert await asyncio.gather(redrive(one), redrive(other)) == [[None], [None]]

    asyncio.run(search_and_redrive())
    assert [it["what"] for it in shop.show("C")["history"]] == ["admitted"]
    assert list(shop.run().receipts) == shop.ledger == ["C"]
    assert shop("dead", "dismiss", "--code", "unknown_type", *by("bo", "a typo")).exit_code == 0
    waits, dismissed, redriven = listed(shop, "dead", "list", "--all")
    assert listed(shop, "dead", "list") == [waits]
    assert (waits["type"], waits["key"], "action" in waits) == ("shop.charge", "A", False)
    assert (dismissed["dismissed"], dismissed["decision"]["why"]) == (True, "a typo")
    assert (redriven["decision"]["by"], redriven["action"]) == ("ana", shop.show("C")["id"])
    for verb in ("dismiss", "redrive"):
        late = shop("dead", verb, redriven["id"], *by("bo"))
        assert (late.exit_code, "already redriven by ana" in late.stderr) == (1, True)


def test_the_stalled_actions_of_one_cause_are_retried(shop):
    shop.env["ONCEWARD_MAX_ATTEMPTS"] = "1"
    shop.run({"order": "A", "fate": "buggy"}, {"order": "B", "fate": "buggy"})
    (cause,) = listed(shop, "stalled")
    assert (cause["actions"], cause["type"]) == (2, "shop.charge")
    assert "KeyError: 'total'" in cause["error"]
    assert shop("retry", "--cause", cause["cause"], *by("ana")).exit_code == 2
    assert shop("retry", "--all", "--cause", "other", *by("ana")).stdout == "Retried 0 of 0.\n"
    told = shop("retry", "--all", "--cause", cause["cause"], *by("ana")).stdout
    assert (told, shop("stalled").stdout) == ("Retried 2 of 2.\n", "No action is stalled.\n")
