import json

import pytest

pytestmark = pytest.mark.slow
WHY = ("--by", "on-call", "--why", "looked it up")


def test_a_second_run_prints_the_same_receipts_and_sends_nothing(shop):
    orders = [{"order": "A"}, {"order": "注文"}, {"order": "A"}, {"order": "C", "fate": "declined"}]
    first, second = shop.run(*orders), shop.run(*orders)
    assert (first.returncode, second.returncode) == (1, 1)  # One of them was declined.
    states = {key: receipt["state"] for key, receipt in first.receipts.items()}
    assert states == {"A": "succeeded", "注文": "succeeded", "C": "failed"}
    assert sorted(first.stdout.splitlines()) == sorted(second.stdout.splitlines())
    assert sorted(shop.ledger) == ["A", "注文"]


def test_bad_lines_of_a_windows_file_are_reported_by_number_kept_and_redriven(shop):
    lines = [
        '{"type": "shop.charge", "data": {"order": "A"}}',
        "",
        "{oops",
        '{"type": "shop.charge", "data": {"order": "A", "fate": "lost"}}',
        '{"type": "shop.charge", "data": {}}',
        '{"type": "shop.chrage", "data": {"order": "B"}}',
    ]
    file = shop.folder / "events.jsonl"
    file.write_text("\r\n".join(lines), encoding="utf-16", newline="")
    done = shop.run(file=file)

    assert (done.returncode, list(done.receipts), shop.ledger) == (1, ["A"], ["A"])
    for said in ("line 3: not valid JSON", "differs in fate", "line 5: ", "line 6: no handler"):
        assert said in done.stderr
    letters = [json.loads(line) for line in shop("dead", "list", "--json").stdout.splitlines()]
    codes = ["not_cloudevent", "conflict", "invalid_payload", "unknown_type"]
    assert [letter["code"] for letter in letters] == codes

    again = shop("dead", "redrive", "--all", *WHY)
    assert (again.exit_code, again.stdout) == (1, "Redrove 0 of 4.\n")
    assert len(shop("dead", "list", "--json").stdout.splitlines()) == 4


def test_an_unknown_action_names_its_reference_and_is_resolved_with_who_and_why(shop):
    done = shop.run({"order": "A", "fate": "lost"}, {"order": "B", "fate": "lost"})
    key = shop.show("A")["effects"][0]["key"]
    assert (done.returncode, done.receipts) == (3, {})
    assert f"whether psp has the external key {key}" in done.stderr
    assert '{"order":"A","fate":"lost"}' in shop("show", key).stdout

    assert "name the last send" in shop("resolve", key, "--not-applied", *WHY).stderr
    assert "go together" in shop("resolve", key, "--applied", *WHY).stderr
    assert "changed since" in shop("resolve", key, "--recheck", "--revision", "1", *WHY).stderr
    assert shop("resolve", key, "--applied", "--result", '{"charge": 7}', *WHY).exit_code == 0
    assert shop("resolve", "--unverifiable", *WHY, key="B").exit_code == 0

    receipts = shop.run().receipts
    assert (receipts["A"]["state"], receipts["A"]["result"]) == ("succeeded", {"charge": 7})
    assert receipts["B"]["state"] == "unverifiable"
    assert "on-call decided applied: looked it up." in shop("show", key).stdout
    assert sorted(shop.ledger) == ["A", "B"]


def test_an_approval_needs_the_digest_that_was_shown(shop):
    shop.run(*({"order": name, "fate": "large"} for name in "ABC"))
    digests = {name: shop.show(name)["explanation"]["approval"]["digest"] for name in "AB"}

    assert f"--digest {digests['A']}" in shop("approve", *WHY, key="A").stderr
    assert shop("approve", "--digest", digests["B"], *WHY, key="A").exit_code == 1
    assert shop("approve", "--digest", digests["A"], *WHY, key="A").exit_code == 0
    assert "is canceled" in shop("deny", "--digest", digests["B"], *WHY, key="B").stdout
    assert "is canceled" in shop("cancel", *WHY, key="C").stdout
    assert (len(shop.run().receipts), shop.ledger) == (3, ["A"])


