"""The server outlasts what clients do to their connections. On Windows, asyncio's own loops would not."""

import socket
import struct

import httpx2

from tests.server.running import serving
from tests.support.systems import IS_WINDOWS, only_on_windows

_HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port))


def test_connections_that_are_reset_neither_stop_it_nor_hold_up_its_end(service, caplog):
    with serving(service) as server:
        for index in range(40):
            with connect(server) as connection:
                connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if IS_WINDOWS else "ii", 1, 0)
                )
                connection.sendall(_HEALTH[:index])
        assert server.http.get("/health").is_success
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@only_on_windows
def test_more_connections_than_select_takes(server):
    crowd = [connect(server) for _ in range(520)]
    for connection in (crowd[-1], crowd[0]):
        connection.sendall(_HEALTH)
        assert connection.recv(12) == b"HTTP/1.1 200"
    for connection in crowd:
        connection.close()
