"""The operations of a circuit. Each docstring names the inputs; every value is [rows, width]."""

from dataclasses import dataclass
from enum import Enum, auto

from outrider.circuit.states import ConvWindow, KvCache, LatentCache, RecurrentMatrix
from outrider.circuit.weights import Weight


class MatrixOp:
    """An op whose weights are matrices, which a backend may quantise. Any other op's weights stay in f32."""


@dataclass(frozen=True)
class Hidden:
    """(): the hidden states that the caller gives to a graph."""


@dataclass(frozen=True)
class Constant:
    """(): a vector of weights, the same for every row."""

    weight: Weight


@dataclass(frozen=True)
class Embed(MatrixOp):
    """(): the table's row for each row's token."""

    table: Weight


@dataclass(frozen=True)
class Linear(MatrixOp):
    """(x)"""

    weight: Weight


@dataclass(frozen=True)
class HeadLinear(MatrixOp):
    """(x): cuts x into a part for each member of the stack, multiplies each by its member, and joins the results."""

    weight: Weight


@dataclass(frozen=True)
class Repeat:
    """(x): each column `times` times in a row."""

    times: int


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
    """The ops that work column by column, and have no settings."""

    ADD = auto()  # (a, b): a + b
    SIGMOID = auto()  # (a)
    SIGMOID_GATE = auto()  # (a, b): sigmoid(a) * b
    SILU_GATE = auto()  # (a, b): silu(a) * b
    SOFTPLUS_DECAY = auto()  # (a, b): exp(softplus(a) * b)


@dataclass(frozen=True)
class BoundedDecay:
    """(a, b): exp(floor * sigmoid(-a * b))"""

    floor: float


@dataclass(frozen=True)
class Situ:
    """(gate, up): cap(gate) * sigmoid(gate) * cap(up), where cap(x) is c * tanh(x / c), or x if c is None."""

    gate_cap: float
    up_cap: float | None


@dataclass(frozen=True)
class Mix:
    """(norm, query, any number of values): the values' sum, weighted by a softmax over them, within each row.

    The score of a value v is sum(v * norm * query) / sqrt(mean(v^2) + eps).
    """

    eps: float


@dataclass(frozen=True)
class Route:
    """(logits) or (logits, bias): the numbers of `chosen` experts, as floats, then their weights.

    A score is the sigmoid or the softmax of the logits. The experts with the highest score + bias are chosen, best
    first, and ties go to the lowest number. An expert's weight is gain * score, or if `normalised`,
    gain * score / (the sum of the chosen scores + 1e-20).
    """

    chosen: int
    sigmoid: bool
    normalised: bool
    gain: float


@dataclass(frozen=True)
class Experts(MatrixOp):
    """(x, routes): the sum, in the order of the routes, of weight * down[e](activation(gate[e](x), up[e](x))).

    With no `activation`, it is silu(gate) * up.
    """

    gate: Weight
    up: Weight
    down: Weight
    activation: Situ | None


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
class StoreLatent:
    """(latent, shared): as StoreKv."""

    cache: LatentCache


@dataclass(frozen=True)
class AttendLatent:
    """(q, shared_q, stored): as Attend, with one key and value for all heads.

    A head's score is scale * (q . latent + shared_q . shared), and its output the weighted sum of the latents.
    """

    cache: LatentCache
    scale: float


@dataclass(frozen=True)
class CausalConv:
    """(x): a depthwise convolution over positions, then SiLU."""

    taps: Weight
    window: ConvWindow


@dataclass(frozen=True)
class DeltaRule:
    """(q, k, v, decay, beta): h = decay * h;  h += k (x) beta * (v - k h);  gives q h.

    `decay` has a column for each head, or with `channel_decay` for each key channel (a row of h) of each head.
    """

    state: RecurrentMatrix


Op = (
    Hidden
    | Constant
    | Embed
    | Linear
    | HeadLinear
    | Repeat
    | Slice
    | Concat
    | RmsNorm
    | L2Norm
    | Pointwise
    | BoundedDecay
    | Situ
    | Mix
    | Route
    | Experts
    | RopeAngles
    | Rope
    | StoreKv
    | Attend
    | StoreLatent
    | AttendLatent
    | CausalConv
    | DeltaRule
)
