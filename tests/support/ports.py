"""Ports for the servers that tests start."""

import random
import socket
from collections import deque

_PORTS = range(20_000, 32_768)
"""Below those that the system gives to connections, and to servers that ask for any port."""
_HELD = 100
_given: set[int] = set()
_reservations: deque[socket.socket] = deque()
_random = random.SystemRandom()


def free_port() -> int:
    """A free port on 127.0.0.1 that this process has not handed out before.

    A server can take seconds to bind it. Meanwhile a UDP socket of the same number keeps other test
    processes from choosing it.
    """
    for _ in range(1000):
        if (port := _random.choice(_PORTS)) in _given:
            continue
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            reservation.close()
            continue
        _given.add(port)
        _reservations.append(reservation)
        if len(_reservations) > _HELD:
            _reservations.popleft().close()
        return port
    raise RuntimeError("No free port on 127.0.0.1.")
