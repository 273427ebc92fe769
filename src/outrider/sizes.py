"""Byte counts as people write them. All units are binary."""

import math
import re
from typing import Any

import numpy as np

from outrider.checks import refuse

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(%|(?:[kmgt]i?)?b?)", re.ASCII)


def parse_size(name: str, value: Any, whole_bytes: int) -> int:
    """The bytes that `value` stands for: `8GiB`, `8G`, `8gb`, a count, or a percentage of `whole_bytes`."""
    size = 0
    if isinstance(value, int | float | np.integer) and not isinstance(value, bool):
        size = int(value) if 0 < value < 2**70 else 0
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        amount, unit = float(match[1]), match[2]
        if unit != "%":
            size = int(amount * 1024 ** "bkmgt".index(unit[:1] or "b"))
        elif amount <= 100:
            size = int(whole_bytes * amount / 100)
    if size <= 0:
        raise refuse(name, "a size such as 8GiB, 512M, 50% or a count of bytes", value)
    return size


def format_size(size_bytes: int, *, round_up: bool = False) -> str:
    """A size as text, such as `1.5 GiB`. With `round_up`, the text parses to no fewer bytes."""
    power = min(max(size_bytes.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    if power == 0:
        return f"{size_bytes} B"
    tenths = (math.ceil if round_up else round)(size_bytes * 10 / 1024**power)
    if tenths == 10240 and power + 1 < len(_UNITS):
        tenths, power = 10, power + 1
    return f"{tenths / 10:.1f} {_UNITS[power]}"
