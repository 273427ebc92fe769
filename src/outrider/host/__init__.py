"""All that differs between operating systems: memory, cores, files, locks, processes and terminals."""

from outrider.host.cores import usable_cores
from outrider.host.files import (
    has_input,
    is_private,
    is_same_file,
    open_private,
    read_ahead,
    read_at,
    read_into,
    touch,
    write_at,
)
from outrider.host.locks import lock_file, lock_folder
from outrider.host.memory import (
    available_memory_bytes,
    map_file,
    reserve,
    return_freed_memory,
    total_memory_bytes,
    use_one_heap,
)
from outrider.host.processes import Foreground
from outrider.host.terminal import without_echo

__all__ = [
    "Foreground",
    "available_memory_bytes",
    "has_input",
    "is_private",
    "is_same_file",
    "lock_file",
    "lock_folder",
    "map_file",
    "open_private",
    "read_ahead",
    "read_at",
    "read_into",
    "reserve",
    "return_freed_memory",
    "total_memory_bytes",
    "touch",
    "usable_cores",
    "use_one_heap",
    "without_echo",
    "write_at",
]
