"""The kinds of cores that each system reports, the threads that they get, and the limits of a Mac."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import host
from outrider.host import linux, macos, windows_cores
from outrider.host.topology import Core, sort_into_kinds
from tests.support.machines import MACHINES, Machine, cores


@pytest.mark.parametrize(
    ("name", "allowed", "summary", "threads"),
    [
        ("i7-1370P", None, "6 performance + 8 efficiency cores", 14),
        ("i7-1370P", range(12), "6 cores", 6),
        ("i7-1370P", [0, 1], "1 core", 1),
        ("Ultra 7 155H", None, "6 performance + 8 efficiency + 2 low-power cores", 14),
        ("Ultra 7 155H", [20, 21], "2 cores", 2),
        ("Ultra 7 255H", None, "6 performance + 8 efficiency + 2 low-power cores", 14),
        ("Ultra 7 258V", None, "4 performance + 4 low-power cores", 8),
        ("GB10", None, "10 performance + 10 efficiency cores", 20),
        ("M1", None, "4 performance + 4 low-power cores", 4),
        ("Snapdragon", None, "4 performance + 4 low-power cores", 4),
        ("RK3399", None, "2 performance + 4 low-power cores", 2),
        ("RK3399", range(4), "4 cores", 4),
        ("RK3399", range(5), "1 performance + 4 low-power cores", 5),
        ("Xeon 4108", None, "16 cores on 2 NUMA nodes", 16),
        ("Xeon 4108", range(8, 16), "8 cores", 8),
        ("Opteron", None, "48 cores on 8 NUMA nodes", 48),
        ("POWER9", None, "8 cores on 2 NUMA nodes", 8),
    ],
)
def test_linux(tmp_path, monkeypatch, name, allowed, summary, threads):
    MACHINES[name].install(tmp_path, monkeypatch, allowed)
    processor = linux.describe_processor()
    assert (processor.summary, processor.num_fast_cores) == (summary, threads)


@pytest.mark.parametrize(
    ("machine", "name"),
    [
        (MACHINES["i7-1370P"], "13th Gen Intel(R) Core(TM) i7-1370P"),
        (MACHINES["GB10"], "NVIDIA_DGX_Spark"),
        (Machine(cores(0, 1), files={"proc/device-tree/model": "Pine64 Pinebook Pro\0"}), "Pine64 Pinebook Pro"),
    ],
)
def test_the_name_on_linux(tmp_path, monkeypatch, machine, name):
    machine.install(tmp_path, monkeypatch)
    assert linux.describe_processor().name == name


def test_this_machine_has_no_more_cores_than_psutil_counts():
    processor = host.describe_processor()
    assert processor.name
    assert 1 <= host.usable_cores() <= sum(kind.count for kind in processor.cores) <= psutil.cpu_count()


@given(st.lists(st.builds(Core, st.booleans(), st.booleans(), st.integers(0, 1024)), min_size=1, max_size=12))
def test_every_core_has_a_kind_and_some_get_threads(described):
    kinds = sort_into_kinds(described)
    assert sum(kind.count for kind in kinds) == len(described)
    assert not all(kind.is_slow for kind in kinds)
    assert kinds == sort_into_kinds(described[::-1])


@pytest.fixture
def mac(monkeypatch):
    """Stands in for sysctlbyname, with its C signature."""

    def install(answers):
        size_type = ctypes.POINTER(ctypes.c_size_t)

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, size_type, ctypes.c_void_p, ctypes.c_size_t)
        def sysctlbyname(name, old, old_size, new, new_size):
            if (answer := answers.get(name.decode())) is None or new or new_size:
                return -1
            data = answer.encode() + b"\0" if isinstance(answer, str) else struct.pack("<I", answer)
            old_size[0] = min(len(data), old_size[0])
            ctypes.memmove(old, data, old_size[0])
            return 0

        monkeypatch.setattr(macos, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
        monkeypatch.setattr(sys, "platform", "darwin")

    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 6)
    monkeypatch.setattr(linux, "_cgroups", lambda controller: [])
    return install


def levels(*kinds):
    answers = {"hw.nperflevels": len(kinds)}
    for level, (name, count) in enumerate(kinds):
        answers |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": count}
    return answers


@pytest.mark.parametrize(
    ("name", "answers", "summary", "threads"),
    [
        ("Apple M1", levels((None, 4), (None, 4)), "4 performance + 4 efficiency cores", 4),
        ("Apple M2 Pro", levels(("Performance", 8), ("Efficiency", 4)), "8 performance + 4 efficiency cores", 8),
        ("Apple M5 Pro", levels(("Super", 5), ("Performance", 10)), "5 super + 10 performance cores", 15),
        (
            "Apple M6",
            levels(("Super", 2), ("Performance", 4), ("Efficiency", 6)),
            "2 super + 4 performance + 6 efficiency cores",
            6,
        ),
        ("Apple M1 (Virtual)", levels(("Standard", 6)), "6 cores", 6),
        ("Intel(R) Core(TM) i7-9750H CPU @ 2.60GHz", {}, "6 cores", 6),
    ],
)
def test_macos(mac, name, answers, summary, threads):
    mac(answers | {"machdep.cpu.brand_string": name})
    processor = host.describe_processor()
    assert (processor.name, processor.summary, host.usable_cores()) == (name, summary, threads)


def test_rosetta_is_named(mac):
    mac({"machdep.cpu.brand_string": "Apple M1", "sysctl.proc_translated": 1})
    assert host.describe_processor().name == "Apple M1 (under Rosetta)"


def test_a_macs_cached_files_are_available(mac):
    """The counts are from vm_stat on a Mac with 48 GiB."""
    free, speculative, active, inactive, purgeable, files, anonymous = (
        718963,
        114997,
        669292,
        803476,
        5259,
        904083,
        683682,
    )
    counts = {"free": free, "speculative": speculative, "purgeable": purgeable, "pageable_external": files}
    mac(
        {f"vm.page_{name}_count": count for name, count in counts.items()} | {"vm.pagesize": 16384, "hw.pagesize": 4096}
    )
    of_programs = anonymous - purgeable  # Activity Monitor's App Memory
    assert host.available_memory_bytes() == (free + speculative + active + inactive - of_programs) * 16384


def test_a_mac_that_hides_its_counts_leaves_it_to_psutil(mac, monkeypatch):
    mac({})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=123))
    assert host.available_memory_bytes() == 123


@pytest.mark.parametrize(
    ("soft", "hard", "raised"), [(256, 2**63 - 1, 10240), (256, 1000, 1000), (65536, 2**63 - 1, 65536)]
)
def test_a_mac_may_open_more_than_256_files(mac, monkeypatch, soft, hard, raised):
    limits = {8: (soft, hard)}
    resource = SimpleNamespace(RLIMIT_NOFILE=8, getrlimit=limits.get, setrlimit=limits.__setitem__)
    monkeypatch.setitem(sys.modules, "resource", resource)
    mac({})
    host.allow_many_files()
    assert limits == {8: (raised, hard)}


def windows_records(machine, classes, *, has_counts=True):
    """The machine as winnt.h lays it out."""

    def record(relation, head, cpus):
        groups = sorted({cpu // 64 for cpu in cpus})
        masks = [struct.pack("<QH6x", sum(1 << cpu % 64 for cpu in cpus if cpu // 64 == at), at) for at in groups]
        body = b"".join([head, struct.pack("<H", len(groups) if has_counts or not relation else 0), *masks])
        return struct.pack("<II", relation, 8 + len(body)) + body

    def cache(level, cpus):
        return record(2, struct.pack("<BBHII18x", level, 12, 64, 1 << 20, 0), cpus)

    cpus = [cpu for core in machine.cores for cpu in core]
    records = [record(3, bytes(22), cpus), cache(3, [cpu for cpu in cpus if cpu not in machine.without_l3])]
    for core, rank in zip(machine.cores, classes, strict=True):
        records += [record(0, struct.pack("<BB20x", len(core) > 1, rank), core), cache(2, core)]
    records += [record(1, struct.pack("<I18x", node), on) for node, on in (machine.nodes or {0: cpus}).items()]
    return b"".join(records)


I5_14600K = windows_records(Machine(cores(0, 12, 2) + cores(12, 20)), [1] * 6 + [0] * 8, has_counts=False)
ULTRA_155H = windows_records(MACHINES["Ultra 7 155H"], [1] * 6 + [0] * 10)
TWO_SOCKETS = windows_records(Machine(cores(0, 192, 2), nodes={0: range(96), 1: range(96, 192)}), [0] * 96)


@pytest.mark.parametrize(
    ("records", "affinity", "summary", "threads"),
    [
        (I5_14600K, range(20), "6 performance + 8 efficiency cores", 14),
        (I5_14600K, [0, 1, 2, 19], "2 performance + 1 efficiency cores", 3),
        (ULTRA_155H, range(22), "6 performance + 8 efficiency + 2 low-power cores", 14),
        (TWO_SOCKETS, range(64), "96 cores on 2 NUMA nodes", 96),
        (TWO_SOCKETS, [], "96 cores on 2 NUMA nodes", 96),
        (b"", range(6), "6 cores", 6),
    ],
    ids=range(6),
)
def test_windows(monkeypatch, records, affinity, summary, threads):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 6)
    processor = windows_cores.read_records("", records, affinity)
    assert (processor.summary, processor.num_fast_cores) == (summary, threads)
