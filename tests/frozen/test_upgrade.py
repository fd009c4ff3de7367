"""Upgrades from the release that wrote format 1, with real processes of both on one store."""

import asyncio
import json
import signal
import sqlite3
from contextlib import ExitStack, closing

import pytest

from onceward.app.backend import connect
from onceward.settings.load import load_settings
from onceward.transport.signing import SigningKey
from tests.frozen.releases import FORMAT_1, check_out
from tests.infra.load import Load
from tests.support.provider import Act, Hold
from tests.support.redis_server import RedisCluster, RedisSentinel, RedisServer
from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import order

pytestmark = pytest.mark.slow

SERVERS = {"single": RedisServer, "sentinel": RedisSentinel, "cluster": RedisCluster}
LONG_TIMERS = {"backoff": 3600, "max_backoff": 3600}
QUICK_STOP = {"shutdown_timeout": 4}  # A sidecar that the store refuses uses all of it.


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The folder from which the release is imported."""
    return check_out(FORMAT_1, tmp_path_factory.mktemp("release"), "sidecar") / "sidecar"


class Upgrade:
    """Two fleets on one namespace: `old` runs the release, and `new` this code."""

    def __init__(self, old, new, provider, redis):
        self.old, self.new, self.provider, self.redis = old, new, provider, redis
        self.hold = Hold()
        provider.script = lambda it: it.kind == "writeonly" and Act(hold_after=self.hold)

    def send(self, fleet, *names):
        """A name starts with its type, as in `lookup-1`."""
        lines = [order(it.partition("-")[0], it).value.decode() for it in names]
        run(fleet, "send", "-", input="\n".join(lines))

    def until_states(self, fleet, expected):
        def reached():
            lines = run(fleet, "list", "--json", "--limit", 0).splitlines()
            found = {it["key"]: it["state"] for it in map(json.loads, lines)}
            return expected.items() <= found.items()

        fleet.until(reached, expected)

    def senders(self):
        """By order, the sidecar that sent it. None may have been sent twice."""
        assert self.provider.duplicates() == []
        return {it.order: it.body["note"] for it in self.provider.effects}

    def leave_work(self):
        """The release ends one action, and puts two off with timers of up to an hour."""
        sidecar = self.old.start(name="old", **LONG_TIMERS)
        run(self.old, "pause", "--type", "shop.paused", "--why", "a test")
        run(self.old, "incident", "open", "crm", "sync-1", "--why", "a test")
        self.send(self.old, "lookup-1", "paused-1", "gated-1")
        self.until_states(self.old, {"lookup-1": "succeeded", "gated-1": "quarantined"})
        self.old.until(lambda: "a test" in run(self.old, "list", "paused-1", "--json"), "the pause")
        return sidecar

    def finish_work(self):
        """The operator's pause and incident still stand, and their end is felt at once."""
        self.until_states(self.new, {"paused-1": "pending", "gated-1": "quarantined"})
        assert not {"paused-1", "gated-1"} & self.senders().keys()
        run(self.new, "resume", "--type", "shop.paused", "--why", "a test")
        run(self.new, "incident", "close", "crm", "sync-1", "--why", "a test")
        self.until_states(self.new, {"paused-1": "succeeded", "gated-1": "succeeded"})
        senders = self.senders()
        assert [senders[it][:3] for it in ("lookup-1", "paused-1", "gated-1")] == [
            "old", "pod", "pod",
        ]  # fmt: skip

    def stored(self):
        """All that lasts in the store."""
        if self.redis is None:
            with closing(sqlite3.connect(self.old.settings["data_dir"] / "store.sqlite")) as db:
                return list(db.iterdump())
        with self.redis.client() as client:
            return {key: client.dump(key) for key in client.scan_iter() if client.ttl(key) == -1}


