"""Redis as people run it."""

import datetime
import ipaddress
import re
import traceback
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from msgspec import msgpack
from structlog.testing import capture_logs

from onceward.errors import SetupError, Unavailable
from onceward.store.protocol import LeaseOp, Limit, Retire
from onceward.store.redis import servers
from tests.store.helpers import (
    LONG_MS,
    A,
    B,
    C,
    attempt,
    event,
    get,
    put,
    redis_store,
    use_everything,
    write,
)
from tests.support.ports import free_port
from tests.support.redis_server import HOST, RedisServer

SECRET = "hunter2"
META = "ow:ns:{u0}:meta"


async def refusal(error, url, **settings):
    """All that is printed of the error that opening raises."""
    with pytest.raises(error) as caught:
        async with redis_store(url, **settings):
            pass
    return "".join(traceback.format_exception(caught.value))


def calls(server, command):
    return server.call("INFO", "commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def documented_acl():
    manual = (Path(__file__).parents[2] / "docs" / "redis.md").read_text()
    rule = re.search(r"ACL SETUSER[^`]*", manual)[0]
    return rule.replace("PASSWORD", SECRET).replace(":NS:", ":ns:").split()


async def test_an_unreachable_server_is_named_without_the_password():
    address = f"{HOST}:{free_port()}"
    text = await refusal(Unavailable, f"redis://:{SECRET}@{address}")
    assert f"Redis at {address} is unavailable" in text
    assert SECRET not in text


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"maxmemory_policy": "volatile-lru"}, "maxmemory-policy noeviction"),
        ({"appendonly": "no"}, "--durability journal"),
        ({"appendfsync": "no"}, "appendfsync always"),
    ],
)
async def test_a_server_that_may_forget_is_refused(start_redis, config, remedy):
    assert remedy in await refusal(SetupError, start_redis(RedisServer(**config)).url)


async def test_durability_none_needs_no_disk_but_still_no_eviction(start_redis):
    server = start_redis(RedisServer(appendonly="no"))
    async with redis_store(server.url, durability="none") as store:
        await use_everything(store)
    server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    assert "noeviction" in await refusal(SetupError, server.url, durability="none")


async def test_a_server_made_unsafe_later_becomes_unavailable(own_redis, monkeypatch):
    monkeypatch.setattr(servers, "RECHECK_S", -1)
    async with redis_store(own_redis.url) as store:
        own_redis.call("CONFIG", "SET", "appendonly", "no")
        with pytest.raises(Unavailable, match="append-only"):
            await put(store, A)


async def test_a_replica_is_not_used(own_redis, start_redis):
    replica = start_redis(RedisServer(replicaof=f"{HOST} {own_redis.port}"))
    assert "it is a replica" in await refusal(Unavailable, replica.url)


async def test_waitaof_is_skipped_only_where_every_reply_is_synced(own_redis):
    async with redis_store(own_redis.url) as store:
        await put(store, A)
    assert calls(own_redis, "waitaof") == 0
    own_redis.call("CONFIG", "SET", "no-appendfsync-on-rewrite", "yes")
    async with redis_store(own_redis.url) as store:
        await get(store, A)
        waits, meta = calls(own_redis, "waitaof"), own_redis.call("GET", META)
        await get(store, A)
    assert calls(own_redis, "waitaof") == waits + 1
    assert own_redis.call("GET", META) != meta, "a read must write, or WAITAOF covers nothing"


async def test_what_was_published_is_on_disk_before_the_relay_goes_on(start_redis):
    server = start_redis(RedisServer(appendfsync="everysec"))
    async with redis_store(server.url) as store:
        await put(store, A, events=(event(A, "receipt"),))
        batch = await store.read_outbox(0, 1)
        waits = calls(server, "waitaof")
        await store.advance_outbox(0, batch.cursor)
    assert calls(server, "waitaof") > waits


async def test_everysec_works_with_a_warning(start_redis):
    server = start_redis(RedisServer(appendfsync="everysec"))
    with capture_logs() as logs:
        async with redis_store(server.url) as store:
            await put(store, A)
    assert ["appendfsync always" in entry["event"] for entry in logs] == [True]
    assert calls(server, "waitaof") >= 2


async def test_a_write_that_the_disk_does_not_confirm_is_not_acknowledged(start_redis):
    server = start_redis(RedisServer(appendfsync="no", rename_command='CONFIG ""'))
    assert "did not confirm" in await refusal(Unavailable, server.url, redis_timeout=5)


async def test_the_documented_acl_is_enough(own_redis):
    own_redis.call(*documented_acl())
    async with redis_store(f"redis://onceward:{SECRET}@{HOST}:{own_redis.port}/3") as store:
        await use_everything(store)
    assert {entry[b"object"] for entry in acl_log(own_redis)} == {b"config|get"}


def acl_log(server):
    return [dict(zip(row[::2], row[1::2], strict=True)) for row in server.call("ACL", "LOG")]


