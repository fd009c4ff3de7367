"""The probe on small programs and providers, judged by the provider's own ledger."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from onceward.testing.probe.programs import Commands
from onceward.testing.probe.proxy import Upstream
from onceward.testing.probe.redaction import Secrets
from onceward.testing.probe.runs import Probe
from tests.handlers.servers.running import Scripted
from tests.support.ports import free_port
from tests.support.sidecars import ROOT, is_gone, wait_for

pytestmark = pytest.mark.slow

PRELUDE = """
import os, socket, sys, time
ORDER, URL = os.environ["PROBE_FRESH"], os.environ["SHOP_URL"]
address, _, base = URL.split("@")[-1].removeprefix("http://").partition("/")

def call(path, key="", method="POST", timeout=60, head=""):
    with socket.create_connection(address.split(":"), timeout) as line:
        head += f"Idempotency-Key: {key}\\r\\n" if key else ""
        head += "Content-Length: 12\\r\\n"
        line.sendall(f"{method} /{base}{path} HTTP/1.0\\r\\n{head}\\r\\n{ORDER}".encode())
        if not line.recv(99).startswith(b"HTTP/1.1 200"):
            raise OSError

def retried(path, key=str, **options):
    for _ in range(3):
        try:
            return call(path, key(), **options)
        except OSError:
            pass
    sys.exit(1)
"""


@pytest.fixture
def shop(tmp_path, monkeypatch):
    """A provider that charges for each POST to `charges`, but only once for one key."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    ledger, keys = tmp_path / "ledger", set()
    ledger.touch()

    def answer(request):
        key = request.headers.get("idempotency-key")
        if "charges" in request.path and request.method != "GET" and key not in keys:
            keys.update([key] if key else [])
            with ledger.open("a") as file:
                print(request.body.decode(), time.time(), file=file)
        return 200, {}

    class Shop(Scripted):
        count = "grep -c {{fresh}} ledger"

        def charges(self):
            return len(ledger.read_text().splitlines())

        def program(self, source):
            Path("program.py").write_text(PRELUDE + source)
            return [sys.executable, "-IS", "program.py"]

        async def probe(self, source, *only, count=count, url="", late=60, settle=0, timeout=60):
            url = url or f"{self.url}/api"
            commands = Commands(self.program(source), count, "SHOP_URL", url, timeout, False)
            probe = Probe(commands, Upstream(url, Secrets([])), late, settle)
            return {it.name: it for it in await probe.paths(only, lambda _: None)}

        def command(self, source, *flags):
            usual = ["--upstream", f"{self.url}/api", "--env", "SHOP_URL", "--count", self.count]
            return [
                "onceward",
                "probe",
                *usual,
                "--settle",
                "0",
                *flags,
                "--",
                *self.program(source),
            ]

    with Shop(answer) as provider:
        yield provider


def run(command, **options):
    shell = isinstance(command, str)
    return subprocess.run(
        command, shell=shell, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )


def row(path):
    outcome, codes = path.onceward, [it.code for it in path.mistakes]
    return outcome.belief, sum(outcome.provider.values()), outcome.verdict, path.retry, *codes


async def test_a_plain_retry_doubles_whatever_reached_the_provider(shop):
    # Only the fifth run is impatient, so that a busy machine spoils no other.
    paths = await shop.probe("""
print(file=open("runs", "a"), flush=True)
try: call('/charges', timeout=0.2 if os.path.getsize("runs") == 5 else 60)
except OSError: call('/charges')
""")

    assert {name: row(it) for name, it in paths.items()} == {
        "clean": ("succeeded", 1, "effect", "none"),
        "POST /charges:request-lost": ("succeeded", 1, "effect", "no key"),
        "POST /charges:reply-lost": ("succeeded", 2, "duplicate", "no key", "duplicate"),
        "POST /charges:reply-late": ("succeeded", 2, "duplicate", "no key", "duplicate"),
        "POST /charges:error-after": ("succeeded", 2, "duplicate", "no key", "duplicate"),
        "POST /charges:crash-after-send": ("succeeded", 2, "duplicate", "no key", "duplicate"),
    }
    assert shop.charges() == 11


