"""All that differs between operating systems: memory, cores, files, locks, processes and terminals.

A module has one subject, for all systems. What only one system has is in the module or package of its name.
"""

from outrider.host.cores import describe_processor, usable_cores
from outrider.host.exits import describe_exit
from outrider.host.files import (
    changed_at,
    delete_unless_in_use,
    is_in_use,
    is_private,
    is_same_file,
    open_private,
    read_ahead,
    read_at,
    read_into,
    replace_file,
    set_size,
    with_room,
    write_at,
)
from outrider.host.locks import lock_file, lock_folder
from outrider.host.macos import allow_many_files
from outrider.host.memory import (
    available_memory_bytes,
    map_file,
    reserve,
    return_freed_memory,
    total_memory_bytes,
    use_one_heap,
)
from outrider.host.network import SERVER_LOOP, allow_restart
from outrider.host.numa import spread_threads, spreading_files
from outrider.host.processes import IS_POSIX, STOP_SIGNALS, Foreground, as_typed, command_line, find_program
from outrider.host.terminal import has_input, has_reader_gone, is_terminal, prepare_output, without_echo
from outrider.host.topology import CoreKind, Processor
from outrider.host.waiting import call_interruptibly, wait_for_item, wait_for_result, wait_until_set

__all__ = [
    "IS_POSIX",
    "SERVER_LOOP",
    "STOP_SIGNALS",
    "CoreKind",
    "Foreground",
    "Processor",
    "allow_many_files",
    "allow_restart",
    "as_typed",
    "available_memory_bytes",
    "call_interruptibly",
    "changed_at",
    "command_line",
    "delete_unless_in_use",
    "describe_exit",
    "describe_processor",
    "find_program",
    "has_input",
    "has_reader_gone",
    "is_in_use",
    "is_private",
    "is_same_file",
    "is_terminal",
    "lock_file",
    "lock_folder",
    "map_file",
    "open_private",
    "prepare_output",
    "read_ahead",
    "read_at",
    "read_into",
    "replace_file",
    "reserve",
    "return_freed_memory",
    "set_size",
    "spread_threads",
    "spreading_files",
    "total_memory_bytes",
    "usable_cores",
    "use_one_heap",
    "wait_for_item",
    "wait_for_result",
    "wait_until_set",
    "with_room",
    "without_echo",
    "write_at",
]
