"""R13: a server that holds an older copy is noticed, and no effect is sent twice."""

import asyncio

import pytest

from onceward.settings.kafka import KafkaSettings
from onceward.store.journal.frames import Frame, encode
from onceward.store.journal.protocols import Part
from onceward.transport.kafka import cursors, ensure_topics
from onceward.transport.kafka.cursors import read_cursor
from onceward.transport.kafka.journal import KafkaLog
from tests.support.kafka_clients import until
from tests.support.provider import Act, Hold
from tests.support.redis_server import RedisServer, wait_until
from tests.support.tcp_proxy import SwitchingProxy, in_a_thread


def kafka_of(fleet, **more):
    return KafkaSettings(
        kafka=fleet.settings["kafka"], namespace=fleet.settings["namespace"], **more
    )


def is_refused(fleet, status, **settings):
    sidecar = fleet.spawn(name="pod", **settings)
    assert sidecar.wait() == status, sidecar.log
    assert "onceward reopen --accept-loss" in sidecar.log
    return sidecar.log


def test_under_fsync_an_older_copy_is_noticed_although_every_sidecar_is_new(
    deploy, own_redis, provider
):
    fleet, load = deploy(own_redis.url)
    provider.lose, hold = 0, Hold()
    sidecar = fleet.start(name="pod")
    before_the_receipts = own_redis.copy()
    load.ended(load.send("lookup", 20))
    fleet.until(lambda: not fleet.topics.lag(), "the offsets")

    # No event tells of a send that is still in flight, so its mark goes by itself.
    before_the_send, mark = own_redis.copy(), asyncio.run(read_cursor(kafka_of(fleet), 0))
    provider.script = lambda it: Act(hold_after=hold)
    load.send("lookup")
    fleet.until(lambda: hold.arrived, "the send")
    fleet.until(lambda: asyncio.run(read_cursor(kafka_of(fleet), 0)) != mark, "the mark")
    sidecar.kill()
    latest, provider.script = own_redis.copy(), None
    hold.release()

    fleet.topics.send(load.events.values())
    before_the_receipts()
    assert "older copy" in is_refused(fleet, 4)
    before_the_send()
    assert "older copy" in fleet.command("check").stdout
    assert provider.applied() == dict.fromkeys(load.events, 1)
    latest()
    fleet.start(name="pod")
    load.judge()


def test_under_fsync_the_mark_outlives_kafkas_offsets_and_gives_no_false_alarm(
    deploy, own_redis, provider
):
    """Another outbox topic has no offsets, as the first has none after seven idle days."""
    fleet, load = deploy(own_redis.url)
    provider.lose, sidecar = 0, fleet.start(name="pod")
    older = own_redis.copy()
    load.ended(load.send("lookup", 5))
    sidecar.terminate()
    assert sidecar.wait() == 0
    latest = own_redis.copy()
    expired = {"topic_outbox": f"{fleet.settings['namespace']}.other"}
    older()
    assert "older copy" in is_refused(fleet, 4, **expired)
    done = fleet.command("reopen", "--accept-loss", **expired)
    assert done.returncode == 0, done.stderr
    fleet.start(name="pod", **expired).kill()
    latest()
    assert "replaced by another" in is_refused(fleet, 4)


async def test_a_cursor_is_copied_once_while_its_relay_runs(kafka, namespace, monkeypatch):
    monkeypatch.setattr(cursors, "_COPY_AFTER_S", 0.01)
    settings = KafkaSettings(kafka=kafka, namespace=namespace, kafka_partitions=1)
    expired = KafkaSettings(kafka=kafka, namespace=namespace, topic_outbox=f"{namespace}.other")
    await ensure_topics(settings, [settings.topics.outbox, settings.topics.journal])
    publisher, log = cursors.CopyingPublisher(settings, 1), KafkaLog(settings)
    try:
        await publisher.open()
        await publisher.publish([], "the cursor")
        await until(lambda: read_cursor(expired, 1))
        assert [await read_cursor(expired, it) for it in (0, 1)] == [None, "the cursor"]
        await publisher.close()
        assert await log.end(Part.FRAMES) == 1
    finally:
        await publisher.close()
        await log.close()


