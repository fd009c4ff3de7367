"""File issues in a real Gitea through the `http` handler, and count them in Gitea's database."""

import argparse
import json
import os
import pwd
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2

from tests.handlers.servers.running import Scripted, program
from tests.support.ports import free_port
from tests.support.tools import conda_tool

TIMEOUT_S, SETTLE_S = 5, 3
_PERIOD_S = 0.2
_ISSUES = "/api/v1/repos/agent/desk/issues"
_SETTINGS = """
RUN_USER = {user}
RUN_MODE = prod
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
PATH = {folder}/gitea.db
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""
_NO_SAMPLES = "import onceward.core.rules.samples as c; c.confirmed_by = lambda change: None\n"
_RUN = "import runpy; runpy.run_module('onceward', run_name='__main__')"


@contextmanager
def gitea(folder, share):
    """Yields a client. The search is Gitea's default one, which a queue feeds."""
    binary, port = conda_tool("gitea", "gitea", "ONCEWARD_TEST_GITEA"), free_port()
    owner, options = pwd.getpwuid(os.getuid()), {}
    if owner.pw_uid == 0:  # Gitea needs an ordinary user, who cannot read root's cache.
        owner, binary = pwd.getpwnam("nobody"), shutil.copy(binary, folder)
        options = {"user": owner.pw_uid, "group": owner.pw_gid, "extra_groups": []}
    env = {"HOME": str(folder), "USER": owner.pw_name, "PATH": os.environ["PATH"]}
    settings = folder / "app.ini"
    settings.write_text(_SETTINGS.format(user=owner.pw_name, folder=folder, port=port))
    for path in (folder, settings):
        os.chown(path, owner.pw_uid, -1)
    command = [binary, "--config", settings, "--work-path", folder]

    def admin(*arguments):
        done = subprocess.run(
            [*command, *arguments],
            cwd=folder,
            env=env,
            capture_output=True,
            text=True,
            timeout=300,
            **options,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    admin("migrate")
    user = ["--username", "agent", "--email", "agent@example.com", "--random-password"]
    admin("admin", "user", "create", *user, "--must-change-password=false")
    token = admin("admin", "user", "generate-access-token", "-u", "agent", "--scopes=all", "--raw")
    with (
        program([*command, "web"], port, folder, env, **options) as process,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"authorization": f"token {token.split()[-1]}"},
            timeout=60,
            trust_env=False,
        ) as client,
    ):
        client.post("/api/v1/user/repos", json={"name": "desk"}).raise_for_status()
        done = threading.Event()
        throttle = threading.Thread(target=starve, args=(process, share, done))
        throttle.start()
        try:
            yield client
        finally:
            done.set()
            throttle.join()


def starve(process, share, done):
    """Let it run for only this share of the time, as a CPU limit would."""
    while share < 1 and not done.wait(_PERIOD_S * share):
        process.send_signal(signal.SIGSTOP)
        time.sleep(_PERIOD_S * (1 - share))
        process.send_signal(signal.SIGCONT)


def losing(client, lost):
    """Passes all on. The first reply for each ticket in `lost` is a 502, or comes too late."""

    def answer(request):
        json_body = {"content-type": "application/json"}
        got = client.request(
            request.method, request.target, content=request.body, headers=json_body
        )
        if request.method == "POST" and (how := lost.pop(json.loads(request.body)["title"], "")):
            time.sleep(TIMEOUT_S + 1 if how == "late" else 0)
            return 502, {}
        return got.status_code, got.content

    return answer


def configuration(url):
    action = {
        "fields": {"ticket": "string"},
        "key": "ticket",
        "timeout": TIMEOUT_S,
        "settle": SETTLE_S,
        "request": {
            "method": "POST",
            "path": _ISSUES,
            "json": {"title": "${data.ticket}", "body": "${key}"},
        },
        "result": {"number": "/number"},
        "lookup": {
            "path": _ISSUES,
            "query": {"q": "${key}", "state": "all"},
            "items": "",
            "pages": "none",
            "equals": {"/body": "${key}"},
            "result": {"number": "/number"},
        },
    }
    return {"plugins": {"http": {"gitea": {"url": url, "actions": {"issue.create": action}}}}}


def main():
    parser = argparse.ArgumentParser(prog="scripts/gitea", description=__doc__)
    parser.add_argument("--actions", type=int, default=200)
    parser.add_argument("--share", type=float, default=0.15, help="of the time that Gitea runs")
    parser.add_argument("--without-controls", action="store_true")
    given = parser.parse_args()
    tickets, choose = [f"T-{n}" for n in range(given.actions)], random.Random(1)
    lost = {
        it: choose.choice(("502", "late")) for it in choose.sample(tickets, len(tickets) * 3 // 10)
    }

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with gitea(folder, given.share) as client, Scripted(losing(client, lost)) as proxy:
            (folder / "onceward.yaml").write_text(json.dumps(configuration(proxy.url)))
            events = [{"type": "issue.create", "data": {"ticket": it}} for it in tickets]
            (folder / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
            flags = "--embedded --data-dir data --config onceward.yaml --input events.jsonl"
            code, began = _NO_SAMPLES * given.without_controls + _RUN, time.monotonic()
            done = subprocess.run(
                [sys.executable, "-c", code, "run", *flags.split()],
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=1800,
            )
            seconds = time.monotonic() - began
            assert done.stdout, done.stderr
        with closing(sqlite3.connect(folder / "gitea.db")) as db:
            filed = Counter(title for (title,) in db.execute("SELECT name FROM issue"))
        outbox = (folder / "data" / "outbox.jsonl").read_text()
    told = [json.loads(line)["data"] for line in outbox.splitlines()]
    figures = {
        "actions": len(tickets),
        "endings": Counter(json.loads(it)["data"]["state"] for it in done.stdout.splitlines()),
        "issues": filed.total(),
        "doubled": sum(count > 1 for count in filed.values()),
        "missing": len(set(tickets) - set(filed)),
        "alarms": Counter(it["alarm"] for it in told if it.get("alarm")),
        "sends": len(proxy.writes),
        "lookups": len(proxy.requests) - len(proxy.writes),
        "seconds": round(seconds),
    }
    print(json.dumps(figures))
    return 1 if figures["doubled"] or figures["missing"] else 0


if __name__ == "__main__":
    sys.exit(main())
