"""Says when a build does not suit this processor, as after it was moved from another."""

import functools
import logging

from outrider.backends.native._native import spare_isas, supported_isas, usable_isas
from outrider.errors import OptionError

_REBUILD = "For every set in full, install a wheel, or build from source with OUTRIDER_KERNELS=all."


def refuse_isa(isa: str | None) -> OptionError:
    """The error for a kernel set that cannot be used, or with None, for there being no such set."""
    supported = ", ".join(supported_isas())
    if isa is None:
        return OptionError(f"This build has none of the kernel sets that this processor runs: {supported}. {_REBUILD}")
    if isa in supported_isas():
        return OptionError(f"OUTRIDER_ISA is {isa!r}, but this build lacks that kernel set. {_REBUILD}")
    return OptionError(f"OUTRIDER_ISA is {isa!r}, but this processor runs only: {supported}.")


def why_slow(isa: str) -> str | None:
    """What to tell the user, if a full build would run something faster in place of this kernel set."""
    fastest = supported_isas()[0]
    if isa == usable_isas()[0] and isa != fastest:
        return f"This build lacks {fastest}, this processor's fastest kernel set, so it runs {isa}. {_REBUILD}"
    if isa in spare_isas():
        return f"This build has the {isa} kernels only as a spare: the same tokens, more slowly. {_REBUILD}"
    return None


@functools.cache
def warn_if_slow(isa: str) -> None:
    """Logs `why_slow`, once for each kernel set."""
    if reason := why_slow(isa):
        logging.getLogger(__name__).warning(reason)