@pytest.mark.parametrize(
    "rule", ["-xadd", "-time", "-evalsha", "-info", "resetchannels", "resetkeys"]
)
async def test_a_missing_permission_is_named_at_the_start(own_redis, rule):
    own_redis.call(*documented_acl(), rule)
    text = await refusal(SetupError, f"redis://onceward:{SECRET}@{HOST}:{own_redis.port}")
    assert "lacks a permission" in text
    assert SECRET not in text


async def test_a_password_is_read_from_its_file_for_each_connection(start_redis, tmp_path):
    server, file = start_redis(RedisServer(requirepass="first")), tmp_path / "password"
    assert "refused the login" in await refusal(SetupError, server.url)
    assert "Cannot read" in await refusal(SetupError, server.url, redis_password_file=file)
    file.write_text(SECRET + "\r\n")
    text = await refusal(SetupError, server.url, redis_password_file=file)
    assert "refused the login" in text
    assert SECRET not in text
    file.write_text("first\n")
    async with redis_store(server.url, redis_password_file=file) as store:
        file.write_text(SECRET + "\n")
        with server.client() as admin:
            admin.config_set("requirepass", SECRET)
            admin.client_kill_filter(_type="normal")
        await put(store, A)


async def test_a_password_that_the_server_echoes_is_hidden(start_redis):
    server = start_redis(RedisServer(rename_command='AUTH ""'))
    text = await refusal(SetupError, f"redis://:{SECRET}@{HOST}:{server.port}")
    assert "unknown command" in text
    assert SECRET not in text


def self_signed(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=onceward-test"), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(HOST))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    cert = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert").write_bytes(cert.public_bytes(pem))
    (folder / "key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return folder / "cert", folder / "key"


async def test_tls_verifies_both_ends(start_redis, tmp_path):
    (cert, key), port = self_signed(tmp_path), free_port()
    start_redis(
        RedisServer(tls_port=port, tls_cert_file=cert, tls_key_file=key, tls_ca_cert_file=cert)
    )
    url, own = f"rediss://{HOST}:{port}", {"redis_tls_cert": cert, "redis_tls_key": key}
    async with redis_store(url, redis_tls_ca=cert, **own) as store:
        await use_everything(store)
    assert "certificate verify failed" in await refusal(Unavailable, url, **own)
    await refusal(Unavailable, url, redis_tls_ca=cert)
    assert "rediss://" in await refusal(Unavailable, f"redis://{HOST}:{port}")


async def test_flushed_scripts_are_sent_again(own_redis):
    async with redis_store(own_redis.url) as store:
        await use_everything(store)
        own_redis.call("SCRIPT", "FLUSH")
        await use_everything(store)


@pytest.mark.parametrize("flavor", ["redis", "redis-7.2", "valkey"])
async def test_with_memory_full_only_intake_is_refused(start_redis, flavor):
    server = start_redis(RedisServer(flavor))
    async with redis_store(server.url) as store:
        await put(store, A, due_ms=1, intake=True)
        server.call("CONFIG", "SET", "maxmemory", 1)
        server.call("SCRIPT", "FLUSH")
        (record,) = (await store.claim(0, {"lane": 1}, LONG_MS)).records
        assert await store.renew(0, [(A, "lane", record.stamp)], LONG_MS) == [True]
        assert await store.take_permit("me", [Limit("psp", 1, 1, 1)], LONG_MS) == 0
        receipt = event(A, "receipt")
        ending = write(A, record.stamp, terminal=1, lease=LeaseOp.DROP, events=(receipt,))
        ending.children = (write(C),)
        outcomes = await store.commit(0, [write(B, intake=True), ending])
        assert [outcome.verdict for outcome in outcomes] == ["full", "ok"]
        assert (await attempt(store, A, intake=True)).verdict == "stale", "a duplicate is known"
        assert await store.lead("relay", "me", LONG_MS)
        batch = await store.read_outbox(0, 5)
        assert batch.events == [receipt]
        await store.advance_outbox(0, batch.cursor)
        await put(store, A, outcomes[1].stamp, terminal=1, retire=Retire.DELETE)
        async with redis_store(server.url) as restarted:
            assert await get(restarted, B) is None
        server.call("CONFIG", "SET", "maxmemory", 0)
        await put(store, B, intake=True)


@pytest.mark.parametrize(
    ("meta", "message"), [(msgpack.encode({"format": 3}), "format 3"), (b"hello", "not Onceward's")]
)
async def test_a_newer_or_foreign_store_is_refused_and_left_alone(own_redis, meta, message):
    own_redis.call("SET", META, meta)
    assert message in await refusal(SetupError, own_redis.url)
    assert own_redis.call("GET", META) == meta


async def test_namespaces_share_nothing(redis_url, namespace):
    async with (
        redis_store(redis_url, namespace) as one,
        redis_store(redis_url, namespace + "2") as two,
    ):
        await put(one, A)
        assert await get(two, A) is None
