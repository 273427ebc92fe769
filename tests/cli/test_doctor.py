import json
import sys

import pytest

from outrider import host
from outrider.backends.cuda.detection import Gpu
from outrider.backends.native import builds
from outrider.backends.native._native import usable_isas
from outrider.cli import bench_bandwidth
from outrider.doctor import checks, devices, examination
from outrider.doctor.configs import CONFIGS
from outrider.doctor.kernel_cases import FORMATS
from tests.support.systems import IS_WINDOWS

# On Windows a real one ends a process with this status, but a raised signal with 3.
ILLEGAL = "os._exit(0xC000001D - 2**32)" if IS_WINDOWS else "signal.raise_signal(signal.SIGILL)"
# It speaks as the worker does, and starts much sooner. What it does on the fastest set comes first on its command line.
STAND_IN = """
import json, os, signal, sys, time
def say(**message): print(json.dumps(message), flush=True)
if len(sys.argv) > 3: say(unavailable="Install the extra."); sys.exit()
names = [f"universal/{number}" for number in range(8)] + ["promise/batch"]
is_first, problem = os.environ["OUTRIDER_ISA"] == "fast", None
if is_first and sys.argv[1] == "": sys.exit("No module named numpy")
print('{"a library": is loud')
say(checks=names, about="")
for name in names:
    if is_first and name == names[1]: exec(sys.argv[1])
    say(check=name, problem=problem)
"""


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(bench_bandwidth, "_BUFFER_BYTES", 1 << 20)
    monkeypatch.setattr(devices, "first_gpu", lambda: None)


@pytest.fixture
def doctor(cli, monkeypatch):
    """On a processor with the sets fast, middle and slow."""
    monkeypatch.setattr(devices, "usable_isas", lambda: ["fast", "middle", "slow"])
    monkeypatch.setattr(devices, "choose_isa", lambda: "fast")

    def run(fault, *flags):
        monkeypatch.setattr(examination, "_WORKER", (sys.executable, "-S", "-c", STAND_IN, fault))
        return cli("doctor", *flags)

    return run


def rows(outcome):
    return [" ".join(line.split()) for line in outcome.out.splitlines()]


def test_this_machine_passes_with_no_extra_and_leaves_nothing(cli, monkeypatch, tmp_path):
    for name in ("torch", "safetensors", "pytest", "cuda"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    (scratch := tmp_path / "Zürich 東京").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(scratch))
        outcome = cli("doctor", "--json", "--only", usable_isas()[0])
    [report] = outcome.objects
    [finding] = report["checks"]
    assert (outcome.status, report["ok"], report["advice"], finding["failed"]) == (0, True, [], {})
    assert finding["passed"] == list(checks.cpu_checks(tmp_path))
    assert {f"universal/{name}" for name in (*FORMATS, *CONFIGS, "vocabulary")} < set(finding["passed"])
    assert report["kernel_sets"] == usable_isas()
    assert report["memory_bytes"] == host.total_memory_bytes()
    assert report["bandwidth"] > 0
    assert list(scratch.iterdir()) == []


def test_all_is_well(doctor):
    outcome = doctor("pass")
    assert (outcome.status, outcome.err) == (0, "")
    expected = "kernel sets fast (in use), middle, slow", "GPU none from NVIDIA", "slow 8 of 8 1 of 1 ok"
    assert {*expected, "All checks passed."} < set(rows(outcome))


@pytest.mark.parametrize(
    ("supported", "spares", "advice"),
    [(["faster", "fast"], [], "This build lacks faster"), (["fast"], ["fast"], "fast kernels only as a spare")],
)
def test_a_build_for_another_processor_passes_with_advice(doctor, monkeypatch, supported, spares, advice):
    monkeypatch.setattr(builds, "usable_isas", devices.usable_isas)
    monkeypatch.setattr(builds, "supported_isas", lambda: supported)
    monkeypatch.setattr(builds, "spare_isas", lambda: spares)
    outcome, [report] = doctor("pass"), doctor("pass", "--json").objects
    assert (outcome.status, outcome.err, report["ok"]) == (0, "", True)
    assert rows(outcome)[-3:] == ["All checks passed.", "", *report["advice"]]
    assert advice in report["advice"][0]


