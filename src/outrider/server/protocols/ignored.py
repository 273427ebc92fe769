"""Tells the server's owner which fields of requests have no effect."""

import itertools
import logging
from collections.abc import Set

from outrider.checks import shown

_MOST_NAMES = 256  # clients choose them, so they must fill neither the log nor memory
_logged: set[str] = set()


def log_ignored(names: Set[str], kind: object) -> None:
    """Logs each name when it is first seen, after the `type` of its object if any. No other value is logged."""
    room = _MOST_NAMES - len(_logged)
    if room <= 0:
        return
    prefix = f"{kind:.40}." if isinstance(kind, str) else ""
    if new := sorted({shown(prefix + name) for name in itertools.islice(names, _MOST_NAMES)} - _logged)[:room]:
        _logged.update(new)
        ending = " No more will be logged." if len(new) == room else ""
        logging.getLogger(__name__).info("Ignoring %s in requests.%s", ", ".join(new), ending)
