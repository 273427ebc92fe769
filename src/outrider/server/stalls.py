"""Finds the connections whose clients have stopped reading a reply, or sending a request's headers."""

from collections.abc import Iterable
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

# Uvicorn's other protocol has the same attributes.
Connection = H11Protocol


class StallWatch:
    """Remembers since when each connection has waited for its client. Its caller has the clock."""

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._waits: dict[Connection, tuple[object, float]] = {}

    def find(self, connections: Iterable[Any], now: float) -> list[Connection]:
        """Those that have waited for the same thing for too long."""
        earlier, self._waits = self._waits, {}
        for connection in connections:
            if wait := _waits_for(connection):
                last_wait, since = earlier.get(connection, (None, now))
                self._waits[connection] = wait, since if wait == last_wait else now
        return [connection for connection, (_, since) in self._waits.items() if now - since >= self._stall_seconds]


def _waits_for(connection: Connection) -> object:
    """A value that changes when the client makes progress, or None if it is the server's turn.

    Uvicorn times an idle connection only from the end of a reply to the next byte, and a route times its body.
    """
    if num_unsent := connection.transport.get_write_buffer_size():
        return "a reader", num_unsent
    is_between_requests = connection.cycle is None or connection.cycle.response_complete
    if is_between_requests and connection.timeout_keep_alive_task is None:
        return "headers", id(connection.cycle)
    return None
