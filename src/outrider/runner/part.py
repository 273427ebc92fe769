"""The state that one graph keeps, as the prefix cache sees it: the target's, or a drafter's."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.backends.native import BLOCK_TOKENS
from outrider.backends.native.pages import kv_views, recurrent_panels
from outrider.circuit import ConvWindow, KvCache, LatentCache, RecurrentMatrix
from outrider.errors import BlobError
from outrider.runner.fingerprint import fingerprint
from outrider.runner.runner import Runner
from outrider.state import GdnState, GqaKv, KdaState, LayerCache, MlaKv
from outrider.state.frames import Bytes

Memory = NDArray[np.uint8]
_MISFIT = "The blob's layers do not have this model's shapes and formats."


class Part:
    """Its sections are a blob for each attention layer, or for a snapshot, one for each recurrent layer.

    With `target`, this is the state of that model's MTP head, whose snapshot is the hidden state that it reads next.
    """

    def __init__(self, runner: Runner, target: "Part | None" = None) -> None:
        circuit, pools = runner.plan.circuit, runner.pools
        self._runner, self._target = runner, target
        self._graph = circuit.draft if target and circuit.draft else circuit.forward
        self._formats = runner.plan.layout.workload.formats
        self.blocks: Memory | None = pools.get("draft_kv" if target else "kv")
        self.slots: list[Memory] = []  # [slots, bytes] of each pool that a snapshot copies, in its order
        if not target:
            self.slots = [pools[name] for name in ("recurrent", "conv") if name in pools]
        elif target.slots:
            self.slots = [pools["verify_hidden"][:, : 4 * circuit.width]]
        self.snapshot_bytes = sum(pool.shape[1] for pool in self.slots)
        self._caches = [state for state in self._graph.states if isinstance(state, KvCache | LatentCache)]

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self._runner, self._graph, self._target.fingerprint if self._target else b"")

    @property
    def num_kv_sections(self) -> int:
        return len(self._caches)

    def read_kv(self, blocks: Sequence[int], num_tokens: int) -> list[bytes]:
        return [
            _kind(cache)(
                *(view.reshape(-1, *view.shape[2:])[:num_tokens] for view in self._copy(cache, blocks)[1])
            ).to_bytes()
            for cache in self._caches
        ]

    def write_kv(self, blocks: Sequence[int], num_tokens: int, sections: Sequence[Bytes]) -> None:
        if len(sections) != len(self._caches):
            raise BlobError(_MISFIT)
        for cache, section in zip(self._caches, sections, strict=True):
            arrays, (memory, views) = _arrays(_kind(cache), section), self._copy(cache, blocks)
            if [(a.dtype, a.shape) for a in arrays] != [(view.dtype, (num_tokens, *view.shape[2:])) for view in views]:
                raise BlobError(_MISFIT)
            for view, array in zip(views, arrays, strict=True):
                for page, first in zip(view, range(0, num_tokens, BLOCK_TOKENS), strict=False):
                    rows = array[first : first + BLOCK_TOKENS]
                    page[: len(rows)] = rows
            if num_tokens:
                self._runner.state.kept[cache.name][list(blocks)] = memory

    def snapshot_to_sections(self, snapshot: Memory) -> list[bytes]:
        if self._target:
            return [snapshot.tobytes()] if self.slots else []
        return [
            kind(np.hstack(windows), np.concatenate([panel for _, panel in panels], axis=2)).to_bytes()
            for kind, windows, panels in self._recurrent_layers(snapshot)
        ]

    def snapshot_from_sections(self, sections: Sequence[Bytes]) -> Memory:
        if self._target:
            if [len(section) for section in sections] != [pool.shape[1] for pool in self.slots]:
                raise BlobError(_MISFIT)
            return np.frombuffer(b"".join(sections), np.uint8)
        snapshot = np.empty(self.snapshot_bytes, np.uint8)
        layers = list(self._recurrent_layers(snapshot))
        if len(sections) != len(layers):
            raise BlobError(_MISFIT)
        for (kind, windows, panels), section in zip(layers, sections, strict=True):
            conv, h = _arrays(kind, section)
            ends, (columns, last) = np.cumsum([window.shape[1] for window in windows]), panels[-1]
            wanted = windows[0].dtype, (len(windows[0]), ends[-1]), last.dtype, (*last.shape[:2], columns.stop)
            if (conv.dtype, conv.shape, h.dtype, h.shape) != wanted:
                raise BlobError(_MISFIT)
            for window, values in zip(windows, np.hsplit(conv, ends[:-1]), strict=True):
                window[...] = values
            for columns, panel in panels:
                panel[...] = h[..., columns]
        return snapshot

    def _copy(self, cache: KvCache | LatentCache, blocks: Sequence[int]) -> tuple[Memory, list[NDArray[Any]]]:
        """One layer's share of these blocks, on the host, and its arrays."""
        memory = np.asarray(self._runner.state.kept[cache.name][list(blocks)])
        return memory, kv_views(memory, cache, self._formats[cache.storage])

    def _recurrent_layers(
        self, snapshot: Memory
    ) -> Iterator[tuple[Any, list[NDArray[Any]], list[tuple[slice, NDArray[Any]]]]]:
        """Each layer's kind, with views of its convolution windows, and of its matrix's panels."""
        memory: dict[str, Memory] = {}
        for pool in self._runner.plan.state.items:
            if pool.name in ("recurrent", "conv"):
                memory |= {name: snapshot[part.start : part.stop] for name, part in pool.parts.items()}
                snapshot = snapshot[pool.entry_bytes :]
        windows = []
        for state in self._graph.states:
            if isinstance(state, ConvWindow):
                windows.append(memory[state.name].view(np.float32).reshape(-1, state.channels))
            elif isinstance(state, RecurrentMatrix):
                yield (
                    _kind(state),
                    windows,
                    list(recurrent_panels(memory[state.name], state, self._formats[state.storage])),
                )
                windows = []


def _kind(state: KvCache | LatentCache | RecurrentMatrix) -> Any:
    if isinstance(state, RecurrentMatrix):
        return KdaState if state.channel_decay else GdnState
    return MlaKv if isinstance(state, LatentCache) else GqaKv


def _arrays(kind: type[LayerCache], section: Bytes) -> list[NDArray[Any]]:
    return [array for array in kind.from_bytes(section)._arrays if array is not None]