@pytest.mark.parametrize(
    ("key", "after_crash"),
    [
        ("ORDER", ("succeeded", 1, "effect", "same key")),
        ("str(os.getpid())", ("succeeded", 2, "duplicate", "new key", "duplicate")),
    ],
)
async def test_only_a_key_that_follows_from_the_order_survives_a_crash(shop, key, after_crash):
    source = f"retried('/charges', lambda: {key})"
    paths = await shop.probe(source, late=0, count="wc -l < ledger")

    assert row(paths["POST /charges:reply-lost"]) == ("succeeded", 1, "effect", "same key")
    assert row(paths["POST /charges:crash-after-send"]) == after_crash
    assert "Set --late above its timeout" in paths["POST /charges:reply-late"].note


@pytest.mark.parametrize(
    ("status", "request_lost", "reply_lost"),
    [
        (0, ["no effect", "false_success"], ["effect"]),
        (1, ["no effect"], ["effect", "false_failure"]),
        (3, ["unknown"], ["unknown"]),
    ],
)
async def test_the_exit_status_is_held_against_the_ledger(shop, status, request_lost, reply_lost):
    source = f"try: call('/charges')\nexcept OSError: sys.exit({status})"
    paths = await shop.probe(source, "POST /charges:request-lost", "POST /charges:reply-lost")

    found = [[it.onceward.verdict, *(m.code for m in it.mistakes)] for it in paths.values()]
    assert found == [["effect"], request_lost, reply_lost]


async def test_a_write_that_the_count_does_not_see_is_never_called_safe(shop):
    source = (
        "retried('/emails'); call('/charges', method='GET'); retried('/charges', lambda: ORDER)"
    )
    paths = await shop.probe(source, "POST /emails:reply-lost", "POST /charges:reply-lost")

    emails, charges = paths["POST /emails:reply-lost"], paths["POST /charges:reply-lost"]
    assert row(emails) == ("succeeded", 1, "unknown", "no key")
    assert "The count cannot tell" in emails.note
    assert (row(charges), charges.note) == (("succeeded", 1, "effect", "same key"), "")


async def test_a_duplicate_cannot_hide_behind_a_write_that_was_left_out(shop):
    source = "try: call('/charges')\nexcept OSError: call('/charges'); sys.exit(1)\n"
    paths = await shop.probe(f"{source}call('/more-charges')", "POST /charges:reply-lost")
    assert row(paths["POST /charges:reply-lost"]) == ("failed", 2, "unknown", "no key")
    assert "others were left out" in paths["POST /charges:reply-lost"].note


async def test_concurrent_writes_with_new_addresses_in_each_run_are_each_struck(shop):
    source = """
import threading
slug = ORDER.translate(str.maketrans("0123456789", "ghijklmnop"))
paths = [f"/charges/{ORDER}-1", f"/charges/{ORDER}-2", f"/{slug}/charges"]
for it in [threading.Thread(target=retried, args=[path]) for path in paths]:
    it.start()
"""
    writes = ["POST /charges/*", "POST /charges/*#2", "POST /*/charges"]
    paths = await shop.probe(source, *(f"{it}:reply-lost" for it in writes))

    assert [row(it) for it in paths.values()] == [
        ("succeeded", 3, "effect", "none"),
        *[("succeeded", 4, "duplicate", "no key", "duplicate")] * 3,
    ]


async def test_a_count_that_lags_is_waited_for(shop):
    Path("count.py").write_text(
        "import time\nprint(sum(float(it.split()[1]) < time.time() - 0.4 for it in open('ledger')))"
    )
    count = f"{sys.executable} -IS count.py"
    paths = await shop.probe(
        "retried('/charges')", "POST /charges:reply-lost", count=count, settle=None
    )
    assert [it.onceward.provider["effects"] for it in paths.values()] == [1, 2]


@pytest.mark.parametrize(
    ("source", "options", "code", "words"),
    [
        ("pass", {}, "nothing_sent", "never called the proxy"),
        ("print(ORDER, file=open('ledger', 'a'))", {}, "nothing_sent", "some other way"),
        ("call('/charges', method='GET')", {}, "nothing_sent", "only read"),
        ("call('/emails')", {}, "nothing_counted", "cannot tell"),
        ("sys.exit(7)", {}, "clean_run_fails", "did not exit with 0"),
        ("time.sleep(600)", {"timeout": 1}, "clean_run_fails", "--timeout"),
        ("call('/charges', 'always-the-same')", {}, "runs_differ", "{{fresh}}"),
        ("call('/charges')", {"url": "down"}, "not_forwarded", "gave no answer"),
    ],
)
async def test_a_clean_run_that_proves_nothing_ends_the_probe(shop, source, options, code, words):
    if "url" in options:
        options = {"url": f"http://127.0.0.1:{free_port()}/api"}
    (path,) = (await shop.probe(source, **options)).values()
    (mistake,) = path.mistakes
    assert mistake.code == code
    assert words in mistake.message


