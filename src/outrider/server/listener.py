"""Owns the socket, runs uvicorn on it, and decides how the server ends."""

import asyncio
import errno
import logging
import signal
import socket
import time
from types import FrameType

import uvicorn

from outrider.errors import OptionError
from outrider.host import SERVER_LOOP, allow_restart
from outrider.server.app import create_app
from outrider.server.defaults import Defaults
from outrider.server.options import ServerOptions, is_loopback
from outrider.server.served import ServedModels
from outrider.server.stalls import StallWatch

_LAST_WORDS_SECONDS = 2  # for streams to say why they end


def bind(options: ServerOptions) -> socket.socket:
    """The server's socket. It does not listen yet, so a client that comes during the load is refused at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    allow_restart(listener)
    try:
        listener.bind((options.host, options.port))
    except (OSError, UnicodeError, TypeError) as error:
        listener.close()
        raise _cannot_listen(options, error) from None
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_private(listener: socket.socket) -> bool:
    return is_loopback(listener.getsockname()[0])


class Server(uvicorn.Server):
    """Uvicorn's server, with our way of stopping.

    SIGTERM lets requests finish. Ctrl-C, a second signal, or the end of the drain fails them.
    """

    def __init__(
        self, listener: socket.socket, models: ServedModels, options: ServerOptions, defaults: Defaults
    ) -> None:
        app = create_app(models, options, defaults, on_loopback=is_private(listener))
        # An idle connection outlives the 5 seconds for which clients reuse one, or the two would race.
        super().__init__(
            uvicorn.Config(
                app,
                loop=SERVER_LOOP,
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                timeout_keep_alive=75,
            )
        )
        self.was_interrupted = False
        self._listener, self._models, self._drain_seconds = listener, models, options.drain_seconds
        self._stalls = StallWatch(options.stall_seconds)
        try:
            listener.listen(self.config.backlog)
        except OSError as error:  # another server that was loading got there first
            raise _cannot_listen(options, error) from None

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    async def on_tick(self, counter: int) -> bool:
        """Drops the clients that have stalled. To their requests, that is a hang-up."""
        for connection in self._stalls.find(self.server_state.connections, time.monotonic()):
            if connection.transport.get_write_buffer_size():
                logging.getLogger(__name__).warning("Dropped a client that had stopped reading; see --stall-seconds.")
            connection.transport.abort()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Notes a signal. Uvicorn's handler would raise it again at the end, before the disk cache is flushed."""
        self.was_interrupted |= sig == signal.SIGINT
        if self.should_exit or self.was_interrupted:
            self._drain_seconds = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining, since = asyncio.create_task(super().shutdown(sockets)), time.monotonic()
        while not draining.done() and time.monotonic() - since < self._drain_seconds:
            await asyncio.wait([draining], timeout=0.1)
        await asyncio.to_thread(self._models.close)
        await asyncio.wait([draining], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):  # their clients neither read nor write
            connection.transport.abort()
        await draining


def _cannot_listen(options: ServerOptions, error: Exception) -> OptionError:
    if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
        return OptionError(f"Port {options.port} is in use on {options.host}. Choose another with --port.")
    reason = getattr(error, "strerror", None) or error
    return OptionError(f"Cannot listen on {options.host}, port {options.port}: {reason}. Check --host and --port.")
