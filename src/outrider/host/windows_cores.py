"""The kinds of cores and the NUMA nodes that Windows reports."""

import ctypes
import platform
import struct
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress

import psutil

from outrider.host.topology import Core, CoreKind, Processor, sort_into_kinds

_CORE, _NODE, _CACHE, _ALL = 0, 1, 2, 0xFFFF  # LOGICAL_PROCESSOR_RELATIONSHIP
_GROUP_CPUS = 64
_HEADER, _GROUP_AFFINITY = struct.Struct("<II"), struct.Struct("<QH6x")

if sys.platform == "win32":
    import winreg

    def describe_processor() -> Processor:
        ask, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_ulong(0)
        ask(_ALL, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        is_answered = ask(_ALL, records, ctypes.byref(size))
        return read_records(_name(), records.raw if is_answered else b"", psutil.Process().cpu_affinity())

    def _name() -> str:
        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return platform.machine()


def read_records(name: str, records: bytes, affinity: Collection[int]) -> Processor:
    """Reads a run of SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX."""
    cores, nodes, with_l3 = [], [], 0
    for relation, body in _split(records):
        if relation == _CORE:
            cores.append((_cpus(body, 22), body[1]))  # with its efficiency class, which is highest for the fastest
        elif relation == _NODE:
            nodes.append(_cpus(body, 22))
        elif relation == _CACHE and body[0] == 3:
            with_l3 |= _cpus(body, 30)
    # A process's mask speaks of one group of processors, and from Windows 11 on its threads run in all.
    if affinity and not any(cpus >> _GROUP_CPUS for cpus, _ in cores):
        allowed = sum(1 << cpu for cpu in affinity)
        cores = [(cpus, rank) for cpus, rank in cores if cpus & allowed]
    if not cores:
        return Processor(name, (CoreKind("", psutil.cpu_count(logical=False) or 1),))
    best = max(rank for _, rank in cores)
    kinds = sort_into_kinds([Core(rank < best, bool(cpus & with_l3)) for cpus, rank in cores])
    return Processor(name, kinds, max(1, sum(any(node & cpus for cpus, _ in cores) for node in nodes)))


def _split(records: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start + _HEADER.size <= len(records):
        relation, size_bytes = _HEADER.unpack_from(records, start)
        if size_bytes <= _HEADER.size:
            return
        yield relation, records[start + _HEADER.size : start + size_bytes]
        start += size_bytes


def _cpus(body: bytes, offset: int) -> int:
    """A mask over all groups, from a count and as many GROUP_AFFINITY. Before Windows 11, the count may be 0 for 1."""
    count, start = int.from_bytes(body[offset : offset + 2], "little") or 1, offset + 2
    masks = _GROUP_AFFINITY.iter_unpack(body[start : start + count * _GROUP_AFFINITY.size])
    return sum(mask << group * _GROUP_CPUS for mask, group in masks)
