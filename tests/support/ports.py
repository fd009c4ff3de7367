"""Ports for the servers that tests start."""

import socket

_given: set[int] = set()


def free_port() -> int:
    """A free port on 127.0.0.1 that this process has not handed out before."""
    for _ in range(1000):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        if port not in _given:
            _given.add(port)
            return port
    raise RuntimeError("No free port on 127.0.0.1.")
