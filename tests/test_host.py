import os
import sys

import psutil
import pytest

from outrider import OutriderError, host
from tests.support.systems import needs_links, not_on_windows

MIB = 1 << 20
PHYSICAL = 2048 * MIB
MEMINFO_KB = {"MemTotal": 2 << 20, "MemFree": 1024, "MemAvailable": 1 << 20}
MEMINFO_KB |= dict.fromkeys(("Buffers", "Cached", "Shmem", "Active", "Inactive"), 0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts the given files in the place of /proc and /sys."""
    if sys.platform != "linux":
        pytest.skip("reads Linux's /proc")
    monkeypatch.setattr("outrider.host.linux._ROOT", tmp_path)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path / "proc"))

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(f"{content}\n"))

    return write


def cgroup(line, files):
    return {"proc/self/cgroup": line} | {f"sys/fs/cgroup/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ({0, 4}, 1), ({0, 1, 5}, 2)])
def test_hyperthreads_of_one_core_count_once(machine, monkeypatch, allowed, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    machine({siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    assert host.usable_cores() == cores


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
def test_cores_obey_the_cgroups_quota(machine, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    machine(files)
    assert host.usable_cores() == cores


def version_2(folder, limit, used, stat=""):
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": used, f"{folder}/memory.stat": stat}


def version_1(limit, used, stat=""):
    return {"memory/memory.limit_in_bytes": limit, "memory/memory.usage_in_bytes": used, "memory/memory.stat": stat}


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [
        ({}, PHYSICAL, 1024 * MIB),
        (cgroup("0::/a", version_2("a", "max", 100)), PHYSICAL, 1024 * MIB),
        (cgroup("0::/a", version_2("a", 500, 100)), 500, 400),
        (cgroup("0::/a", version_2("a", 500, 600)), 500, 0),
        (cgroup("0::/a", version_2("a", 500, 400, "anon 100\nactive_file 100\ninactive_file 200")), 500, 400),
        (cgroup("0::/a/b", version_2("a", 900, 800) | version_2("a/b", 500, 100)), 500, 100),
        (cgroup("4:memory:/x\n0::/", version_1(500, 400, "inactive_file 1\ntotal_inactive_file 200")), 500, 300),
        (cgroup("4:memory:/", version_1(9223372036854771712, 400)), PHYSICAL, 1024 * MIB),
    ],
)
def test_memory_obeys_every_cgroup_above_the_process(machine, files, total, available):
    machine({"proc/meminfo": "\n".join(f"{key}: {size} kB" for key, size in MEMINFO_KB.items())} | files)
    assert (host.total_memory_bytes(), host.available_memory_bytes()) == (total, available)


def test_reserved_memory_takes_room_only_while_it_is_used():
    def resident_mib():
        return psutil.Process().memory_info().rss // MIB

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


def test_reads_and_writes_go_on_after_a_short_one(tmp_path, monkeypatch):
    write, read = host.files._write_some, host.files._read_some
    monkeypatch.setattr(host.files, "_write_some", lambda file, data, offset: write(file, data[:3], offset))
    monkeypatch.setattr(host.files, "_read_some", lambda file, view, offset: read(file, view[:3], offset))
    with (tmp_path / "file").open("w+b") as file:
        host.write_at(file.fileno(), b"0123456789", 2)
        assert (tmp_path / "file").read_bytes() == b"\0\0" + b"0123456789"
        target = bytearray(b"." * 10)
        assert (host.read_into(file.fileno(), memoryview(target), 4), target) == (8, b"23456789..")


@pytest.mark.parametrize("is_folder", [False, True])
@not_on_windows("has no flock, and ran no earlier release")
def test_a_lock_and_the_flock_of_earlier_releases_exclude_each_other(tmp_path, is_folder):
    import fcntl

    def lock():
        return host.lock_folder(tmp_path) if is_folder else host.lock_file(tmp_path / "file", 0)

    (tmp_path / "file").write_text("kept")
    theirs = os.open(tmp_path if is_folder else tmp_path / "file", os.O_RDONLY)
    with lock(), pytest.raises(BlockingIOError):
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with pytest.raises(TimeoutError), lock():
        pass
    os.close(theirs)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "kept"}


@needs_links
def test_a_link_in_the_place_of_a_locks_file_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "other")
    with pytest.raises(OSError, match="symbolic link"), host.lock_file(tmp_path / "link", 0):
        pass
    assert not (tmp_path / "other").exists()
