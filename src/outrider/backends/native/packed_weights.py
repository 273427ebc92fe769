"""Brings a layout's weights into memory: from the weight cache if it can, and else by packing them there."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import xxhash

from outrider import backends, checkpoints, circuit, host
from outrider.backends import Arithmetic, Bytes, DiskUse
from outrider.backends.native import _native
from outrider.backends.native.cache_entry import Bounds, Entry, entry_bytes
from outrider.backends.native.device import bits_of
from outrider.backends.native.layout import NativeLayout
from outrider.backends.native.loading import Packer, part_bounds
from outrider.backends.native.mapped_weights import MappedWeights
from outrider.backends.native.pipeline import MOST_WORKERS, run_in_order
from outrider.backends.native.weight_cache import FOLDER_VARIABLE, Packing, WeightCache
from outrider.checkpoints import TensorStore
from outrider.circuit import Weight
from outrider.errors import OptionError


def _packing_version() -> str:
    """A digest of all the code between a file and its packed bytes: unlike a number, no one can forget to raise it."""
    folders = [Path(package.__file__).parent for package in (backends, checkpoints, circuit) if package.__file__]
    digest = xxhash.xxh3_128(np.__version__.encode())
    for path in [Path(_native.__file__), *sorted(path for folder in folders for path in folder.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


_PACKING_VERSION = _packing_version()  # at import, as an upgrade may replace the files under a running process


@dataclass(frozen=True)
class PackedWeights:
    """Each weight's packed bytes, and the cache's entry that they come from, if any."""

    data: Mapping[Weight, Bytes]
    entry: Entry | None = None
    mapped: MappedWeights | None = None
    digests: Mapping[int, bytes] = field(default_factory=dict)  # with no entry: as `Packing` has them

    def digest(self, weight: Weight) -> bytes:
        if self.entry:
            return self.entry.digest(self._indices[weight])
        return self.digests.get(self._indices[weight]) or xxhash.xxh3_128_digest(self.data[weight].data)

    @cached_property
    def _indices(self) -> dict[Weight, int]:
        return {weight: index for index, weight in enumerate(self.data)}


def plan_disk(layout: NativeLayout) -> DiskUse | None:
    """The entry that loading would make or use, as the environment now stands."""
    cache, size_bytes = WeightCache.from_environment(), entry_bytes(_bounds(layout))
    is_needed = bool(layout.workload.mapped)
    return DiskUse(cache.folder, size_bytes) if cache and cache.takes(size_bytes, is_needed=is_needed) else None


@host.spreading_files()
def load_weights(
    cache: WeightCache | None,
    layout: NativeLayout,
    store: TensorStore,
    device: _native.Device,
    threads: int,
    on_loaded: Callable[[int], None],
) -> PackedWeights:
    """A fault of the cache costs one warning, unless weights are to be mapped from it."""
    arithmetic: Arithmetic = "universal" if device.is_universal else "native"
    columns = [weight.columns for weight in layout.weights if weight.columns]
    isa = bits_of(device.isa)
    key = repr((_PACKING_VERSION, isa, arithmetic, store.identity(), layout.weights, *columns)).encode()
    packer, has_mapped = Packer(store, layout.weights, threads, arithmetic), bool(layout.workload.mapped)
    workers, digests = min(threads, MOST_WORKERS), packer.source_digests
    on_reached = _as_offsets(on_loaded)
    packing = Packing(key, _bounds(layout), packer.parts, workers, on_reached, has_mapped, digests, store.origin())
    if cache and cache.takes(entry_bytes(packing.weights), is_needed=has_mapped):
        try:
            return cache.fetch(packing, partial(_use_in_part if has_mapped else _use_whole, layout, packing))
        except OSError as error:
            problem = f"Cannot cache the packed weights in {cache.folder}: {error.strerror}."
        if has_mapped:
            raise OptionError(
                f"{problem} The model does not fit in memory without that. Set {FOLDER_VARIABLE} to another folder."
            )
        logging.getLogger(__name__).warning("%s Set %s to another folder, or to off.", problem, FOLDER_VARIABLE)
    return _pack_into_memory(layout, packing)


def _use_whole(layout: NativeLayout, packing: Packing, entry: Entry) -> PackedWeights:
    _run_checks(packing, (partial(entry.check, index) for index in range(len(packing.weights))))
    return PackedWeights(_split(layout, host.map_file(entry.descriptor, layout.weights_bytes)), entry)


def _use_in_part(layout: NativeLayout, packing: Packing, entry: Entry) -> PackedWeights:
    """The resident weights are copied out of the file. As its pages, they would be dropped for the mapped ones."""
    indices = {weight: index for index, weight in enumerate(layout.weights) if weight in layout.workload.mapped}
    spare = host.reserve(layout.weights_bytes - sum(map(layout.weight_size_bytes, indices)))
    data, checks = {}, []
    for index, weight in enumerate(layout.weights):
        if weight in indices:
            checks.append(partial(entry.check, index, [len(packing.weights[index]) - 2]))  # only its tail
        else:
            data[weight], spare = np.split(spare, [layout.weight_size_bytes(weight)])
            checks.append(partial(entry.check, index, into=data[weight]))
    _run_checks(packing, checks)
    mapped = MappedWeights(entry, indices)  # only now, as a mapping may keep a damaged file from being deleted
    data = {weight: mapped.data(weight) if weight in mapped else data[weight] for weight in layout.weights}
    return PackedWeights(data, entry, mapped)


def _run_checks(packing: Packing, checks: Iterable[Callable[[], None]]) -> None:
    """There is one for each weight."""
    with closing(run_in_order(checks, packing.workers)) as checked:
        for bounds, _ in zip(packing.weights, checked, strict=True):
            packing.on_reached(bounds[-1])


def _pack_into_memory(layout: NativeLayout, packing: Packing) -> PackedWeights:
    memory, end = host.reserve(layout.weights_bytes), 0
    with closing(packing.parts(0)) as parts:
        for part in parts:
            memory[end : end + len(part)] = part
            end += len(part)
            packing.on_reached(end)
    return PackedWeights(_split(layout, memory), digests=packing.digests)


def _split(layout: NativeLayout, memory: Bytes) -> dict[Weight, Bytes]:
    return {weight: memory[place.data.start : place.end] for weight, place in layout.weights.items()}


def _bounds(layout: NativeLayout) -> list[Bounds]:
    return [part_bounds(weight, place) for weight, place in layout.weights.items()]


def _as_offsets(on_loaded: Callable[[int], None]) -> Callable[[int], None]:
    """Turns offsets into counts of new bytes. A pass over bytes that were reported adds none."""
    furthest = 0

    def on_reached(offset: int) -> None:
        nonlocal furthest
        if offset > furthest:
            on_loaded(offset - furthest)
            furthest = offset

    return on_reached