@pytest.mark.parametrize(
    ("count", "words"),
    [
        ('[ "$(wc -l < ledger)" -lt 4 ] && wc -l < ledger', "--count exited with 1"),
        ("wc -l < ledger; echo . >> calls; [ $(wc -l < calls) != 6 ] || echo >> ledger", "changed"),
    ],
)
async def test_a_count_that_fails_or_moves_later_keeps_the_paths_before_it(shop, count, words):
    *earlier, last = (await shop.probe("retried('/charges')", count=count)).values()
    assert [it.passed for it in earlier] == [True, True]
    assert (last.onceward.verdict, last.mistakes[0].code) == ("unknown", "probe_stopped")
    assert words in last.mistakes[0].message


async def test_a_duplicate_that_shows_only_after_its_path_is_not_passed(shop):
    count = "echo $(($(grep -c {{fresh}} ledger) > 0)); echo . >> calls"
    count = f'if [ "$(cat calls | wc -l)" -lt 6 ]; then {count}; else {shop.count}; fi'
    paths = await shop.probe("retried('/charges')", "POST /charges:reply-lost", count=count)
    lost = paths["POST /charges:reply-lost"]
    assert row(lost) == ("succeeded", 1, "unknown", "no key", "count_lags")


async def test_a_count_may_be_by_kind_and_may_fail_once(shop):
    count = (
        """[ -e tried ] || { touch tried; exit 9; }; echo "{\\"charges\\": $(wc -l < ledger)}\""""
    )
    paths = await shop.probe("call('/charges')", "clean", count=count)
    assert paths["clean"].onceward.provider == {"charges": 1}


CHILD = """
if not (child := os.fork()):
    time.sleep(600)
print(os.getpid(), child, file=open("pids", "a"), flush=True)
"""


async def test_no_child_outlives_its_run(shop):
    await shop.probe(f"{CHILD}call('/charges')", "POST /charges:crash-after-send")
    pids = Path("pids").read_text().split()
    assert len(pids) == 8
    wait_for(lambda: all(map(is_gone, pids)), "the program's processes to end")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_ends_the_program_and_its_children(shop, number):
    (pids := Path("pids")).touch()
    command = shop.command(f"{CHILD}time.sleep(600)", "--sandbox")
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as probe:
        wait_for(lambda: pids.read_text().endswith("\n"), "the program to start")
        probe.send_signal(number)
        assert b"interrupted" in probe.communicate()[1]
    assert probe.returncode == 130
    wait_for(lambda: all(map(is_gone, pids.read_text().split())), "the program's processes to end")


def test_the_reports_hold_no_secret_and_their_command_repeats_one_path(shop, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "hush-in-the-environment")
    source = """
print("hush-printed"); print("hush-printed", file=sys.stderr)
assert sys.argv[2] == os.environ["SHOP_API_KEY"]
retried("/bot1:hush/charges?sig=hush-query", lambda: "hush" + str(time.time()),
        head=f"Authorization: Bearer {sys.argv[1]}\\r\\n")
"""
    url = shop.url.replace("//", "//me:hush-password@") + "/hushbase"
    flags = ["--upstream", url, "--sandbox", "--late", "0", "--json", "--junit", "out/probe.xml"]
    done = run([*shop.command(source, *flags), "hush-on-the-wire", "hush-in-the-environment"])

    junit = Path("out/probe.xml").read_text()
    assert "hush" not in (done.stdout + done.stderr + junit).replace("hushbase", "")
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"]) == (1, False)
    lost = report["paths"][2]
    assert {key: lost[key] for key in ("name", "belief", "provider", "verdict", "retry")} == {
        "name": "POST /*/charges:reply-lost",
        "belief": "succeeded",
        "provider": {"effects": 2},
        "verdict": "duplicate",
        "retry": "new key",
    }
    suite = ElementTree.fromstring(junit).find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("6", "3")

    charged = shop.charges()
    assert "SECRET_1" in run(lost["rerun"]).stderr
    again = run(lost["rerun"], env=os.environ | {"SECRET_1": "me:again", "SECRET_2": "any-token"})
    assert again.returncode == 1
    assert "1 of 2 paths passed. Duplicates: 1." in again.stdout
    assert shop.charges() == charged + 4