@pytest.mark.parametrize("durability", ["fsync", "journal"])
def test_a_proxy_moves_to_a_stale_replica_and_keeps_its_connections(
    deploy, start_redis, provider, durability
):
    """The sidecar that goes on has not seen the writes that are lost."""
    primary = start_redis(RedisServer(repl_diskless_sync_delay=0))
    replica = start_redis(RedisServer(replicaof=f"127.0.0.1 {primary.port}"))
    with in_a_thread(SwitchingProxy(primary.port)) as proxy:
        fleet, load = deploy(f"redis://127.0.0.1:{proxy.port}", durability=durability)
        provider.lose = 0
        busy = fleet.start(name="pod")
        idle = fleet.start(roles="worker")
        primary.call("SET", "copied", 1)
        wait_until(lambda: replica.call("GET", "copied"), "the replica")
        replica.call("REPLICAOF", "NO", "ONE")
        idle.freeze()
        load.ended(load.send("lookup", 20))
        busy.kill()
        proxy.target_port = replica.port
        idle.thaw()
        if durability == "fsync":
            fleet.until(lambda: "store_lost" in idle.log, "the alarm")
            fleet.topics.send(load.events.values())
            assert "a replica has taken the place" in is_refused(fleet, 4)
            assert provider.applied() == dict.fromkeys(load.events, 1)
        else:
            fleet.until(lambda: "recovered the store" in idle.log, "the recovery")
            fleet.start(name="pod")
            load.judge()


def copy_by_replication(source, target):
    target.call("REPLICAOF", "127.0.0.1", source.port)
    wait_until(lambda: target.call("INFO", "replication")["master_link_status"] == "up", "the copy")
    target.call("REPLICAOF", "NO", "ONE")


def test_a_worker_that_was_frozen_while_a_copy_was_made_and_loaded_repeats_nothing(
    deploy, start_redis, provider
):
    """The copy has the actions as pending, and whoever saw them sent has died."""
    server, older = [
        start_redis(RedisServer(appendonly="no", repl_diskless_sync_delay=0)) for _ in range(2)
    ]
    fleet, load = deploy(server.url, durability="journal")
    provider.lose = 0
    away = fleet.start(roles="worker")
    away.freeze()
    intake = fleet.start(name="pod", roles="consumer,relay")
    away_at = server.call("TIME")[0]
    names = load.send("lookup", 5)
    fleet.until(lambda: not fleet.topics.lag(), "the offsets")
    copy_by_replication(server, older)
    busy = fleet.start(roles="worker")
    load.ended(names)
    busy.kill()
    intake.kill()
    copy_by_replication(older, server)
    fleet.until(lambda: server.call("TIME")[0] > away_at + 3, "the worker to be out of touch")
    away.thaw()
    once = dict.fromkeys(names, 1)
    fleet.until(lambda: "recovered the store" in away.log or provider.applied() != once, "the end")
    assert provider.applied() == once
    fleet.start(name="pod")
    load.judge()


async def mirror(source, target, frames):
    """Copy a journal, offset for offset, up to so many frames."""
    await ensure_topics(target, [target.topics.journal])
    old, new = KafkaLog(source), KafkaLog(target)
    try:
        for part, end in ((Part.MARKERS, await old.end(Part.MARKERS)), (Part.FRAMES, frames)):
            values = {offset: it async for page in old.read(part, end) for offset, it in page}
            await new.append(part, [values.get(n, encode(Frame(0))) for n in range(end)])
    finally:
        await old.close()
        await new.close()


async def end_of(settings):
    log = KafkaLog(settings)
    try:
        return await log.end(Part.FRAMES)
    finally:
        await log.close()


def test_a_lagging_mirror_of_the_journal_is_refused_until_the_store_has_refilled_it(
    deploy, forgetful_redis, provider
):
    fleet, load = deploy(forgetful_redis.url, durability="journal")
    sidecar = fleet.start(name="pod")
    load.ended(load.send("lookup", 3))
    mirrored = asyncio.run(end_of(kafka_of(fleet)))
    load.ended(load.send("lookup", 17) + load.send("ordered", 3))
    fleet.until(
        lambda: not forgetful_redis.call("XLEN", f"ow:{fleet.settings['namespace']}:{{u0}}:outbox"),
        "the relay",
    )
    sidecar.kill()
    fleet.settings["topic_journal"] = topic = f"{fleet.settings['namespace']}.mirror"
    asyncio.run(mirror(kafka_of(fleet), kafka_of(fleet, topic_journal=topic), mirrored))
    forgetful_redis.copy()()
    records = sorted(forgetful_redis.call("KEYS", "*#*"))

    fleet.topics.send(load.events.values())
    assert "behind the store" in is_refused(fleet, 2)
    assert sorted(forgetful_redis.call("KEYS", "*#*")) == records
    done = fleet.command("reopen", "--accept-loss")
    assert done.returncode == 0, done.stderr
    forgetful_redis.call("FLUSHALL")
    fleet.start(name="pod")
    load.judge()
