"""Real `onceward` processes on one namespace. Every call here blocks; none needs pytest."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests.support import warm
from tests.support.ports import free_port
from tests.support.sidecars_topics import Topics

ROOT = Path(__file__).parents[2]
PATIENCE_S = 90


def wait_for(condition, what="a condition", timeout_s=PATIENCE_S):
    """The first true value of `condition()`. `what` may be a function, called on failure."""
    deadline = time.monotonic() + timeout_s
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        if (now := time.monotonic()) > deadline:
            raise TimeoutError(f"Waited {timeout_s} s for {what() if callable(what) else what}")
        # A costly condition must leave the processor to what it waits for.
        time.sleep(min(max(0.05, 2 * (now - began)), 0.5))


def is_gone(pid):
    """Whether a process that is not our own child has ended."""
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return Path("/proc/self").exists()


def environment(settings, more=None):
    """This process's variables, with these settings and no others. None leaves one out."""
    env = {name: it for name, it in os.environ.items() if not name.startswith("ONCEWARD_")}
    for name, value in settings.items():
        if isinstance(value, list | tuple):
            value = ",".join(map(str, value))
        if value is not None:
            text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
            env[f"ONCEWARD_{name.upper()}"] = text
    return env | {name: str(it) for name, it in (more or {}).items()}


class Sidecar:
    """One `onceward run`, started at once. `module` may name a launcher that wraps it.

    In a test it is a `warm` fork, unless it must be `cold` to show its memory or its imports.
    """

    def __init__(self, settings, log_file, *, env=None, module="onceward", cold=False):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log_file = Path(log_file)
        env = environment({"http": f"127.0.0.1:{self.port}"} | settings, env)
        if "PYTEST_CURRENT_TEST" in env and not cold:
            self.process = warm.Process(["run"], env, 2 * [self.log_file], module)
            return
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, "run"],
                env=env,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    def get(self, path):
        """The status and the text of a GET, or (None, "") if nothing answers."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            with suppress(OSError, HTTPException):
                connection.request("GET", path)
                response = connection.getresponse()
                return response.status, response.read().decode()
            return None, ""
        finally:
            connection.close()

    def ready(self):
        def is_ready():
            if not self.running:
                raise RuntimeError(f"The sidecar exited:\n{self.log[-3000:]}")
            return self.get("/readyz")[0] == 200

        wait_for(is_ready, lambda: f"/readyz: {self.get('/readyz')}\n{self.log[-3000:]}")
        return self

    def wait(self, timeout_s=PATIENCE_S):
        """The exit status."""
        return self.process.wait(timeout_s)

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.wait()

    def terminate(self):
        """SIGTERM, without waiting."""
        self.process.send_signal(signal.SIGTERM)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Fleet:
    """Sidecars that share `settings`, and by default run `tests.support.shop` at a provider.

    Change `settings`, and `env` for SHOP_TIMEOUT and SHOP_SETTLE, before the first start.
    """

    def __init__(self, kafka, redis_url, namespace, folder, provider=None, **settings):
        self.settings = {
            "kafka": kafka,
            "redis": redis_url,
            "namespace": namespace,
            "kafka_partitions": 2,
            "kafka_session_timeout": 6,
            "lease": 3,
            "backoff": 0.05,
            "max_backoff": 1,
            "max_skew": 1,
            "start_timeout": 60,
        }
        if provider:
            self.settings["handlers"] = ["tests.support.shop"]
            self.settings["plugins"] = {"shop": {"url": provider.url}}
        self.settings |= settings
        self.env = {}
        self.folder = Path(folder)
        self.sidecars = []
        self._topics = None
        self._opening = threading.Lock()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sidecar in self.sidecars:
            sidecar.kill()
        if self._topics:
            self._topics.close()

    @property
    def topics(self):
        """The namespace's topics, which are created on first use."""
        with self._opening:  # A load's thread asks too, and a second reader would never be closed.
            if self._topics is None:
                names = ("kafka", "namespace", "kafka_partitions")
                self._topics = Topics(*(self.settings[name] for name in names))
            return self._topics

    def spawn(self, *, env=None, module="onceward", cold=False, **settings):
        """A sidecar that may not be ready yet. One that takes a dead one's `name` takes its
        place in the consumer group too, as a restarted container does."""
        name = settings.setdefault("name", f"pod-{len(self.sidecars) + 1}")
        settings = {"kafka_instance_id": name} | self.settings | settings
        log_file = self.folder / f"{len(self.sidecars) + 1}-{name}.log"
        sidecar = Sidecar(settings, log_file, env=self.env | (env or {}), module=module, cold=cold)
        sidecar.name = name
        self.sidecars.append(sidecar)
        return sidecar

    def start(self, **settings):
        return self.spawn(**settings).ready()

    def start_several(self, count, **settings):
        return [it.ready() for it in [self.spawn(**settings) for _ in range(count)]]

    def command(self, *arguments, input=None, **settings):
        """Run `onceward ARGUMENTS` to its end, and return the `CompletedProcess`."""
        env = environment(self.settings | settings, self.env)
        return warm.run([*map(str, arguments)], env, input or "", PATIENCE_S)

    def until(self, condition, what="a condition", timeout_s=PATIENCE_S):
        """As `wait_for`, with the sidecars' logs in the error."""
        return wait_for(condition, lambda: f"{what}.\n{self.logs()}", timeout_s)

    def receipts(self, count, timeout_s=PATIENCE_S):
        """Wait for this many receipts, and return the data of all, by logical key."""
        topics = self.topics
        wait_for(
            lambda: len(topics.receipts) >= count,
            lambda: f"{count} receipts, and got {len(topics.receipts)}.\n{self.logs()}",
            timeout_s,
        )
        return dict(topics.receipts)

    def logs(self):
        return "\n".join(f"--- {it.log_file.name}\n{it.log[-2500:]}" for it in self.sidecars)
