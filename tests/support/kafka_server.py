"""Real Apache Kafka on 127.0.0.1, as one node or as three, for tests and scripts."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.ports import free_port
from tests.support.tools import cache_dir, cache_lock, conda_tool, missing

POM = Path(__file__).with_name("kafka-pom.xml")
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"

# A quick start and little CPU matter more here than peak speed.
JVM_FLAGS = (
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info",
)

PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 2,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "num.network.threads": 2,
    "num.io.threads": 4,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.index.size.max.bytes": 1 << 20,
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 6000,
}

REPLICATED = {
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
    "min.insync.replicas": 2,
    "broker.session.timeout.ms": 4000,
    "log.cleaner.backoff.ms": 200,
}


def _is_java_17(java: Path) -> bool:
    said = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=60).stderr
    version = re.search(r'version "(\d+)', said)
    return bool(version) and int(version[1]) >= 17


def find_java() -> Path:
    return conda_tool("java", "openjdk=17", "ONCEWARD_TEST_JAVA", accept=_is_java_17)


def find_jars(java: Path) -> Path:
    """The broker's jars: those in $ONCEWARD_TEST_KAFKA_LIBS, else fetched into the cache."""
    if named := os.environ.get("ONCEWARD_TEST_KAFKA_LIBS"):
        return Path(named)
    jars = cache_dir() / f"kafka-{hashlib.sha256(POM.read_bytes()).hexdigest()[:12]}"
    with cache_lock("kafka"):
        if not jars.exists():
            maven = conda_tool("mvn", "maven", "ONCEWARD_TEST_MAVEN")
            partial = jars.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            options = ["-DincludeScope=runtime", f"-DoutputDirectory={partial}"]
            path = f"{java.parent}{os.pathsep}{os.environ.get('PATH', '')}"
            done = subprocess.run(
                [maven, "-B", "-q", "-f", POM, COPY_JARS, *options],
                env={**os.environ, "PATH": path},
                capture_output=True,
                text=True,
                timeout=900,
            )
            if done.returncode:
                missing(
                    "Apache Kafka",
                    "Set ONCEWARD_TEST_KAFKA_LIBS to the libs folder of a Kafka 4 download. "
                    f"Maven could not fetch it:\n{(done.stdout + done.stderr)[-1500:]}",
                )
            partial.rename(jars)
    return jars


class KafkaServer:
    """A broker that keeps its ports and data from one `start` to the next.

    `with KafkaServer() as server:` starts it, and at the end kills it and removes its data
    unless `directory` was given. `listeners` maps extra listeners' names to their security
    protocols; `address(name)` finds them.
    """

    def __init__(
        self,
        directory: Path | None = None,
        *,
        port: int | None = None,
        properties: Mapping[str, object] | None = None,
        listeners: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        heap_mb: int = 768,
    ):
        self._temporary = directory is None
        self.directory = Path(directory or tempfile.mkdtemp(prefix="onceward-kafka-"))
        self.port = port or free_port()
        self.host, self.launcher = "127.0.0.1", ()
        """Set these before `start` to run it in a network namespace."""
        self.log = self.directory / "broker.log"
        self.process: subprocess.Popen | None = None
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self._ports = {name: free_port() for name in self._protocols} | {"PLAINTEXT": self.port}
        self.properties = dict(properties or {})
        self._format_options = format_options
        self._heap_mb = heap_mb

    @property
    def bootstrap(self) -> str:
        return self.address("PLAINTEXT")

    def address(self, listener: str) -> str:
        return f"{self.host}:{self._ports[listener]}"

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def start(self, timeout_s: float = 180) -> "KafkaServer":
        """Start the broker, and return once it serves requests."""
        if self.running:
            raise RuntimeError("This broker is already running.")
        java = find_java()
        command = [java, f"-Xmx{self._heap_mb}m", *JVM_FLAGS, "-cp", f"{find_jars(java)}/*"]
        config = self._write_config()
        if not (self.directory / "data" / "meta.properties").exists():
            options = ["-t", "b25jZXdhcmQtdGVzdGluZw", "-c", config, *self._format_options]
            done = subprocess.run(
                [*command, "kafka.tools.StorageTool", "format", *options],
                capture_output=True,
                text=True,
                timeout=timeout_s,
            )
            if done.returncode:
                raise RuntimeError(f"Kafka's storage tool failed:\n{done.stdout}{done.stderr}")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*self.launcher, *command, "kafka.Kafka", config],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            deadline = time.monotonic() + timeout_s
            while "Kafka Server started" not in (said := self.log.read_text(errors="replace")):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Kafka did not start:\n{said[-4000:]}")
                time.sleep(0.1)
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self, timeout_s: float = 30) -> None:
        """Shut down in good order."""
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(timeout_s)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self) -> None:
        """kill -9."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self) -> None:
        """kill -9, then start on the same ports and data."""
        self.kill()
        self.start()

    def __enter__(self) -> "KafkaServer":
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_) -> None:
        self.kill()
        if self._temporary:
            shutil.rmtree(self.directory, ignore_errors=True)

    def _write_config(self) -> Path:
        urls = {name: f"{name}://{self.address(name)}" for name in self._protocols}
        properties = {
            **PROPERTIES,
            "log.dirs": self.directory / "data",
            "controller.quorum.voters": f"1@{self.address('CONTROLLER')}",
            "listeners": ",".join(urls.values()),
            "advertised.listeners": ",".join(urls.values()),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            **self.properties,
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        config = self.directory / "server.properties"
        config.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        return config


class KafkaCluster:
    """Three nodes, each a broker and a controller. `brokers` holds them by node id."""

    def __init__(self, places=None):
        """`places` has a host and a launcher for each node id."""
        self.brokers = {node: KafkaServer(heap_mb=256) for node in (1, 2, 3)}
        for node, place in (places or {}).items():
            self.brokers[node].host, self.brokers[node].launcher = place
        self.bootstrap = ",".join(it.bootstrap for it in self.brokers.values())
        voters = ",".join(f"{node}@{it.address('CONTROLLER')}" for node, it in self.brokers.items())
        for node, broker in self.brokers.items():
            broker.properties = REPLICATED | {"node.id": node, "controller.quorum.voters": voters}

    def start(self) -> "KafkaCluster":
        """Start those that are down. They start together, since each waits for a quorum."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(KafkaServer.start, [b for b in self.brokers.values() if not b.running]))
        return self

    def __enter__(self) -> "KafkaCluster":
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_) -> None:
        for broker in self.brokers.values():
            broker.__exit__()
