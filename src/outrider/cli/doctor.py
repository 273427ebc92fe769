"""`outrider doctor`."""

import dataclasses
import platform
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from outrider import host
from outrider.cli import output
from outrider.cli.bench_bandwidth import Bandwidth
from outrider.cli.wording import installed_version
from outrider.doctor.devices import Devices, find_devices
from outrider.doctor.examination import examine
from outrider.doctor.findings import GROUPS, Finding, advise
from outrider.loading import Progress
from outrider.sizes import format_size

_MOST_FAILURES_SHOWN = 5  # of one kernel set: a wrong matmul fails nearly all


def doctor(
    *,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="NAME", help="Check only this kernel set, or this GPU (cuda:N). Repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every check.")] = False,
) -> None:
    """Describe this machine, and check that its kernels give the right bits. It needs no model and no network.

    If a check fails, it says what to do, and the exit status is 1.
    """
    devices = find_devices()
    kernel_sets, gpus = devices.choose(only or ())
    machine = _describe_machine(devices)
    if not as_json:
        _write_machine(machine)
    with Progress().bar("Checking") as update:
        findings = examine(kernel_sets, gpus, update)
    advice = list(advise(findings, devices.in_use, devices.kernel_sets))
    build_advice = [devices.build_problem] if devices.build_problem else []
    is_ok = not any(finding.has_fault or (only and finding.unavailable) for finding in findings)
    if as_json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        output.write_json(machine | {"checks": checks, "ok": is_ok, "advice": advice + build_advice})
    else:
        _write_findings(findings)
        output.write("".join(f"\n{paragraph}\n" for paragraph in (advice or ["All checks passed."]) + build_advice))
    if not is_ok:
        raise typer.Exit(1)


def _describe_machine(devices: Devices) -> dict[str, Any]:
    processor, threads = host.describe_processor(), host.usable_cores()
    return {
        "outrider": installed_version(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": platform.platform(),
        "processor": processor.name,
        "cores": processor.summary,
        "threads": threads,
        "kernel_sets": devices.kernel_sets,
        "kernel_set_in_use": devices.in_use,
        "memory_bytes": host.total_memory_bytes(),
        "available_bytes": host.available_memory_bytes(),
        "bandwidth": Bandwidth(threads).measure(),
        "gpu": devices.gpu,
        "gpu_problem": devices.gpu_problem,
    }


def _write_machine(machine: dict[str, Any]) -> None:
    threads, problem = output.count(machine["threads"], "thread"), machine["gpu_problem"]
    sets = (name + " (in use)" * (name == machine["kernel_set_in_use"]) for name in machine["kernel_sets"])
    lines = {
        "outrider": "{outrider}, with Python {python} and NumPy {numpy}".format_map(machine),
        "system": machine["system"],
        "processor": machine["processor"],
        "cores": f"{machine['cores']}; {threads} by default",
        "kernel sets": ", ".join(sets),
        "memory": f"{format_size(machine['memory_bytes'])}, with {format_size(machine['available_bytes'])} available",
        "bandwidth": f"{machine['bandwidth'] / 1e9:.1f} GB/s, read by {threads}",
        "GPU": (machine["gpu"] or "none from NVIDIA")
        + f", which the cuda backend cannot use: {problem}" * bool(problem),
    }
    output.write("".join(f"{label:13}{text}\n" for label, text in lines.items()) + "\n")


def _write_findings(findings: Sequence[Finding]) -> None:
    rows = [(each.name, *(_passes(each, group) for group in GROUPS), _verdict(each), each.about) for each in findings]
    output.write_table(("kernels", *GROUPS, "result", ""), rows, numeric=range(1, 1 + len(GROUPS)))
    for finding in (finding for finding in findings if finding.has_fault):
        lines = [f"failed {name}: {problem}" for name, problem in finding.failed.items()]
        if (hidden := len(lines) - _MOST_FAILURES_SHOWN) > 0:
            lines[_MOST_FAILURES_SHOWN:] = [f"failed {hidden} more, which --json lists"]
        lines += [finding.crash] if finding.crash else []
        output.write("\n" + "".join(f"{finding.name} {line}\n" for line in lines))


def _passes(finding: Finding, group: str) -> str:
    passed, total = finding.count(group)
    return f"{passed} of {total}" if total else ""


def _verdict(finding: Finding) -> str:
    return "FAILED" if finding.has_fault else "not checked" if finding.unavailable else "ok"
