"""Ports for the servers that tests start."""

import socket
from contextlib import suppress

# Above those of Ray's workers, and below those that a system gives to whoever asks for any port.
# One of the latter may be taken before the server has started, even by a client of that server.
_PORTS = range(20_000, 32_768)
_claims = []


def free_port():
    """A TCP port that is given to no other caller, in any process, while this one lives."""
    for port in _PORTS:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as claim:
            claim.bind(("127.0.0.1", port))  # The UDP port of that number serves as its lock.
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            _claims.append(claim.dup())
            return port
    raise OSError(f"no port is free in {_PORTS}")
