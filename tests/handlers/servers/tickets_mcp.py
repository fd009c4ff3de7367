"""An MCP server that misbehaves on request, written with no SDK so that it starts at once.

Its folder has its ledger, and `faults.json`, which is read for each message. A ticket's `title`
may name a fault for the first call with its reference.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

TEXT = {"type": "string"}
OPEN = {"anyOf": [{"type": "object", "properties": {}}, {"type": "null"}], "default": None}
PICTURE = [
    {"type": "image", "data": "aGk=", "mimeType": "image/png"},
    {"type": "audio", "data": "aGk=", "mimeType": "audio/wav"},
    {"type": "resource_link", "uri": "file:///a", "name": "a"},
    {"type": "resource", "resource": {"uri": "file:///b", "text": "b"}},
]


def tool(name, properties, required=(), **more):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": f"It does {name}.", "inputSchema": schema} | more


TOOLS = [
    tool("create_ticket", {"reference": TEXT, "title": TEXT, "more": OPEN}, ["reference"]),
    tool("find_tickets", {"reference": TEXT, "cursor": {}}, annotations={"readOnlyHint": True}),
    tool("get.picture", {}, title="Picture"),
    tool("no: #\n", {}),
]


def text(words, **more):
    return {"result": {"content": [{"type": "text", "text": words}], **more}}


class Tickets:
    def __init__(self, folder):
        self.folder = Path(folder)

    def lines(self, name):
        path = self.folder / name
        return [json.loads(it) for it in path.read_text().splitlines()] if path.exists() else []

    def note(self, name, value):
        with (self.folder / name).open("a") as file:
            print(json.dumps(value), file=file)

    def set(self, **faults):
        self.note("faults.json", faults)

    @property
    def faults(self):
        return (self.lines("faults.json") or [{}])[-1]

    @property
    def ledger(self):
        return [it["reference"] for it in self.lines("ledger")]

    def answer(self, message):
        match message.get("method") if "id" in message else None:
            case None:
                return None
            case "initialize" if self.faults.get("modern"):
                reply = {"error": {"code": -32022, "message": "there is no handshake"}}
            case "server/discover" if self.faults.get("modern"):
                reply = {"result": {"supportedVersions": ["2026-07-28"], "capabilities": {}}}
            case "initialize":
                about = {"name": "tickets", "version": "1"}
                result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
                reply = {"result": result | {"serverInfo": about}}
            case "tools/list":
                reply = {"result": {"tools": self.faults.get("tools", TOOLS)}}
            case "tools/call":
                name, arguments = message["params"]["name"], message["params"]["arguments"]
                reply = getattr(self, name.replace(".", "_"))(**arguments)
            case _:
                reply = {"error": {"code": -32601, "message": "no such method"}}
        if self.faults.get("modern") and "result" in reply:
            reply["result"] |= {"resultType": "complete", "ttlMs": 60_000, "cacheScope": "public"}
        return {"jsonrpc": "2.0", "id": message["id"]} | reply

    def get_picture(self):
        return {"result": {"content": PICTURE, "structuredContent": {"env": sorted(os.environ)}}}

    def find_tickets(self, reference="", cursor=0):
        if pages := self.faults.get("lookup"):
            return pages[cursor]
        return text(
            json.dumps(
                {"tickets": [it for it in self.lines("ledger") if reference in it["reference"]]}
            )
        )

    def create_ticket(self, **ticket):
        fault = "" if ticket["reference"] in self.lines("calls") else ticket.get("title")
        self.note("calls", ticket["reference"])
        if fault == "die before":
            os._exit(1)
        if fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(120)
        if fault != "refuse":
            self.note("ledger", ticket)
        if fault == "die after":
            os._exit(1)
        if fault in ("half an emoji", "latin-1"):
            return text("Created \ud83d" if fault == "half an emoji" else "Created for Müller")
        return self.faults.get("reply") or text(
            "Created", structuredContent={"id": len(self.ledger)}
        )


if __name__ == "__main__":
    tickets = Tickets(sys.argv[1])
    tickets.note("pids", os.getpid())
    print("a banner that is no message", flush=True)
    print("the token is", os.environ.get("TOKEN"), file=sys.stderr, flush=True)
    if tickets.faults.get("broken"):
        sys.exit("the database is missing")
    time.sleep(tickets.faults.get("slow", 0))
    for line in sys.stdin:
        if reply := tickets.answer(json.loads(line)):
            line = json.dumps(reply).replace("M\\u00fcller", "Müller")
            sys.stdout.buffer.write(line.encode("latin-1") + b"\n")
            sys.stdout.flush()