def test_a_warning_is_not_given_as_the_cause_of_a_crash(cli, monkeypatch):
    crashing = """
import logging, os, runpy
from outrider.doctor import checks
checks.cpu_checks = lambda folder: {"native/Q8": lambda: (logging.warning("only a spare"), os._exit(3))}
runpy.run_module("outrider.doctor.worker", run_name="__main__")
"""
    monkeypatch.setattr(examination, "_WORKER", (sys.executable, "-c", crashing))
    [report] = cli("doctor", "--json", "--only", usable_isas()[0]).objects
    assert report["checks"][0]["crash"] == "crashed in native/Q8: exit status 3"


def test_a_mismatch_names_the_set_to_use(doctor):
    outcome = doctor("problem = 'logits 1, not 2'")
    assert outcome.status == 1
    expected = "fast 1 of 8 0 of 1 FAILED", "fast failed universal/1: logits 1, not 2"
    assert {*expected, "fast failed 3 more, which --json lists"} < set(rows(outcome))
    assert "OUTRIDER_ISA=middle:" in outcome.out


@pytest.mark.parametrize(
    ("fault", "crash"),
    [
        (ILLEGAL, "crashed in universal/1: Illegal instruction"),
        ("sys.exit('out of memory')", "crashed in universal/1: exit status 1 (out of memory)"),
        ("sys.exit()", "crashed in universal/1: exit status 0"),
        ("", "crashed at its start: exit status 1 (No module named numpy)"),
        ("import atexit; atexit.register(os._exit, 3)", "crashed at its end: exit status 3"),
    ],
)
def test_a_crash_ends_only_its_own_checks(doctor, fault, crash):
    outcome = doctor(fault, "--json")
    [report] = outcome.objects
    assert (outcome.status, report["ok"]) == (1, False)
    assert report["checks"][0]["crash"].startswith(crash)
    assert [(len(each["passed"]), each["crash"]) for each in report["checks"][1:]] == [(9, None)] * 2
    assert "OUTRIDER_ISA=middle:" in report["advice"][0]


def test_a_hang_is_ended(doctor, monkeypatch):
    monkeypatch.setattr(examination, "_CHECK_SECONDS", 0.2)
    outcome = doctor("time.sleep(1000)", "--only", "fast")
    assert outcome.status == 1
    assert "fast hung " in outcome.out


def test_a_gpu_that_cannot_be_opened_fails_only_if_it_was_asked_for(doctor, monkeypatch):
    monkeypatch.setattr(devices, "first_gpu", lambda: Gpu("Some Card", 8, 13000))
    found, asked = doctor("pass"), doctor("pass", "--only", "cuda:1")
    assert (found.status, asked.status) == (0, 1)
    assert {"GPU Some Card", "cuda not checked", "The GPU cuda was not checked. Install the extra."} < set(rows(found))


@pytest.mark.parametrize(("gpu", "need"), [(Gpu("Old", 7, 13000), "capability 8.0"), (Gpu("Old", 8, 12040), "CUDA 13")])
def test_an_old_gpu_is_named_and_not_checked(doctor, monkeypatch, gpu, need):
    monkeypatch.setattr(devices, "first_gpu", lambda: gpu)
    report = json.loads(doctor("pass", "--json").out)
    assert (report["gpu"], len(report["checks"]), report["ok"]) == ("Old", 3, True)
    assert need in report["gpu_problem"]


def test_an_unknown_name_is_a_mistake(doctor):
    outcome = doctor("pass", "--only", "avx9")
    assert (outcome.status, outcome.out) == (2, "")
    assert "--only must be one of fast, middle, slow, cuda" in outcome.err


def test_no_room_for_scratch_files_is_an_error(doctor, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:  # pytest's capture needs the folder again before the test's end
        patch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
        outcome = doctor("pass")
    assert outcome.status == 2
    assert "need a temporary folder" in outcome.err


def test_windows_exceptions_have_names():
    assert list(map(host.describe_exit, (0xC000001D, 0xC0000135))) == ["Illegal instruction", "exit status 0xc0000135"]
