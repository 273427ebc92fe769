import mmap
import os
from pathlib import Path

import pytest

from outrider import OutriderError, host

MIB = 1 << 20
MEMINFO = {"proc/meminfo": "MemTotal: 2097152 kB\nMemFree: 1024 kB\nMemAvailable: 1048576 kB\n"}
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@pytest.fixture
def tree(tmp_path):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(f"{content}\n"))
        return tmp_path

    return write


def cgroup(line, files):
    return {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ({0, 4}, 1), ({0, 1, 5}, 2)])
def test_hyperthreads_of_one_core_count_once(tree, monkeypatch, allowed, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    assert host.usable_cores(tree({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})) == cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        (cgroup("0::/", {"cpu.max": "max 100000"}), 8),
        (cgroup("0::/", {"cpu.max": "250000 100000"}), 2),
        (cgroup("0::/", {"cpu.max": "10000 100000"}), 1),
        (cgroup("0::/", {"cpu.max": "6400000 100000"}), 8),
        (cgroup("0::/a/b:c", {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "500000 100000"}), 3),
        (cgroup("0::/caf\udce9", {"caf\udce9/cpu.max": "300000 100000"}), 3),
        (cgroup("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}), 8),
        # A container sees its own group as the root, under the host's name for it.
        (cgroup("2:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": 400, "cpu,cpuacct/cpu.cfs_period_us": 100}), 4),
        # Some kernels list the controllers in another order than the folder's name; the link `cpu` leads there.
        (cgroup("2:cpuacct,cpu:/", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}), 4),
        (cgroup("3:cpuset:/", {"cpuset/cpu.cfs_quota_us": 400, "cpuset/cpu.cfs_period_us": 100}), 8),
    ],
)
def test_cores_obey_the_cgroups_quota(tree, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    assert host.usable_cores(tree(files)) == cores


def version_2(folder, limit, used, stat=""):
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


def version_1(limit, used, stat=""):
    return {"memory/memory.limit_in_bytes": limit, "memory/memory.usage_in_bytes": used, "memory/memory.stat": stat}


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [
        ({}, PHYSICAL, 1024 * MIB),
        ({"proc/meminfo": ""}, PHYSICAL, PHYSICAL // 2),
        ({"proc/meminfo": "MemAvailable: 0 kB"}, PHYSICAL, 0),
        (cgroup("0::/a", version_2("a", "max", 100)), PHYSICAL, 1024 * MIB),
        (cgroup("0::/a", version_2("a", 500, 100)), 500, 400),
        (cgroup("0::/a", version_2("a", 500, 600)), 500, 0),
        (cgroup("0::/a", version_2("a", 500, 400, "anon 100\nactive_file 100\ninactive_file 200")), 500, 400),
        (cgroup("0::/a/b", version_2("a", 900, 800) | version_2("a/b", 500, 100)), 500, 100),
        (cgroup("4:memory:/x\n0::/", version_1(500, 400, "inactive_file 1\ntotal_inactive_file 200")), 500, 300),
        (cgroup("4:memory:/", version_1(9223372036854771712, 400)), PHYSICAL, 1024 * MIB),
    ],
)
def test_memory_obeys_every_cgroup_above_the_process(tree, files, total, available):
    root = tree(MEMINFO | files)
    assert (host.total_memory_bytes(root), host.available_memory_bytes(root)) == (total, available)


def test_reserved_memory_takes_room_only_while_it_is_used():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE // MIB

    before = resident_mib()
    memory = host.reserve(1024 * MIB)
    assert resident_mib() - before < 16
    view = memory[: 64 * MIB]
    assert not view.any()
    view[:] = 1
    del memory
    full = resident_mib()
    del view
    assert full - resident_mib() > 48


@pytest.mark.parametrize("size_bytes", [0, 1, 4097])
def test_reserve_gives_the_size_asked_for(size_bytes):
    assert host.reserve(size_bytes).nbytes == size_bytes


@pytest.mark.parametrize("size_bytes", [2**62, 2**70])
def test_a_reservation_that_the_system_refuses(size_bytes):
    with pytest.raises(OutriderError, match=r"refused.*memory"):
        host.reserve(size_bytes)
