import asyncio
import json
import uuid
from contextlib import asynccontextmanager

import pytest
import structlog
from click.testing import CliRunner

from onceward.app.backend import load_catalog
from onceward.app.sidecar import Sidecar
from onceward.cli.main import main
from onceward.core.rules import approvals
from onceward.core.rules.operator import Answer, Decision
from onceward.settings.load import load_settings
from onceward.transport.message import Event
from onceward.transport.signing import SigningKey
from tests.audit import bank


class Office:
    """An embedded namespace that signs its events, and the commands that work on it."""

    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.key, self.keyring = folder / "receipts.key", folder / "keyring.yaml"
        key = SigningKey.generate("sidecar")
        key.save(self.key)
        self.keyring.write_text(json.dumps({"keys": [key.keyring_entry(["receipts"])]}))
        self.outbox = self.data / "outbox.jsonl"

    @asynccontextmanager
    async def open(self, **more):
        flags = {"embedded": True, "data_dir": self.data, "handlers": "tests.audit.bank"}
        flags |= {"receipt_key": self.key, "relay_history": True, "backoff": 0.01, "max_skew": 30}
        settings = load_settings(flags | more, {})
        self.sidecar = sidecar = Sidecar(settings, load_catalog(settings))
        try:
            await sidecar.start()
            yield self
        finally:
            await sidecar.stop()

    async def admit(self, type, ref, attributes=None, **fields):
        data, id = {"ref": ref, "customer": "carol", **fields}, f"{ref}-{uuid.uuid4().hex}"
        event = Event(id, "/agent", f"bank.{type}", data, attributes=attributes or {})
        return await self.sidecar.node.admitter.admit(event, "test")

    async def run(self, type, ref, until="succeeded", **fields):
        return await self.reach((await self.admit(type, ref, **fields)).record.id, until)

    async def reach(self, id, state):
        async with asyncio.timeout(60):
            while (record := await self.sidecar.engine.record(id)).state != state:
                await asyncio.sleep(0.01)
        return record

    async def approve(self, record):
        decision = Decision("ana", f"{record.key} is in order")
        await self.sidecar.node.operations.decide(
            record.id, decision, Answer(True, approvals.awaited(record).digest)
        )

    def events(self, type=None):
        events = [json.loads(line) for line in self.outbox.read_text().splitlines()]
        return [it for it in events if type is None or it["type"] == f"onceward.{type}"]

    def cli(self, *arguments, input=None):
        try:
            return CliRunner().invoke(main, list(map(str, arguments)), input, None, False)
        finally:
            structlog.reset_defaults()  # The command pointed the logs at a stream that is gone.

    def command(self, name, *arguments):
        return self.cli(name, "--embedded", "--data-dir", self.data, *arguments)

    def export(self, *arguments):
        done = self.command("export", "--receipt-key", self.key, *arguments)
        assert done.exit_code == 0, done.output
        return [json.loads(line) for line in done.stdout.splitlines()]

    def verify(self, *files, signed=True):
        """The problems found in files, each given as a path or as a list of JSON values."""
        paths = []
        for number, file in enumerate(files):
            if isinstance(file, list):
                lines, file = file, self.folder / f"checked-{number}.jsonl"
                file.write_text("".join(_line(it) for it in lines))
            paths.append(file)
        flags = ["--keyring", self.keyring] if signed else ["--skip-signatures"]
        done = self.cli("verify", "--json", *paths, *flags)
        *problems, summary = map(json.loads, done.stdout.splitlines())
        assert done.exit_code == bool(problems)
        assert summary["problems"] == len(problems)
        return [it["problem"] for it in problems]


def _line(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False) + "\n"


@pytest.fixture
def office(tmp_path):
    bank.reset()
    return Office(tmp_path)


@pytest.fixture(scope="package")
def archive(tmp_path_factory):
    """A stopped namespace with one action of each kind of story. Tests only read it."""

    async def fill():
        async with office.open():
            await office.run("pay", "plain")
            await office.run("pay", "lost", fate="reply_lost")
            await office.admit("pay", "lost", fate="reply_lost")
            await office.run("pay", "=1+1", "failed", fate="declined", customer="007")
            await office.run("post", "open", "unknown", fate="reply_lost")
            bank.stale.add("held")
            waiting = await office.run("gated", "held", "awaiting_approval", fate="large")
            await office.approve(waiting)
            await office.reach(waiting.id, "succeeded")

    bank.reset()
    office = Office(tmp_path_factory.mktemp("archive"))
    asyncio.run(fill())
    return office
