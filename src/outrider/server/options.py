"""The server's own options."""

import ipaddress
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from outrider.checks import Check, Options, flag, matching, number, option, whole_number
from outrider.errors import OptionError
from outrider.options import memory_size


def _each(check: Check) -> Check:
    return lambda name, values: [check(name, value).lower() for value in values]


def _key(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):  # the message must not show it
        raise OptionError(f"{name} must be ASCII text with no spaces, and not empty.")
    return value


def _minutes(name: str, value: Any) -> Any:
    return value if value == math.inf else number(0, 1e6)(name, value)


_ADDRESS = matching(r"[!-~]+", "an address")
_RAY_ADDRESS = matching(r"auto|[\w.:\[\]-]+:\d{1,5}", "auto, or the HOST:PORT of the cluster's head")
_HOST_NAME = matching(r"\*|[\w.-]+", "a host name with no port, or *")
_NAME = matching(r"[^\x00-\x1f\x7f]{1,256}", "a name of 1 to 256 characters, on one line")
_ORIGIN = matching(r"\*|[\w+.-]+://[^\s/]*", "an origin with no path, such as http://localhost:3000, or *")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Options, kind="server option"):
    """The options of `outrider serve` that are not the engine's."""

    host: str = option("127.0.0.1", _ADDRESS, "The address to listen on; 0.0.0.0 is open to other machines.")
    port: int = option(8000, whole_number(0, 65535), "0 takes any free port.")
    api_key: str | None = option(None, _key, "The key that clients must send. By default $OUTRIDER_API_KEY, or none.")
    served_model_name: str | None = option(None, _NAME, "The model's name in answers and lists. By default, MODEL.")
    allow_origin: Sequence[str] = option((), _each(_ORIGIN), "A web origin whose pages may call the server, or *.")
    allow_host: Sequence[str] = option((), _each(_HOST_NAME), "Another name for a server on loopback, or *.")
    max_queue: int = option(128, whole_number(0), "Sequences that may wait their turn. More get a 429.")
    max_body: int = option(8 << 20, memory_size, "The largest request, in bytes or as 8MiB.")
    max_image_body: int = option(64 << 20, memory_size, "What a request's images, in base64, may add to that.")
    truncate: bool = option(False, flag, "Cut a text that is too long to embed or rerank, unless its request says not.")
    stall_seconds: float = option(30, number(0.1, 86400), "How long a client may stop sending or reading.")
    drain_seconds: float = option(30, number(0, 86400), "How long running requests may go on after SIGTERM.")
    idle_minutes: float | None = option(
        None, _minutes, "How long an idle model stays loaded; inf is for ever. By default 30, or for one MODEL, inf."
    )
    replicas: int | None = option(None, whole_number(1, 1024), "Run this many engines, on Ray Serve.")
    ray_address: str | None = option(None, _RAY_ADDRESS, "A Ray cluster to join. By default, a local one is started.")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
