"""What a server needs of the system."""

import socket
import sys

# As uvicorn's option `loop` takes it.
SERVER_LOOP = "outrider.host.windows.event_loop:new_event_loop" if sys.platform == "win32" else "auto"


def allow_restart(listener: socket.socket) -> None:
    """Lets a socket bind to a port whose last server has just gone.

    Windows does so anyway. There, the option would let it bind to one whose server is still running.
    """
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