def run(fleet, *arguments, **options):
    done = fleet.command(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


async def breakers(fleet):
    settings = {name: it for name, it in fleet.settings.items() if it is not None}
    async with connect(load_settings(settings, {})) as backend:
        return (await backend.operations.halts()).breakers


def stop(sidecar):
    sidecar.terminate()
    sidecar.wait()


def refusal(fleet, **settings):
    sidecar = fleet.spawn(**settings)
    assert sidecar.wait() > 0, sidecar.log
    return sidecar.log


@pytest.fixture
def deploy(release, kafka, namespace, tmp_path, provider, start_redis):
    with ExitStack() as stack:

        def make(store, servers="single"):
            settings, redis = {"handlers": ["tests.frozen.upgraded_shop"]}, None
            if store == "sqlite":
                settings |= {"embedded": True, "data_dir": tmp_path / "data"}
            else:
                settings["durability"], redis = store, start_redis(SERVERS[servers]())
            fleets = []
            for name in ("old", "new"):
                (folder := tmp_path / name).mkdir()
                addresses = (kafka, redis.url) if redis else (None, None)
                fleet = Fleet(*addresses, namespace, folder, provider, **settings)
                fleets.append(stack.enter_context(fleet))
            fleets[0].env["PYTHONPATH"] = release
            return Upgrade(*fleets, provider, redis)

        yield make


@pytest.mark.parametrize(
    ("store", "servers"),
    [
        ("sqlite", None),
        ("fsync", "single"),
        ("fsync", "cluster"),
        ("none", "sentinel"),
        ("journal", "single"),
    ],
)
def test_a_rolling_upgrade(deploy, store, servers):
    it = deploy(store, servers)
    it.old.settings |= QUICK_STOP
    old = it.leave_work()
    it.send(it.old, "writeonly-1")
    it.old.until(lambda: it.hold.arrived, "a send in flight")

    both = [it.new.spawn(shutdown_timeout=80) for _ in range(2)]
    for new in both:
        it.new.until(lambda new=new: "waiting for 1 sends in flight" in new.log, "the wait")
    it.send(it.old, "lookup-2")
    it.old.until(lambda: "breaker" in run(it.old, "list", "lookup-2", "--json"), "the stop")
    it.hold.release()
    for new in both:
        new.ready()

    it.send(it.new, "lookup-1", *(later := [f"lookup-{n}" for n in range(3, 20)]))
    it.finish_work()
    assert old.running
    stop(old)  # Its partitions go to the new sidecars, with all that it could not store.
    it.until_states(it.new, dict.fromkeys(["writeonly-1", "lookup-2", *later], "succeeded"))
    assert [name for name, by in it.senders().items() if by == "old"] == ["lookup-1", "writeonly-1"]
    assert asyncio.run(breakers(it.new)) == {}
    assert run(it.new, "dead", "list", "--json") == ""
    assert "format 2" in refusal(it.old)


@pytest.mark.parametrize("store", ["fsync", "journal"])
def test_an_upgrade_under_load_loses_and_repeats_nothing(deploy, store):
    it = deploy(store)
    it.provider.lose = 0.2
    old = it.old.start(name="old", max_attempts=100, **QUICK_STOP)
    with Load(it.new, it.provider) as load:
        load.start(["lookup", "ordered"])
        it.new.start(max_attempts=100)
        it.old.until(lambda: "format 2" in old.log, "the old sidecar to be refused")
        load.send("lookup", 20)
        stop(old)
        load.flows()
        load.judge()


@pytest.mark.parametrize("store", ["sqlite", "fsync", "none", "journal"])
def test_only_a_sidecar_migrates_and_the_evidence_stays_the_same(deploy, store, tmp_path):
    it, key = deploy(store), SigningKey.generate("sidecar")
    key.save(tmp_path / "key")
    (tmp_path / "keyring").write_text(json.dumps({"keys": [key.keyring_entry(["receipts"])]}))
    for fleet in (it.old, it.new):
        fleet.settings["receipt_key"] = tmp_path / "key"
    stop(it.leave_work())
    exports = [run(it.old, "export")]

    before = it.stored()
    for command in (["list"], ["pause", "--all", "--why", "a test"], ["export"], ["console"]):
        done = it.new.command(*command)
        assert done.returncode and "Start a sidecar of this one" in done.stderr
    assert "will be migrated to format 2" in run(it.new, "check")
    assert it.stored() == before

    it.new.start()
    assert "migrated" not in run(it.new, "check")
    assert "braked" not in str(it.stored())
    it.finish_work()
    exports.append(run(it.new, "export"))
    run(it.new, "verify", "-", "--keyring", tmp_path / "keyring", input="".join(exports))
    old, new = ([line for line in text.splitlines() if "lookup-1" in line] for text in exports)
    (receipt,) = [line for line in old if '"onceward.receipt"' in line]
    assert receipt in new
    (was,), (now,) = ([json.loads(it) for it in lines if it != receipt] for lines in (old, new))
    assert was["history"] == now["history"] and was["receipt_id"] == now["receipt_id"]


@pytest.mark.parametrize(
    ("store", "servers", "point"),
    [
        ("sqlite", None, "in the transaction"),
        ("fsync", "cluster", "between shards"),
        ("fsync", "single", "before the timers end"),
        ("journal", "single", "after the marker"),
        ("journal", "cluster", "with Redis emptied"),
    ],
)
def test_a_killed_migration_is_finished_by_the_next_sidecar(deploy, store, servers, point):
    it = deploy(store, servers)
    it.leave_work()
    dying = it.new.spawn(module="tests.frozen.dying", env={"DIE_AT": point}, roles="worker")
    assert dying.wait() == -signal.SIGKILL, dying.log
    it.new.start()
    it.finish_work()


def test_old_sidecars_go_on_if_the_new_one_is_killed_while_it_waits(deploy):
    it = deploy("fsync")
    it.old.start(name="old")
    it.send(it.old, "writeonly-1")
    it.old.until(lambda: it.hold.arrived, "a send in flight")
    new = it.new.spawn(shutdown_timeout=80)
    it.new.until(lambda: "sends in flight" in new.log, "the wait")
    new.kill()
    it.send(it.old, "lookup-1")
    it.until_states(it.old, {"lookup-1": "succeeded"})

    it.new.start(shutdown_timeout=1)  # The send outlasts this wait, so its effect stays open.
    it.until_states(it.new, {"writeonly-1": "reconciling"})
    assert it.senders() == {"writeonly-1": "old", "lookup-1": "old"}


def test_a_sidecar_that_could_not_take_over_does_not_migrate(deploy):
    it = deploy("fsync")
    stop(it.old.start(name="old"))
    before = it.stored()
    assert "restore the old rule" in refusal(it.new, handlers=["tests.infra.rekeyed_shop"])
    assert "--durability fsync" in refusal(it.new, durability="journal")
    assert it.stored() == before


def test_the_release_cannot_recover_a_flushed_store_from_the_journal(deploy):
    it = deploy("journal")
    old = it.leave_work()
    stop(it.new.start(roles="worker"))
    it.redis.call("FLUSHALL")
    assert "The journal has format 2" in refusal(it.old)
    it.new.start()
    it.finish_work()
    assert old.running


def test_the_release_cannot_reopen_a_migrated_store_and_an_old_backup_is_a_loss(deploy):
    it = deploy("fsync")
    stop(it.leave_work())
    backup = it.stored()
    stop(it.new.start())
    it.redis.call("FLUSHALL")
    for key, value in backup.items():
        it.redis.call("RESTORE", key, 0, value)
    assert "has format 2" in refusal(it.old)
    assert "has format 2" in it.old.command("reopen", "--accept-loss").stderr
    assert "before its migration" in refusal(it.new)
    run(it.new, "reopen", "--accept-loss")
    it.new.start()
    it.finish_work()


def test_a_store_that_was_lost_in_format_1_is_reopened_in_it(deploy):
    it = deploy("fsync")
    stop(it.old.start(name="old"))
    it.redis.call("FLUSHALL")
    assert "it is empty" in refusal(it.new)
    run(it.new, "reopen", "--accept-loss")
    stop(it.old.start(name="old"))
    assert "migrated the store" in it.new.start().log
