"""What the checks found, and what a user should do about it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

GROUPS = ("universal", "native", "promise")


@dataclass
class Finding:
    """The outcome for one kernel set or GPU. The attributes are also the JSON keys."""

    name: str  # of the kernel set, or the GPU's `device`
    is_gpu: bool = False
    about: str = ""  # a GPU's name, memory and driver
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # what went wrong, by check
    not_run: list[str] = field(default_factory=list)
    crash: str | None = None  # how its process ended, if not in order
    unavailable: str | None = None  # why a GPU could not be opened

    @property
    def has_fault(self) -> bool:
        return bool(self.failed or self.crash)

    def count(self, group: str) -> tuple[int, int]:
        """How many of a group's checks have passed, and how many it has."""
        passed, *others = (
            sum(name.startswith(f"{group}/") for name in names) for names in (self.passed, self.failed, self.not_run)
        )
        return passed, passed + sum(others)


def advise(findings: Sequence[Finding], in_use: str, usable: Sequence[str]) -> Iterator[str]:
    """A paragraph for each thing to do. `usable` are the processor's kernel sets, the fastest first."""
    sets = {finding.name: finding for finding in findings if not finding.is_gpu}
    good = [name for name in usable if name in sets and not sets[name].has_fault]
    bad = [name for name in usable if name in sets and sets[name].has_fault]
    if any("universal/inputs" in finding.failed for finding in sets.values()):
        yield (
            "NumPy made other test inputs here than on other machines, so the universal hashes say nothing about "
            "the kernels. Try another version of NumPy."
        )
    elif in_use in bad and good:
        yield (
            f"Do not trust answers from the {in_use} kernels, which are in use. Set the environment variable "
            f"OUTRIDER_ISA={good[0]}: those passed, though they may be slower."
        )
    elif in_use in bad and len(sets) < len(usable):
        yield f"Do not trust answers from the {in_use} kernels, which are in use. Check the others without --only."
    elif in_use in bad and not sets[in_use].crash and all(n.startswith("universal/") for n in sets[in_use].failed):
        yield (
            "This machine repeats its own answers, but its universal arithmetic is not that of other machines. "
            "Share no cache_dir or exported prefix with them."
        )
    elif in_use in bad:
        yield "No kernel set passed, so do not trust any answer. Install Outrider again, from a wheel if there is one."
    elif bad:
        yield f"Do not set OUTRIDER_ISA to {' or '.join(bad)}." + f" The set in use, {in_use}, passed." * (
            in_use in good
        )
    for gpu in (finding for finding in findings if finding.is_gpu):
        if gpu.has_fault:
            yield f"Do not use --backend cuda --device {gpu.name}. Without those flags, models run on the CPU."
        elif gpu.unavailable:
            yield f"The GPU {gpu.name} was not checked. {gpu.unavailable}"
    if any(finding.has_fault for finding in findings):
        yield "Please report this, with the output of `outrider doctor --json`."
