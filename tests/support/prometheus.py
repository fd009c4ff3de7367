"""Prometheus and promtool: those on PATH, or Debian's, unpacked into the test cache."""

import json
import os
import shutil
import subprocess
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

from tests.support.ports import free_port
from tests.support.tools import cache_dir, cache_lock, missing


def tool(program):
    """conda-forge's build has no promtool, so both come from apt. Nothing is installed."""
    if found := shutil.which(os.environ.get(f"ONCEWARD_TEST_{program.upper()}", program)):
        return Path(found)
    home = cache_dir() / "prometheus"
    with cache_lock("prometheus"):
        if not (home / ".installed").exists():
            _unpack(home)
    return home / "usr" / "bin" / program


def _unpack(home):
    remedy = "Put prometheus and promtool on PATH"
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        missing("Prometheus", f"{remedy}.")
    shutil.rmtree(home, ignore_errors=True)
    (home / "lists" / "partial").mkdir(parents=True)
    # Package lists of its own, since a fresh machine has none and the user may not be root.
    apt = ["apt-get", "-o", f"Dir::State::Lists={home / 'lists'}", "-o", f"Dir::Cache={home}"]

    def run(*command):
        return subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=600)

    run(*apt, "update")
    done = run(*apt, "download", "prometheus")
    package = next(home.glob("prometheus_*.deb"), None)
    if package is None or (done := run("dpkg", "-x", package, home)).returncode:
        missing("Prometheus", f"{remedy}. Fetching it failed:\n{done.stderr[-1500:]}")
    shutil.rmtree(home / "lists")
    for path in (package, *home.glob("*.bin")):
        path.unlink()
    (home / ".installed").touch()


class Prometheus:
    """A server that scrapes these ports every second."""

    def __init__(self, folder, ports, rules):
        self.port = free_port()
        targets = [f"127.0.0.1:{port}" for port in ports]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "onceward", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        with (folder / "prometheus.log").open("wb") as log:
            self._process = subprocess.Popen(
                [
                    tool("prometheus"),
                    f"--config.file={folder / 'prometheus.yaml'}",
                    f"--storage.tsdb.path={folder / 'tsdb'}",
                    f"--web.listen-address=127.0.0.1:{self.port}",
                ],
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def query(self, expression):
        """The samples as (labels, value). None while the server is starting."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("GET", "/api/v1/query?" + urlencode({"query": expression}))
            response = connection.getresponse()
            body = response.read()
        except ConnectionError:
            assert self._process.poll() is None, "Prometheus exited; see prometheus.log"
            return None
        finally:
            connection.close()
        if response.status == 503:
            return None
        assert response.status == 200, f"{expression}: {body}"
        return [(it["metric"], float(it["value"][1])) for it in json.loads(body)["data"]["result"]]
