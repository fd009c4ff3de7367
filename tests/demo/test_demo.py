import os
import re
import signal
import subprocess
import sys

import httpx2
import pytest

from onceward.demo import payments
from onceward.demo.provider import Booking, Provider
from onceward.demo.show import Result
from onceward.testing import drill

DEMO = [sys.executable, "-m", "onceward", "demo"]


@pytest.fixture
def environment(tmp_path):
    """The user's own settings and proxy must not reach the demo."""
    own = {"ONCEWARD_MAX_ATTEMPTS": "many", "HTTP_PROXY": "unusable://"}
    return os.environ | own | {"TMPDIR": str(tmp_path), "COLUMNS": "80"}


@pytest.mark.slow
def test_the_demo_shows_both_ledgers_and_leaves_nothing_behind(tmp_path, environment):
    done = subprocess.run(DEMO, env=environment, cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"Plain retry loop: +4 of 8 orders right, 7 charges too many", done.stdout)
    assert re.search(r"Onceward: +8 of 8 orders right, 0 charges too many", done.stdout)
    assert re.search(r"A-108 \* +\$89.00 +failed +ch_11 +3 charges +succeeded .* once", done.stdout)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("told", "charges", "verdict"),
    [
        ("succeeded", 1, "once"),
        ("failed", 0, "no charge"),
        ("succeeded", 2, "2 charges"),
        ("succeeded", 0, "misreported"),
        ("failed", 1, "misreported"),
        ("no receipt", 1, "misreported"),
    ],
)
def test_a_verdict_follows_from_the_ledger(told, charges, verdict):
    result = Result(told, [Booking(str(n), "", "", "", "", 1) for n in range(charges)])
    assert (result.verdict, result.right) == (verdict, verdict in ("once", "no charge"))


async def test_the_example_handler_passes_the_drill():
    with Provider() as provider:
        report = await drill(
            payments,
            {"order": "A-{{fresh}}", "cents": 100},
            count=lambda order: len(provider.charges("shop", order["order"])),
            plugins={"psp": provider.url("shop")},
        )
    assert len(provider.ledger) == len(report.paths)


@pytest.mark.slow
def test_the_console_holds_what_the_tour_promises_until_it_is_interrupted(tmp_path, environment):
    with subprocess.Popen(
        [*DEMO, "--console"], env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            printed = ""
            while "Ctrl-C" not in printed and (line := demo.stdout.readline()):
                printed += line
            url = re.search(r"Console: +(\S+)/console/", printed)[1]
            token = re.search(r"Operator token: +(\S+)", printed)[1]
            headers = {"authorization": f"Bearer {token}"}
            with httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http:

                def find(type, key):
                    return http.get("/v1/actions", params={"type": type, "key": key}).json()

                assert find("shop.seller.payout", "P-303")["state"] == "unknown"
                assert find("shop.order.refund", "A-104")["state"] == "awaiting_approval"
                assert find("shop.order.charge", "B-213")["alarms"] == ["duplicate"]
                assert find("shop.order.charge", "B-260")["state"] == "succeeded"
                held = find("shop.order.invoice", "B-201")
                assert (held["state"], held["explanation"]["owner"]) == ("quarantined", "billing")
                assert held["explanation"]["blockers"][0]["repair_state"] == "succeeded"
                assert http.get("/console/", follow_redirects=True).status_code == 200
            (dead,) = tmp_path.glob("*/.onceward/dead.jsonl")
            assert len(dead.read_text().splitlines()) == 3
        finally:
            demo.send_signal(signal.SIGINT)
    assert (demo.returncode, list(tmp_path.iterdir())) == (0, [])
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(url, trust_env=False)
