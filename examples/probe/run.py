"""Starts a provider on 127.0.0.1, and probes a client of it without Onceward and then behind it."""

import argparse
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

HERE = Path(__file__).resolve().parent
LOCALSTRIPE = HERE.parents[1] / "tests/handlers/servers/stripe_main.py"

parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `onceward probe`.")
parser.add_argument("provider", choices=["stripe", "stripe-without-keys", "calendar"])
arguments, flags = parser.parse_known_args()

with socket.socket() as spare:
    spare.bind(("127.0.0.1", 0))
    port = spare.getsockname()[1]
url = f"http://127.0.0.1:{port}"
programs = [Path(sys.executable).parent, HERE / "node_modules/.bin", os.environ["PATH"]]
os.environ["PATH"] = os.pathsep.join(map(str, programs))

if arguments.provider == "calendar":
    os.environ |= {"CALDAV_USERNAME": "agent", "CALDAV_PASSWORD": "sandbox-password"}
    server = ["-m", "radicale", "--config", "", "--hosts", f"127.0.0.1:{port}"]
    server += ["--auth-type", "none", "--storage-filesystem-folder", "calendars"]
    first_call = ("MKCALENDAR", "/agent/meetings/")
    variable, program = "CALDAV_BASE_URL", "book"
    count = (
        'curl -sf -u "agent:$CALDAV_PASSWORD" "$CALDAV_BASE_URL/agent/meetings/"'
        " | grep -c SUMMARY:A-{{fresh}}"
    )
else:
    # With the first key, our localstripe replays an Idempotency-Key as Stripe does.
    key = "sk_test_replay" if arguments.provider == "stripe" else "sk_test_plain"
    os.environ["STRIPE_API_KEY"] = key
    server, first_call = [str(LOCALSTRIPE), str(port)], ("GET", "/v1/balance")
    variable, program = "STRIPE_URL", "pay"
    count = (
        'curl -sf -u "$STRIPE_API_KEY:" "$STRIPE_URL/v1/payment_intents?limit=100"'
        " | grep -o A-{{fresh}} | wc -l"
    )


def prepare() -> None:
    method, path = first_call
    for _ in range(600):
        try:
            httpx2.request(method, url + path, auth=("agent", "-"), trust_env=False)
            return
        except httpx2.ConnectError:
            time.sleep(0.1)
    sys.exit("The provider did not start. Install it with `pip install localstripe radicale`.")


def probe(*words: str) -> int:
    command = ["onceward", "probe", "--upstream", url, "--env", variable, "--count", count]
    command += ["--sandbox", *flags, "--", "python", *words]
    print(f"\n$ {shlex.join(command)}\n", file=sys.stderr, flush=True)
    return subprocess.run(command, cwd=HERE).returncode


with (
    tempfile.TemporaryDirectory() as folder,
    subprocess.Popen([sys.executable, *server], cwd=folder, stderr=subprocess.DEVNULL) as provider,
):
    try:
        prepare()
        probe(f"{program}.py", "A-{{fresh}}")
        sys.exit(probe(f"{program}_once.py", "A-{{fresh}}", f"{folder}/data"))
    finally:
        provider.kill()
