"""Real Redis servers on 127.0.0.1: one alone, a Cluster, or a primary under Sentinel."""

import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from functools import cache
from itertools import chain
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.ports import free_port
from tests.support.tools import conda_tool

HOST = "127.0.0.1"
PATIENCE_S = 60


def _version(program):
    text = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"v=(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


@cache
def program(flavor="redis"):
    """The server program of a flavor: "redis" (8 or later), "redis-7.2" or "valkey"."""
    if flavor == "valkey":
        return conda_tool("valkey-server", "valkey-server", "ONCEWARD_TEST_VALKEY_SERVER")
    package, env_var, accept = {
        "redis": ("redis-server>=8", "ONCEWARD_TEST_REDIS_SERVER", lambda p: _version(p) >= (8, 0)),
        "redis-7.2": (
            "redis-server=7.2",
            "ONCEWARD_TEST_REDIS_72_SERVER",
            lambda p: _version(p) == (7, 2),
        ),
    }[flavor]
    return conda_tool("redis-server", package, env_var, accept=accept)


def wait_until(condition, what):
    """Poll until `condition()` is true. A server that does not answer yet counts as false."""
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except (redis.RedisError, OSError):
            pass
        time.sleep(0.02)
    raise TimeoutError(f"Waited {PATIENCE_S} s for {what}.")


class _Running:
    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()


class RedisServer(_Running):
    """One server, with `appendonly yes` and `appendfsync always` unless `config` says otherwise.

    Keywords are Redis settings with _ for -. The port and data outlive `stop` and `kill`; `close`
    (or leaving a `with` block) removes the data.
    """

    def __init__(self, flavor="redis", *, lines=(), arguments=(), **config):
        self._command = [program(flavor), "redis.conf", *arguments]
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="onceward-redis-"))
        self.process = None
        self._password = config.get("requirepass")
        config = {"appendonly": "yes", "appendfsync": "always", "save": '""', **config}
        if "--sentinel" in arguments:
            config = {"requirepass": self._password} if self._password else {}
        settings = [f"{name.replace('_', '-')} {value}" for name, value in config.items()]
        text = [f"bind {HOST}", f"port {self.port}", f'dir "{self.folder}"', *settings, *lines]
        (self.folder / "redis.conf").write_text("\n".join(text) + "\n")

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}"

    def client(self):
        """A plain synchronous client, which does not retry."""
        return redis.Redis(
            HOST,
            self.port,
            password=self._password,
            protocol=2,
            driver_info=None,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=PATIENCE_S,
        )

    def call(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT
            )
        wait_until(self._answers, f"Redis on port {self.port}")
        return self

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"Redis exited:\n{(self.folder / 'log').read_text()[-2000:]}")
        socket.create_connection((HOST, self.port), timeout=PATIENCE_S).close()
        return self.call("PING")

    def stop(self):
        """Shut down cleanly."""
        self._end(signal.SIGTERM)

    def kill(self):
        """End it as `kill -9` does."""
        self._end(signal.SIGKILL)

    def restart(self):
        """Kill it if it runs, and start it on the same port and data."""
        self.kill()
        return self.start()

    def copy(self):
        """Returns a function that restarts the server with its data as it is now."""
        self.call("SAVE")
        files = [self.folder / "dump.rdb", *self.folder.glob("appendonlydir/*")]
        saved = {file: file.read_bytes() for file in files}

        def go_back():
            self.kill()
            for file, content in saved.items():
                file.write_bytes(content)
            self.start()

        return go_back

    def copy_keys(self):
        """Returns a function that puts back the keys as they are now, at once and in this run."""
        saved = {key: self.call("DUMP", key) for key in self.call("KEYS", "*")}
        script = """redis.call('FLUSHALL')
            for i = 1, #ARGV, 2 do redis.call('RESTORE', ARGV[i], 0, ARGV[i + 1]) end"""
        return lambda: self.call("EVAL", script, 0, *chain(*filter(all, saved.items())))

    def close(self):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _end(self, how):
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait(PATIENCE_S)
            self.process = None


