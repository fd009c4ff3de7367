"""A stand-in for a mailbox, the CRM that it is synced to, and the cache that an agent reads.

It deduplicates nothing, and writes every change to its own ledger.
"""

import json
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

Json = dict[str, Any]


class Crm:
    def __init__(self) -> None:
        self.ledger: list[Json] = []
        self.mailbox: list[Json] = []
        self.synced: list[Json] = []
        self.cached: list[Json] = []
        self.syncing = True
        self.backfill_skips = 0
        """How many of the missing replies a backfill leaves out."""
        self.cache_stuck = False
        self.before_reply: Callable[[str], None] = lambda route: None
        """Called when a request has had its effect, and has not been answered."""
        self._server = _Server(("127.0.0.1", 0), _Requests)
        self._server.crm = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def reply(self, contact: str, at: int) -> None:
        """A customer writes. The CRM hears of it only while the sync works."""
        self.mailbox.append({"id": f"m{len(self.mailbox) + 1}", "contact": contact, "at": at})
        if self.syncing:
            self.sync()

    def sync(self, skips: int = 0) -> None:
        missing = [reply for reply in self.mailbox if reply not in self.synced]
        self.synced = sorted(self.synced + missing[skips:], key=lambda reply: reply["at"])
        if not self.cache_stuck:
            self.cached = list(self.synced)

    def entries(self, kind: str) -> list[Json]:
        return [entry for entry in self.ledger if entry["kind"] == kind]

    def answer(self, route: str, given: Json) -> Any:
        method, _, name = route.partition(" /")
        if method == "POST":
            entry = {**given, "kind": name, "id": len(self.ledger) + 1}
            self.ledger.append(entry)
            if name == "backfills":
                self.sync(self.backfill_skips)
            return entry
        if name in ("messages", "backfills"):
            return [entry for entry in self.entries(name) if entry["key"] == given["key"]]
        store = {"mailbox": self.mailbox, "contacts": self.synced, "view": self.cached}[name]
        replies = [reply for reply in store if reply["contact"] == given["contact"]]
        if name == "view":
            return {"replies": len(replies)}
        if name == "mailbox":
            return replies
        owners = {"replies": "mailbox"}
        return [{"id": given["contact"], "mapping": "v3", "owners": owners, "replies": replies}]


class _Server(ThreadingHTTPServer):
    request_queue_size = 512
    crm: Crm

    def handle_error(self, *_: object) -> None:
        """A client that dies in the middle of a request is part of the story."""


class _Requests(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        self._answer(dict(parse_qsl(urlsplit(self.path).query)))

    def do_POST(self) -> None:
        self._answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _answer(self, given: Json) -> None:
        route = f"{self.command} {urlsplit(self.path).path}"
        body = json.dumps(self.server.crm.answer(route, given)).encode()
        self.server.crm.before_reply(route)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
