"""Redis dies, drops replies, fills up or is replaced, with or without a journal."""

from onceward.store.redis import restorable, store
from onceward.store.redis.shard import Script
from tests.support.provider import Act, Hold
from tests.support.tcp_proxy import TcpProxy, in_a_thread


def test_redis_killed_and_restarted_under_fsync(deploy, own_redis):
    fleet, load = deploy(own_redis.url)
    sidecar = fleet.start()
    load.start()
    own_redis.kill()
    fleet.until(lambda: sidecar.get("/readyz")[0] == 503, "the sidecar to be unready")
    assert sidecar.get("/healthz")[0] == 200
    own_redis.start()
    load.flows()
    load.judge()


def test_each_scripts_reply_dropped_once(deploy, forgetful_redis, provider):
    found = vars(restorable) | vars(
        store
    )  # Each has a `_READ_FACTS`, and a sidecar runs the latter.
    # Only the console, commands, `fsync` and the repair of a lost store or journal run these.
    unused = {"_HISTOGRAM", "_ACCEPT_LOSS", "_OPEN", "_MIGRATE", "_PEEK_FACTS"}
    unused |= {"_LIST", "_FENCE", "_SETTLE", "_MOVED_TO"}
    unused |= {it for it in found if it.startswith(("_RESUME", "_HELD", "_DROP", "_REWRITE"))}
    every = {n: it for n, it in found.items() if isinstance(it, Script) and n not in unused}
    with in_a_thread(TcpProxy(forgetful_redis.port)) as proxy:
        for script in every.values():
            forgetful_redis.call("SCRIPT", "LOAD", script.source)
            proxy.drop_reply_to(script.sha.encode())
        limits = {"*": {"concurrency": 1000}}
        fleet, load = deploy(
            f"redis://127.0.0.1:{proxy.port}", durability="journal", limits=limits, retention=1
        )
        provider.delay_s = 0.2
        fleet.start()
        load.start()
        fleet.until(lambda: not proxy.to_drop, "every script to have run")
        load.judge()
        assert proxy.dropped == len({script.sha for script in every.values()})


def test_with_memory_full_intake_pauses_while_outcomes_are_recorded(deploy, own_redis, provider):
    fleet, load = deploy(own_redis.url)
    fleet.start(limits={"*": {"ramp": 0}})
    hold = Hold()
    provider.script = lambda it: Act(hold_after=hold, lose=len(provider.sends) <= 3)
    in_flight = load.send("lookup", 10)
    fleet.until(lambda: len(hold.arrived) >= 10 and not fleet.topics.lag(), "the sends")
    own_redis.call("CONFIG", "SET", "maxmemory", 1)
    refused = load.send("lookup", 10)
    fleet.until(lambda: own_redis.call("INFO", "errorstats"), "Redis to refuse")
    provider.script = None
    hold.release()
    load.ended(in_flight)
    assert fleet.topics.lag() == len(refused)
    assert set(provider.applied()) == set(in_flight)
    own_redis.call("CONFIG", "SET", "maxmemory", 0)
    load.judge()


def test_under_fsync_a_new_sidecar_finds_the_loss_and_an_operator_accepts_it(
    deploy, own_redis, provider
):
    fleet, load = deploy(own_redis.url)
    first = fleet.start(name="pod")
    load.ended(load.send("lookup", 3))
    fleet.until(lambda: not fleet.topics.lag(), "the offsets")
    assert "none to accept" in fleet.command("reopen", "--accept-loss").stderr
    first.kill()
    own_redis.call("FLUSHALL")
    waiting = load.send("lookup")

    for loss in ("it is empty", "it was replaced"):
        newcomer = fleet.spawn(name="pod")
        assert newcomer.wait() == 4
        assert loss in newcomer.log
        assert "onceward reopen --accept-loss" in newcomer.log
        fleet.command("list")  # It knows no better than to create a store.
    assert waiting[0] not in provider.applied()

    assert fleet.command("reopen").returncode == 1
    assert fleet.command("reopen", "--accept-loss").returncode == 0
    fleet.start(name="pod")
    load.ended(waiting)


def test_the_default_is_refused_with_its_remedy_and_a_namespace_keeps_its_durability(
    deploy, forgetful_redis, own_redis
):
    def refusal(**settings):
        sidecar = fleet.spawn(**settings)
        assert sidecar.wait() == 2, sidecar.log
        return sidecar.log

    fleet, _ = deploy(forgetful_redis.url, roles="worker")
    assert "or use --durability journal" in refusal()
    fleet.start(durability="journal").kill()
    assert "runs under --durability journal" in refusal(durability="none")
    assert "runs under --durability journal" in refusal(redis=own_redis.url)

    other = {"namespace": fleet.settings["namespace"] + "b", "redis": own_redis.url}
    fleet.start(**other).kill()
    assert "runs under --durability fsync" in refusal(durability="journal", **other)