def _in_sync(replica):
    return replica.call("INFO", "replication").get("master_link_status") == "up"


class RedisCluster(_Running):
    """Three primaries with equal shares of the slots, and if asked a replica for each."""

    def __init__(self, flavor="redis", *, replicas=False, **config):
        config = {
            "cluster_enabled": "yes",
            "cluster_node_timeout": 3000 if replicas else 15000,
            "cluster_replica_validity_factor": 0,
            "repl_diskless_sync_delay": 0,
            **config,
        }
        self._bus_ports = [free_port() for _ in range(6 if replicas else 3)]
        self.nodes = [RedisServer(flavor, cluster_port=port, **config) for port in self._bus_ports]
        self.primaries, self.replicas = self.nodes[:3], self.nodes[3:]
        """As they were at the start. `replicas[n]` follows `primaries[n]`."""

    @property
    def url(self):
        return "redis+cluster://" + ",".join(f"{HOST}:{node.port}" for node in self.primaries)

    def start(self):
        for node in self.nodes:
            node.start()
        for n, node in enumerate(self.primaries):
            node.call("CLUSTER", "ADDSLOTSRANGE", n * 16384 // 3, (n + 1) * 16384 // 3 - 1)
            node.call("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
        for n, node in enumerate(self.nodes):
            for other, bus_port in zip(self.nodes[:n], self._bus_ports, strict=False):
                node.call("CLUSTER", "MEET", HOST, other.port, bus_port)
        for primary, replica in zip(self.primaries, self.replicas, strict=False):
            command = ("CLUSTER", "REPLICATE", primary.call("CLUSTER", "MYID"))
            wait_until(lambda r=replica, c=command: r.call(*c), "a replica to know its primary")
        wait_until(self._formed, "the Cluster to form")
        return self

    def _formed(self):
        return all(map(_in_sync, self.replicas)) and all(
            b"cluster_state:ok" in node.call("CLUSTER", "INFO")
            and node.call("CLUSTER", "NODES").count(b"slave") == len(self.replicas)
            for node in self.nodes
        )

    def close(self):
        for node in self.nodes:
            node.close()


class RedisSentinel(_Running):
    """A primary, its replica, and one Sentinel that promotes the replica if the primary dies."""

    SERVICE = "onceward"

    def __init__(self, flavor="redis", *, sentinel_password=None, **config):
        config = {"repl_diskless_sync_delay": 0, **config}
        self.primary = RedisServer(flavor, **config)
        self.replica = RedisServer(flavor, replicaof=f"{HOST} {self.primary.port}", **config)
        self.sentinel = RedisServer(
            flavor,
            arguments=["--sentinel"],
            requirepass=sentinel_password,
            lines=[
                f"sentinel monitor {self.SERVICE} {HOST} {self.primary.port} 1",
                f"sentinel down-after-milliseconds {self.SERVICE} 2000",
                f"sentinel failover-timeout {self.SERVICE} 5000",
            ],
        )

    @property
    def url(self):
        return f"redis+sentinel://{HOST}:{self.sentinel.port}/{self.SERVICE}"

    def start(self):
        self.primary.start()
        self.replica.start()
        wait_until(lambda: _in_sync(self.replica), "the replica to catch up")
        self.sentinel.start()
        wait_until(
            lambda: b"ok" in chain(*self.sentinel.call("SENTINEL", "REPLICAS", self.SERVICE)),
            "the Sentinel to find the replica",
        )
        return self

    def current_primary(self):
        _, port = self.sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.SERVICE)
        return self.primary if int(port) == self.primary.port else self.replica

    def cut_replication(self):
        """From now on the replica misses every write, yet can still be promoted."""
        self.primary.call("ACL", "SETUSER", "default", "-psync", "-sync")
        self.primary.call("CLIENT", "KILL", "TYPE", "replica")

    def fail_over(self):
        """Kill the primary, and wait until the replica has taken its place."""
        self.primary.kill()
        wait_until(lambda: self.current_primary() is self.replica, "the replica's promotion")

    def close(self):
        for server in (self.sentinel, self.replica, self.primary):
            server.close()