@pytest.mark.servers
def test_stripes_sdk_charges_twice_where_keys_are_ignored_and_once_behind_onceward():
    flags = ["--only", "POST /v1/payment_intents:reply-lost", "--settle", "0", "--json"]
    done = run([sys.executable, "examples/probe/run.py", "stripe-without-keys", *flags], cwd=ROOT)

    paths = [json.loads(line)["paths"][1] for line in done.stdout.splitlines()]
    assert [(it["verdict"], it["retry"]) for it in paths] == [
        ("duplicate", "same key"),
        ("effect", "none"),
    ], done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "pass --sandbox"),
        (("--sandbox", "--upstream", "127.0.0.1:9"), "http or https URL"),
        (("--sandbox", "--env", "SHOP_URL=hush"), "only the name"),
        (("--sandbox", "--count", "echo hush"), "printed something else"),
    ],
)
def test_a_probe_that_cannot_run_says_why_and_sends_nothing(shop, flags, message):
    done = run(shop.command("call('/charges')", *flags))
    assert (done.returncode, shop.requests) == (2, [])
    assert message in done.stderr
    assert "hush" not in done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["curl -u hush: http://127.0.0.1/"],
        ["curl -H 'Authorization: Bearer hush' -H \"X-Api-Key: hush2\""],
        ["agent", "--api-key", "hush hush", "--password=hush"],
        ["env", "STRIPE_SECRET_KEY=hush", "agent", '{"accessToken": "hush2"}'],
        ["http://127.0.0.1/charges?access_token=hush&limit=5"],
        ["https://127.0.0.1/services/T0/hush4F9aKq0LmZ7xWb2Rt8Yc", "sk_test_hush"],
    ],
)
def test_a_secret_is_known_by_its_place_in_a_command(words):
    assert "hush" not in Secrets(words).command(words)


def test_a_command_without_secrets_is_written_as_it_is():
    words = [
        "python",
        "-u",
        "pay.py",
        "--key",
        "A-{{fresh}}",
        "",
        'curl -u "me:$KEY" x',
        "--idempotency-key",
        "abc",
    ]
    printed = run(f"printf '%s\\n' {Secrets(words).command(words)}").stdout
    assert printed.splitlines() == words


async def test_a_count_that_stops_at_one_does_not_pass_a_plain_retry(shop):
    source, path = "retried('/charges')", "POST /charges:reply-lost"
    on_one_line = "xargs < ledger | grep -c {{fresh}}"
    paths = await shop.probe(source, path, count=on_one_line)
    assert shop.charges() == 4
    assert row(paths[path]) == ("succeeded", 1, "unknown", "no key", "count_unproven")

    # As for a provider that keeps one charge for an order, where a total shows that it can grow.
    paths = await shop.probe(source, path, count="cut -c-12 ledger | sort -u | wc -l")
    assert row(paths[path]) == ("succeeded", 1, "effect", "no key")


@pytest.mark.parametrize(
    ("word", "secret"),
    [
        ("curl -sfu admin:{} $URL", "hunter2"),
        ("curl -uadmin:{} $URL", "hunter2"),
        ("mysql -uroot -p{} -e 'select 1'", "hunter2"),
        ("redis-cli -h db -a {} llen charges", "hunter2"),
        ("https://hooks.example/in/{}", "550e8400-e29b-41d4-a716-446655440000"),
        ("https://chat.example/{}/send", "bot123456:ABC-DEF1234ghIkl-zyx57W2v1u123ew11"),
    ],
)
def test_a_secret_in_a_short_flag_or_a_webhooks_address_is_left_out(word, secret):
    words = ["--count", word.format(secret)]
    written = Secrets(words).command(words)
    assert "SECRET_1" in written
    assert not any(secret[at : at + 6] in written for at in range(len(secret) - 5))


@pytest.mark.parametrize("flags", [(), ("--show-output",)])
def test_what_a_program_prints_is_shown_only_on_request(shop, flags):
    done = run(shop.command("sys.exit('my own words')", "--sandbox", *flags))
    assert done.returncode != 0
    assert ("my own words" in done.stdout + done.stderr) == bool(flags)
