"""The long runs of docs/proof.md. Each starts its own servers, and fails by assertion."""

import json
import logging
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager

import click

from tests.infra import bulk, poisoned_shop, split
from tests.infra.load import Load
from tests.support.kafka_server import KafkaServer
from tests.support.provider import Provider
from tests.support.redis_server import RedisServer
from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import order

PATIENCE_S = 600
FLOOD = 2000
FREEZE_S = 8
"""Past the session timeout, and within timeout + settle, on which a lookup's safety rests."""

durability_option = click.option(
    "--durability", type=click.Choice(["journal", "fsync"]), default="journal", show_default=True
)


@click.group()
def main():
    """Long runs on real servers. Each prints its figures as JSON."""
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # The judge's clients see each outage.


def report(**figures):
    click.echo(json.dumps({**figures, "load_average": round(os.getloadavg()[1], 1)}))


@contextmanager
def shop(durability, rate):
    """Three sidecars under steady load, a tenth of whose replies are lost."""
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="onceward-soak-")
        click.echo(f"logs: {folder}", err=True)
        kafka = stack.enter_context(KafkaServer())
        redis = stack.enter_context(
            RedisServer(appendonly="yes" if durability == "fsync" else "no")
        )
        provider = stack.enter_context(Provider(lose=0.1, delay_s=0.1))
        fleet = Fleet(kafka.bootstrap, redis.url, f"soak{uuid.uuid4().hex[:4]}", folder, provider)
        stack.enter_context(fleet)
        fleet.settings |= {"durability": durability, "journal_checkpoint": 60, "start_timeout": 0}
        fleet.settings |= {"kafka_instance_id": None, "lease": 5, "backoff": 0.2, "max_backoff": 5}
        fleet.settings["handlers"].append(poisoned_shop.__name__)
        fleet.env |= {"SHOP_TIMEOUT": 5, "SHOP_SETTLE": FREEZE_S + 4}
        fleet.start_several(3)
        load = stack.enter_context(Load(fleet, provider, rate))
        load.start()
        yield Faults(kafka, redis, fleet, load)


