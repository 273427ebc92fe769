"""The kernel sets and the GPU that this machine has."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from outrider.backends.cuda.detection import first_gpu, why_unusable
from outrider.backends.cuda.devices import NAMES, PATTERN
from outrider.backends.native._native import usable_isas
from outrider.backends.native.builds import why_slow
from outrider.backends.native.device import choose_isa
from outrider.checks import refuse


class Devices(NamedTuple):
    """What models could run on."""

    kernel_sets: list[str]  # the fastest first
    in_use: str
    build_problem: str | None  # why another build would be faster here
    gpu: str | None  # the first one's name
    gpu_problem: str | None  # why the cuda backend cannot use it

    def choose(self, only: Sequence[str]) -> tuple[list[str], list[str]]:
        """The kernel sets and the GPUs to check: those that are named, or else all that can be used."""
        if not only:
            return self.kernel_sets, [NAMES[0]] if self.gpu and not self.gpu_problem else []
        gpus = [name for name in dict.fromkeys(only) if name not in self.kernel_sets]
        for name in gpus:
            if not re.fullmatch(PATTERN, name):
                raise refuse("--only", f"one of {', '.join([*self.kernel_sets, *NAMES])}", name)
        return [name for name in self.kernel_sets if name in only], gpus


def find_devices() -> Devices:
    in_use, gpu = choose_isa(), first_gpu()
    return Devices(
        kernel_sets=list(usable_isas()),
        in_use=in_use,
        build_problem=why_slow(in_use),
        gpu=gpu.name if gpu else None,
        gpu_problem=why_unusable(gpu) if gpu else None,
    )
