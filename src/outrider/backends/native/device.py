"""Chooses a kernel set, and starts the threads that run it."""

import os

from outrider import host
from outrider.backends import Arithmetic
from outrider.backends.native._native import Device, usable_isas
from outrider.backends.native.builds import refuse_isa, warn_if_slow
from outrider.errors import OptionError

_REPLACED = {"avxvnni": "avx2", "i8mm": "neon"}


def bits_of(isa: str) -> str:
    """The first kernel set that had this one's bits and packed bytes. What either stores is filed under its name."""
    return _REPLACED.get(isa, isa)


def choose_isa() -> str:
    """The fastest set, or the one that OUTRIDER_ISA names. A build may have only the set that replaces that one."""
    usable = usable_isas()
    isa = os.environ.get("OUTRIDER_ISA") or next(iter(usable), None)
    if isa not in usable:
        isa = next((other for other in usable if bits_of(other) == isa), isa)
    if isa is None or isa not in usable:
        raise refuse_isa(isa)
    return isa


def open_device(threads: int, arithmetic: Arithmetic = "native") -> Device:
    isa = choose_isa()
    warn_if_slow(isa)
    try:
        device = Device(isa, threads, universal=arithmetic == "universal")
    except RuntimeError as error:
        raise OptionError(f"The system refused {threads} threads ({error}). Set threads lower.") from None
    if cpus := host.spread_threads(threads):
        device.bind_threads(cpus)
    return device
