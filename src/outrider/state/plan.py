"""The state plan: a pure function from a circuit's declarations to the size of every pool."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from outrider.checks import whole_number
from outrider.circuit import Circuit, ConvWindow, KvCache, LatentCache, RecurrentMatrix, State
from outrider.errors import OptionError

_FLOAT_BYTES = 4


class StateDtype(Enum):
    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    Q8 = "q8"


_KV_ELEMENT_BYTES = {StateDtype.F32: 4, StateDtype.F16: 2, StateDtype.Q8: 1}
_H_ELEMENT_BYTES = {StateDtype.F32: 4, StateDtype.BF16: 2}


@dataclass(frozen=True)
class KvInputs:
    blocks: int
    block_size: int  # tokens

    def __post_init__(self) -> None:
        whole_number(0)("blocks", self.blocks)
        whole_number(1)("block_size", self.block_size)


@dataclass(frozen=True)
class VerifyInputs:
    slots: int
    max_draft_tokens: int

    def __post_init__(self) -> None:
        whole_number(0)("slots", self.slots)
        whole_number(0)("max_draft_tokens", self.max_draft_tokens)


@dataclass(frozen=True)
class StateInputs:
    """`formats` has a dtype for each key that the circuit names. A part that is None leaves its pools out."""

    formats: Mapping[str, StateDtype]
    slots: int
    verify: VerifyInputs | None = None
    kv: KvInputs | None = None
    draft_kv: KvInputs | None = None

    def __post_init__(self) -> None:
        whole_number(0)("slots", self.slots)


@dataclass(frozen=True)
class PlanItem:
    name: str
    bytes: int
    detail: str


@dataclass(frozen=True)
class Pool(PlanItem):
    """`count` equal entries (blocks or slots). An entry holds all layers, so it is copied or freed in one piece."""

    count: int
    entry_bytes: int
    parts: Mapping[str, range] = field(repr=False)  # each state's bytes within an entry, by its name


@dataclass(frozen=True)
class StatePlan:
    items: tuple[Pool, ...]

    @property
    def total_bytes(self) -> int:
        return sum(item.bytes for item in self.items)


def plan_state(circuit: Circuit, inputs: StateInputs) -> StatePlan:
    """Reads no weights. A pool that the model has no use for is left out."""
    states = circuit.forward.states
    matrices = [state for state in states if isinstance(state, RecurrentMatrix)]
    windows = [state for state in states if isinstance(state, ConvWindow)]
    h_bytes = {
        h.name: h.heads * h.key_dim * h.value_dim * _H_ELEMENT_BYTES[_dtype(h, inputs, _H_ELEMENT_BYTES)]
        for h in matrices
    }
    window_bytes = {window.name: (window.taps - 1) * window.channels * _FLOAT_BYTES for window in windows}
    pools = [
        _kv_pool("kv", states, inputs, inputs.kv),
        _pool("recurrent", inputs.slots, "slot", h_bytes),
        _pool("conv", inputs.slots, "slot", window_bytes),
    ]
    if inputs.verify:
        rows = inputs.verify.max_draft_tokens + 1
        # A logged row is a head's key, correction and decay, or a convolution's input.
        row_floats = {h.name: h.heads * (h.key_dim + h.value_dim + h.decays_per_head) for h in matrices}
        row_floats |= {window.name: window.channels for window in windows}
        log_bytes = {name: rows * floats * _FLOAT_BYTES for name, floats in row_floats.items()}
        pools.append(_pool("verify", inputs.verify.slots, "slot", log_bytes))
        if circuit.draft:
            # One verify's rows, and the row before them.
            hidden_bytes = {"hidden": (rows + 1) * circuit.width * _FLOAT_BYTES}
            pools.append(_pool("verify_hidden", inputs.verify.slots, "slot", hidden_bytes))
    if circuit.draft:
        pools.append(_kv_pool("draft_kv", circuit.draft.states, inputs, inputs.draft_kv))
    return StatePlan(tuple(pool for pool in pools if pool))


def _kv_pool(name: str, states: tuple[State, ...], inputs: StateInputs, kv: KvInputs | None) -> Pool | None:
    token_bytes = {}
    for cache in states:
        if isinstance(cache, KvCache | LatentCache):
            dtype = _dtype(cache, inputs, _KV_ELEMENT_BYTES)
            scale_bytes = _FLOAT_BYTES if dtype is StateDtype.Q8 else 0  # per token and head, so it never spans tokens
            if isinstance(cache, KvCache):
                values, scales = 2 * cache.heads * cache.head_dim, 2 * cache.heads
            else:
                values, scales = cache.latent_dim + cache.shared_dim, 2
            token_bytes[cache.name] = values * _KV_ELEMENT_BYTES[dtype] + scales * scale_bytes
    if kv is None:
        return None
    block_bytes = {layer: size * kv.block_size for layer, size in token_bytes.items()}
    return _pool(name, kv.blocks, "block", block_bytes, f" of {kv.block_size} tokens")


def _pool(name: str, count: int, unit: str, sizes: Mapping[str, int], note: str = "") -> Pool | None:
    parts, end = {}, 0
    for state, size in sizes.items():
        parts[state] = range(end, end + size)
        end += size + -size % _FLOAT_BYTES
    detail = f"{count:,} {unit}{'' if count == 1 else 's'}{note}"
    return Pool(name, count * end, detail, count, end, parts) if parts else None


def _dtype(
    state: KvCache | LatentCache | RecurrentMatrix, inputs: StateInputs, allowed: Mapping[StateDtype, int]
) -> StateDtype:
    if state.storage not in inputs.formats:
        raise OptionError(f"formats has no dtype for {state.storage!r}, which this model needs.")
    dtype = inputs.formats[state.storage]
    if not isinstance(dtype, StateDtype) or dtype not in allowed:
        raise OptionError(f"{state.storage} must be one of {', '.join(map(str, allowed))}, not {dtype}.")
    return dtype
