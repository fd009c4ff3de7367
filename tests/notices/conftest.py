import base64
import json
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

SECRET = "whsec_" + base64.b64encode(b"a secret that is long enough").decode()


class Receiver(ThreadingHTTPServer):
    """Its own log is the judge. `answer(request)` gives a status, or None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/a-token-in-the-path"
        self.signed = {"url": self.url, "secret": SECRET}
        self.requests, self.taken = [], []
        self.answer = lambda request: 200
        self.woken = threading.Event()

    def hang(self, request):
        self.woken.wait(120)

    @property
    def notices(self):
        """Each event and its data, once its signature is verified."""
        verified = [Webhook(SECRET).verify(body, headers) for headers, body in list(self.taken)]
        return [(it["type"].removeprefix("onceward.notice."), it["data"]) for it in verified]

    @property
    def brief(self):
        return [(event, it["action"]["key"], *it["needs"]) for event, it in self.notices]

    @property
    def texts(self):
        return [json.loads(body)["text"] for _, body in list(self.taken)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = dict(self.headers), self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append(request)
        if status := self.server.answer(request):
            if status == 200:
                self.server.taken.append(request)
            body = b"ok" if status == 200 else request[1]
            with suppress(OSError):
                self.send_response(status)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

    def log_message(self, *_): ...


@pytest.fixture
def listen():
    def start():
        server = stack.enter_context(Receiver())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(server.woken.set)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def receiver(listen):
    return listen()
