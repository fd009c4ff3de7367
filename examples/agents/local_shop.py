"""What a deployment would already have: a payment provider, and a sidecar beside the agent."""

import json
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

ledger: list[dict] = []


class Provider(BaseHTTPRequestHandler):
    """It pays every request that it gets, and loses every reply."""

    def do_POST(self) -> None:
        refund = json.loads(self.rfile.read(int(self.headers["content-length"])))
        ledger.append({"refund": len(ledger) + 1, **refund})

    def do_GET(self) -> None:
        (reference,) = parse_qs(urlsplit(self.path).query)["reference"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([it for it in ledger if it["reference"] == reference]).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def local_shop() -> Iterator[str]:
    """Yield the sidecar's URL, and print the provider's ledger at the end."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    provider = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    plugins = json.dumps({"payments": {"url": f"http://127.0.0.1:{provider.server_port}"}})
    with provider, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "onceward", "run", "--embedded", "--data-dir", folder]
        command += ["--handlers", "refunds", "--plugins", plugins, "--http", address]
        sidecar = subprocess.Popen([*command, "--log-level", "warning"], cwd=Path(__file__).parent)
        try:
            yield f"http://{address}"  # A client waits for a sidecar that is still starting.
        finally:
            sidecar.terminate()
            sidecar.wait()
            provider.shutdown()
    print("The provider's ledger:", json.dumps(ledger))
