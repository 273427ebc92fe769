"""The operations of a circuit. Each docstring names the inputs; every value is [rows, width]."""

from dataclasses import dataclass
from enum import Enum, auto

from outrider.circuit.states import ConvWindow, KvCache, RecurrentMatrix
from outrider.circuit.weights import Weight


@dataclass(frozen=True)
class Hidden:
    """(): the hidden states that the caller gives to an entry point."""


@dataclass(frozen=True)
class Constant:
    """(): a vector of weights, the same for every row."""

    weight: Weight


@dataclass(frozen=True)
class Embed:
    """(): the table's row for each row's token."""

    table: Weight


@dataclass(frozen=True)
class Linear:
    """(x)"""

    weight: Weight


@dataclass(frozen=True)
class Slice:
    """(x): its columns from `start` on."""

    start: int


@dataclass(frozen=True)
class Concat:
    """(any number of values): side by side."""


@dataclass(frozen=True)
class RmsNorm:
    """(x, weight): over each group of columns as wide as the weight."""

    eps: float


@dataclass(frozen=True)
class L2Norm:
    """(x): gain * x / sqrt(sum(x^2) + eps), over each group of columns."""

    group: int
    eps: float
    gain: float


class Pointwise(Enum):
    ADD = auto()  # (a, b): a + b
    SIGMOID = auto()  # (a)
    SIGMOID_GATE = auto()  # (a, b): sigmoid(a) * b
    SILU_GATE = auto()  # (a, b): silu(a) * b
    SOFTPLUS_DECAY = auto()  # (a, b): exp(softplus(a) * b)


@dataclass(frozen=True)
class RopeAngles:
    """(): gain * [cos | sin] of each row's position times the frequencies."""

    frequencies: tuple[float, ...]
    gain: float


@dataclass(frozen=True)
class Rope:
    """(x, angles): turns the first dimensions of each head, pairing their first half with their second."""

    head_dim: int


@dataclass(frozen=True)
class StoreKv:
    """(k, v): writes them to the cache. Its value has no columns, and only orders what reads the cache."""

    cache: KvCache


@dataclass(frozen=True)
class Attend:
    """(q, stored): causal attention over the cache, this step's rows included."""

    cache: KvCache
    scale: float
    first_position: int  # the cache has no rows before it


@dataclass(frozen=True)
class CausalConv:
    """(x): a depthwise convolution over positions, then SiLU."""

    taps: Weight
    window: ConvWindow


@dataclass(frozen=True)
class DeltaRule:
    """(q, k, v, decay, beta): h = decay * h;  h += k (x) beta * (v - k h);  gives q h."""

    state: RecurrentMatrix


Op = (
    Hidden
    | Constant
    | Embed
    | Linear
    | Slice
    | Concat
    | RmsNorm
    | L2Norm
    | Pointwise
    | RopeAngles
    | Rope
    | StoreKv
    | Attend
    | CausalConv
    | DeltaRule
)