def test_an_incident_holds_until_it_is_overridden_or_closed(shop):
    shop.run()
    shop("incident", "open", "psp", "i-1", "--owner", "payments", *WHY)
    assert shop.run({"order": "A"}, {"order": "B"}).returncode == 3
    assert json.loads(shop("incident", "list", "--json").stdout)["held"] == 2
    assert shop.show("A")["explanation"]["owner"] == "payments"

    assert "name exactly" in shop("override", "--dependency", "crm", *WHY, key="A").stderr
    shop("override", "--dependency", "psp", *WHY, key="A")
    assert list(shop.run().receipts) == shop.ledger == ["A"]
    assert "has no incident" in shop("incident", "close", "psp", "i-2", *WHY).stderr
    shop("incident", "close", "psp", "i-1", *WHY)
    assert list(shop.run().receipts) == ["B"]


def test_a_pause_keeps_what_was_sent_in_for_a_later_run(shop):
    shop.run()
    shop("pause", "--provider", "psp", *WHY)
    assert shop("send", "shop.charge", "--data", '{"order": "A"}').stdout == "Sent 1 event.\n"
    assert shop("send", "shop.charge", "--data", '{"order": []}').exit_code == 1
    assert (shop.run().receipts, shop.ledger) == ({}, [])
    assert "is not paused" in shop("resume", "--all", *WHY).stderr
    shop("resume", "--provider", "psp", *WHY)
    assert shop.run().receipts["A"]["attempts"] == 1


def test_an_incident_on_a_misspelt_name_is_refused_unless_forced(shop):
    shop.run()
    done = shop("incident", "open", "PSP", "i-1", *WHY)
    assert (done.exit_code, "Did you mean 'psp'?" in done.stderr) == (1, True)
    assert shop("incident", "open", "PSP", "i-1", "--force", *WHY).exit_code == 0


def test_a_pause_of_a_misspelt_name_is_refused_unless_forced(shop):
    shop.run()
    for flag, right, wrong in (
        ("--provider", "psp", "pps"),
        ("--type", "shop.charge", "shop.chrge"),
    ):
        assert shop("pause", flag, right, *WHY).exit_code == 0
        done = shop("pause", flag, wrong, *WHY)
        assert (done.exit_code, right in done.stderr, done.stdout) == (1, True, "")
        assert shop("pause", flag, wrong, "--force", *WHY).exit_code == 0
    left = json.loads(shop("resume", "--provider", "pps", "--json", *WHY).stdout)["paused"]
    assert set(left) == {"provider:psp", "type:shop.charge", "type:shop.chrge"}


def test_a_signed_event_counts_once_its_key_is_in_the_keyring(shop):
    shop.run()
    key, keyring = shop.folder / "watch.key", shop.folder / "keyring.yaml"
    entry = shop("keygen", "watch", "--role", "monitor", "--out", str(key)).stdout
    keyring.write_text(f"keys:\n  - {entry}")
    data = json.dumps({"dependency": "psp", "incident": "i-1", "status": "open"})
    send = ("send", "onceward.incident", "--data", data, "--keyring", str(keyring))

    assert "unsigned" in shop(*send).stderr
    assert shop(*send, "--sign", str(key)).exit_code == 0
    assert json.loads(shop("incident", "list", "--json").stdout)["by"] == "watch"


def test_a_key_cannot_write_to_the_terminal(shop):
    shop.run({"order": "\x1b[2J\rState     failed"})
    shown = shop("show", key="\x1b[2J\rState     failed").stdout
    assert "Key       \\x1b[2J\\rState     failed" in shown
    assert "\x1b" not in shown


def test_send_gives_an_event_its_attributes(shop):
    shop.run()
    send = ("send", "shop.charge", "--data", '{"order": "A"}', "--attribute")
    assert "NAME=VALUE" in shop(*send, "correlationid").stderr
    assert shop(*send, "correlationid=ticket=7").exit_code == 0
    assert json.loads(shop("list", "ticket=7", "--json").stdout)["key"] == "A"


def test_erase_names_a_type_whose_older_actions_lack_the_scope(shop):
    shop.run({"order": "A"})
    erase = ("erase", "--scope", "acme", "--yes", *WHY)
    assert "shop.charge" not in shop(*erase).stdout
    shop.env["ONCEWARD_SCOPED"] = "shop.charge"
    assert shop.run().returncode == 0
    said = shop(*erase).stdout
    assert "has nothing of acme under that scope" in said
    assert "any actions of shop.charge from before" in said
