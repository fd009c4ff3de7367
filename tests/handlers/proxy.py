"""A TCP proxy in threads, so that it outlives event loops and can kill a process mid-send."""

import selectors
import socket
import socketserver
import threading
from contextlib import suppress


class Proxy:
    """A fault strikes the next request that holds `marker`, the sign of a write."""

    def __init__(self, target_port, marker, tls=None):
        self.struck = 0
        self.sent = bytearray()
        self._target, self._marker, self._fault = ("127.0.0.1", target_port), marker, None
        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), self._serve)
        self._server.daemon_threads = True
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def lose_reply(self, then=lambda: None):
        """Let the write run. When its reply comes, call `then` and close the connection."""
        self._fault = ("reply", then)

    def lose_request(self):
        self._fault = ("request", lambda: None)

    def before_write(self, then):
        self._fault = ("nothing", then)

    def _serve(self, client, *_):
        with (
            suppress(OSError),
            socket.create_connection(self._target) as server,
            selectors.DefaultSelector() as selector,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ)
            lost = then = None
            while ready := selector.select(300):
                source = ready[0][0].fileobj
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    self.sent += data
                    if self._fault and self._marker in data:
                        (lost, then), self._fault = self._fault, None
                if lost == "nothing":
                    lost = None
                    then()
                if lost == "request" or (lost and source is server):
                    self.struck += 1
                    then()
                    return
                (server if source is client else client).sendall(data)