class Faults:
    def __init__(self, kafka, redis, fleet, load):
        self.kafka, self.redis, self.fleet, self.load = kafka, redis, fleet, load
        self.random = random.Random(0)
        self.culprits = []

    def _sidecar(self):
        return self.random.choice(self._running())

    def _running(self):
        running = [it for it in self.fleet.sidecars if it.running]
        assert len(running) == 3, f"a sidecar exited by itself\n{self.fleet.logs()[-5000:]}"
        return running

    def kill_sidecar(self):
        self._sidecar().kill()
        self.fleet.spawn()

    def roll_sidecar(self):
        leaving = self._sidecar()
        self.fleet.spawn()
        leaving.terminate()
        leaving.wait()

    def freeze_sidecar(self):
        frozen = self._sidecar()
        frozen.freeze()
        time.sleep(FREEZE_S)
        frozen.thaw()

    def cut_connections(self):
        self.redis.call("SCRIPT", "FLUSH")
        self.redis.call("CLIENT", "KILL", "TYPE", "normal")

    def restart_redis(self):
        self.redis.call("SAVE")
        self.redis.restart()

    def stale_redis(self):
        """It comes back as it was some seconds ago, as a replica that lags would."""
        go_back = self.redis.copy()
        time.sleep(self.random.uniform(0.2, 3))
        go_back()

    def stale_redis_twice_and_kill(self):
        """The copy is taken before a recovery, or in the middle of it."""
        self.stale_redis()
        time.sleep(self.random.uniform(0, 1.5))
        self.stale_redis()
        self.kill_sidecar()

    def stale_redis_while_all_are_down(self):
        """Without a journal it must be refused. Then the latest copy is put back."""
        old = self.redis.copy()
        self.load.flows()
        for sidecar in self._running():
            sidecar.kill()
        latest = self.redis.copy()
        old()
        assert self.fleet.spawn().wait() == 4, "an older copy was believed"
        latest()
        self.fleet.start_several(3)

    def flush_redis(self):
        self.redis.call("FLUSHALL")

    def flush_redis_twice_and_kill(self):
        self.flush_redis()
        time.sleep(self.random.uniform(0.5, 2.5))
        self.flush_redis()
        self.kill_sidecar()

    def kill_broker(self, seconds=5):
        with self.load.paused():
            self.kafka.kill()
            time.sleep(seconds)
            self.kafka.start()

    def poison(self):
        """An action kills each sidecar that runs it. Another takes its place, until it stalls."""
        fleet, alive, deaths = self.fleet, self._running(), []
        self.culprits.append(name := f"poison-{len(self.culprits)}")
        fleet.topics.send([order("poison", name, customer="c0")])

        def has_stalled():
            for place, sidecar in enumerate(alive):
                if not sidecar.running:
                    deaths.append(sidecar.wait())
                    alive[place] = fleet.spawn()
            return name in fleet.topics.in_state("stalled")

        fleet.until(has_stalled, "the culprit to stall", PATIENCE_S)
        assert set(deaths) == {poisoned_shop.STATUS}, deaths
        assert len(deaths) <= 5, f"the culprit killed {len(deaths)} sidecars"
        self.load.flows()

    def flood(self):
        """One customer sends a backlog. Others who come after it are served before it ends."""
        load = self.load
        flood = load.send("dedup", FLOOD, customer="flooder")
        neighbours = load.send("dedup", 10) + load.send("lookup", 10)
        load.ended(flood + neighbours, PATIENCE_S)
        places = {it.order: place for place, it in enumerate(load.provider.effects)}
        assert max(map(places.get, neighbours)) < sorted(map(places.get, flood))[FLOOD * 9 // 10]

    def verdict(self):
        load, provider = self.load, self.load.provider
        load.judge(PATIENCE_S)
        self._running()
        told = [it["data"] for it in self.fleet.topics.events]
        stalled = {it["action"]["key"] for it in told if it["state"] == "stalled"}
        assert stalled == set(self.culprits), "only the culprits may stall"
        return {
            "actions": len(load.events),
            "lost_replies": sum(request.lost for request in provider.sends),
            "duplicates": len(provider.duplicates()),
            "receipts": len(self.fleet.topics.receipts),
        }


@main.command()
@click.option("--minutes", default=30.0, show_default=True)
@click.option("--rate", default=6, show_default=True, help="Actions a second.")
@click.option("--seed", default=0, show_default=True)
@click.option("--only", multiple=True, help="A fault to keep, such as stale_redis.")
@durability_option
def mixed(minutes, rate, seed, only, durability):
    """One fault after another, of every kind."""
    weights = {"kill_sidecar": 3, "roll_sidecar": 3, "freeze_sidecar": 3, "cut_connections": 2}
    weights |= {"restart_redis": 3, "kill_broker": 1, "poison": 1, "flood": 1}
    if durability == "journal":
        weights |= {"flush_redis": 3, "flush_redis_twice_and_kill": 2}
        weights |= {"stale_redis": 3, "stale_redis_twice_and_kill": 2}
    else:
        weights |= {"stale_redis_while_all_are_down": 2}
    weights = {name: weights[name] for name in only} or weights
    done = Counter()
    with shop(durability, rate) as faults:
        faults.random.seed(seed)
        until = time.monotonic() + minutes * 60
        while time.monotonic() < until:
            (name,) = faults.random.choices(list(weights), list(weights.values()))
            ended = f"{len(faults.fleet.topics.receipts)} of {len(faults.load.events)} ended"
            click.echo(f"{time.strftime('%X')} {ended}; {name}", err=True)
            getattr(faults, name)()
            done[name] += 1
            time.sleep(faults.random.uniform(5, 25))
        figures = faults.verdict()
        logs = "".join(it.log for it in faults.fleet.sidecars)
        closed = [float(it) for it in re.findall(r"closed_s\W+([\d.]+)", logs)] or [0]
        report(
            minutes=minutes,
            faults=done,
            recoveries=logs.count("recovered the store"),
            rebuilds=len(re.findall(r"whole\W+true", logs)),
            checkpoints=logs.count("made a checkpoint"),
            closed_median_s=statistics.median(closed),
            closed_max_s=max(closed),
            **figures,
        )


@main.command()
@click.option("--seconds", default=60, show_default=True)
@durability_option
def outage(seconds, durability):
    """The broker is killed, and stays down."""
    with shop(durability, rate=20) as faults:
        faults.load.flows(100)
        faults.kill_broker(seconds)
        back = time.monotonic()
        faults.load.flows()
        resumed_s = round(time.monotonic() - back, 1)
        report(durability=durability, down_s=seconds, resumed_s=resumed_s, **faults.verdict())


@main.command()
@click.option("--events", default=1_000_000, show_default=True)
@click.option("--lose", is_flag=True, help="Then time the recoveries from a restart and a flush.")
@click.option("--retire", is_flag=True, help="Then let retention pass, and weigh the tombstones.")
@click.option("--kafka", help="A running broker to use, instead of a new one.")
@durability_option
def backlog(events, lose, retire, kafka, durability):
    """One sidecar drains a topic. Gives its speed and memory, and the store's growth."""
    if lose and durability != "journal":
        raise click.UsageError("--lose needs --durability journal")
    report(**bulk.drain(events, durability, kafka, lose=lose, retire=retire))


@main.command("split")
@click.option("--rounds", default=3, show_default=True)
def split_network(rounds):
    """A cut-off Kafka leader and a deposed Redis primary. It needs root, for network namespaces."""
    if split.INSIDE not in os.environ:
        with split.network() as hub:
            again = [
                "ip",
                "netns",
                "exec",
                hub,
                sys.executable,
                "-m",
                "tests.infra.soak",
                *sys.argv[1:],
            ]
            sys.exit(subprocess.run(again, env=os.environ | {split.INSIDE: hub}).returncode)
    found = split.run(rounds)
    report(rounds=found)
    assert not any(it["duplicates"] for it in found), "an effect was sent twice"


if __name__ == "__main__":
    main(prog_name="scripts/soak")
