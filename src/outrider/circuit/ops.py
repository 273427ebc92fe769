"""The operations of a circuit. Each docstring names the inputs; every value is [rows, width]."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from outrider.circuit.states import ConvWindow, IndexKeys, KvCache, KvRing, LatentCache, RecurrentMatrix
from outrider.circuit.weights import Weight

T = TypeVar("T")


class MatrixOp:
    """An op whose weights are matrices, which a backend may quantise. Any other op's weights stay in f32."""


@dataclass(frozen=True)
class Hidden:
    """(): the hidden states that the caller gives to a graph."""


@dataclass(frozen=True)
class Given(Hidden):
    """(): one of an encoder's inputs, which the caller gives by name."""

    name: str


@dataclass(frozen=True)
class Constant:
    """(): a vector of weights, the same for every row."""

    weight: Weight


@dataclass(frozen=True)
class Embed(MatrixOp):
    """(): the table's row for each row's token. In a graph's first, a row's own embedding takes its place."""

    table: Weight


@dataclass(frozen=True)
class LookUp:
    """(index): the row of a small table that each row's one column names."""

    table: Weight


@dataclass(frozen=True)
class Token:
    """(): each row's token less `origin`, in one column."""

    origin: int


@dataclass(frozen=True)
class NgramEmbed(MatrixOp):
    """(earlier): a row of the table for each head, side by side, by a hash of the row's token and those before it.

    `earlier` has those tokens, the nearest first, less `end_token`, which also stands for all that precede it. The
    first heads hash two tokens, the next as many hash three, and so on. A hash is the XOR of each token times its
    multiplier, modulo the head's size. The heads' rows lie end to end.
    """

    table: Weight
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    end_token: int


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
class ScaleGroups:
    """(x, factors): cuts x into a group of columns for each factor, and multiplies it by that."""


@dataclass(frozen=True)
class SumGroups:
    """(x): the sum of each group of columns."""

    group: int


@dataclass(frozen=True)
class Slice:
    """(x): its columns from `start` on."""

    start: int


@dataclass(frozen=True)
class Concat:
    """(any number of values): side by side."""


@dataclass(frozen=True)
class RmsNorm:
    """(x, weight): over each group of columns, which by default is as wide as the weight."""

    eps: float
    group: int | None = None  # if given, the weight is as wide as x


@dataclass(frozen=True)
class LayerNorm:
    """(x, weight) or (x, weight, bias): (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias"""

    eps: float


@dataclass(frozen=True)
class L2Norm:
    """(x): gain * x / sqrt(sum(x^2) + eps), over each group of columns."""

    group: int
    eps: float
    gain: float


@dataclass(frozen=True)
class L2Clip:
    """(x): x * min(1, threshold / (sqrt(sum(x^2)) + eps)), over each group of columns."""

    group: int
    eps: float
    threshold: float


class Pointwise(Enum):
    """The ops that work column by column, and have no settings."""

    ADD = auto()  # (a, b): a + b
    SIGMOID = auto()  # (a)
    SIGMOID_GATE = auto()  # (a, b): sigmoid(a) * b
    SILU_GATE = auto()  # (a, b): silu(a) * b
    SOFTPLUS_DECAY = auto()  # (a, b): exp(softplus(a) * b)
    DECAY = auto()  # (a, b): exp(a * b)
    MULTIPLY = auto()  # (a, b): a * b
    SILU = auto()  # (a)


@dataclass(frozen=True)
class Affine:
    """(x): gain * x + offset"""

    gain: float
    offset: float


@dataclass(frozen=True)
class SoftCap:
    """(x): cap * tanh(x / cap)"""

    cap: float


@dataclass(frozen=True)
class Softplus:
    """(x): log(1 + exp(x)), clamped to the limits."""

    least: float
    most: float


@dataclass(frozen=True)
class SignedSqrt:
    """(x): sign(x) * sqrt(max(|x|, floor))"""

    floor: float


@dataclass(frozen=True)
class Relu2:
    """(x): max(x, 0)^2"""


@dataclass(frozen=True)
class PlainGelu:
    """(x): gelu(x), by the error function if `exact`, and else in the tanh form."""

    exact: bool


@dataclass(frozen=True)
class Clamp:
    """(x, low, high): x, kept between the bounds, which have one column each."""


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
class Gelu:
    """(gate, up): gelu(gate) * up, with the tanh form of GELU."""


@dataclass(frozen=True)
class ClampedSwiglu:
    """(gate, up): gate * sigmoid(alpha * gate) * (up + 1), once gate is at most `limit`, and up within ± that."""

    alpha: float
    limit: float


Activation = Situ | Gelu | ClampedSwiglu | None  # of a gated MLP. None is silu(gate) * up


@dataclass(frozen=True)
class Blend:
    """(query, any number of values): the values' sum, weighted by a softmax of scale * (value . query)."""

    scale: float


@dataclass(frozen=True)
class Mix:
    """(norm, query, any number of values): the values' sum, weighted by a softmax over them, within each row.

    The score of a value v is sum(v * norm * query) / sqrt(mean(v^2) + eps).
    """

    eps: float


@dataclass(frozen=True)
class Route:
    """(logits, perhaps a bias, perhaps scales): the numbers of `chosen` experts, as floats, then their weights.

    A score is the sigmoid or the softmax of the logits. The experts with the highest score + bias are chosen, best
    first, and ties go to the lowest number. An expert's weight is gain * score, or if `normalised`,
    gain * score / (the sum of the chosen scores + eps), and then times its scale.

    With `groups` of consecutive experts, only the `chosen_groups` count whose best two have the highest sum.
    """

    chosen: int
    sigmoid: bool
    normalised: bool
    gain: float
    groups: int = 1
    chosen_groups: int = 1
    eps: float = 1e-20
    is_scaled: bool = False  # its last input has a scale for each expert


@dataclass(frozen=True)
class Experts(MatrixOp):
    """(x, routes): the sum, in the order of the routes, of weight * down[e](activation(gate[e](x), up[e](x))).

    With no gate, the activation is `Relu2`. Two more inputs may hold a row of biases for each expert: gate's and up's
    in turns, and down's.
    """

    gate: Weight | None
    up: Weight
    down: Weight
    activation: Activation | Relu2

    @property
    def stacks(self) -> tuple[Weight, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)


@dataclass(frozen=True)
class PositionGain:
    """(): 1 + beta * log(n). If `stepped`, n is 1 + position // period; else max(1, (position + 1) / period)."""

    beta: float
    period: int
    stepped: bool


@dataclass(frozen=True)
class RopeAngles:
    """(): gain * [cos | sin] of each row's position, plus `shift`, times the frequencies.

    A row may have three positions. `axes` says which of them each frequency takes; by default, the first.
    """

    frequencies: tuple[float, ...]
    gain: float
    shift: int = 0
    axes: tuple[int, ...] = field(default=(), repr=False)  # it changes no text's state, so fingerprints leave it out


@dataclass(frozen=True)
class Angles:
    """(positions): [cos | sin] of each frequency times the column of `positions` that its axis names."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Rope:
    """(x, angles): turns the first dimensions of each head, pairing their first half with their second."""

    head_dim: int


@dataclass(frozen=True)
class StoreKv:
    """(k, v): writes them to the cache. Its value has no columns, and only orders what reads the cache."""

    cache: KvCache | KvRing
    window: int | None = None  # a query sees only so many keys, its own the last


@dataclass(frozen=True)
class ReadKv:
    """(): stands for the `StoreKv` of another graph, which has already run over these rows' positions."""

    cache: KvCache | KvRing
    window: int | None = None


@dataclass(frozen=True)
class ChooseKeys:
    """(q, k): stores k, and gives the numbers of the best whole groups of positions so far, in ascending order.

    A group's score is the sum over q's heads of max(q . k, 0), with the k of its last position. Ties go to the lowest
    number. While there are fewer groups than columns, the other columns mean nothing.
    """

    keys: IndexKeys
    group: int


@dataclass(frozen=True)
class Attend:
    """(q, stored, and the extras that are set, in order): causal attention over the cache, this step's rows included.

    `sinks` has each head's score for one more key, whose value is zero. With `distances`, a table [rank, extent], a
    score gains relative[head] . distances[:, how far back the key lies], within the extent. With `chosen`, from
    `ChooseKeys`, a query sees only those groups and the unfinished one.
    """

    cache: KvCache | KvRing
    scale: float
    first_position: int  # the cache has no rows before it
    window: int | None = None  # as its `StoreKv` has it
    has_sinks: bool = False  # extra: sinks
    distances: Weight | None = None  # extra: relative
    chosen_group: int | None = None  # extra: chosen
    # If so, a query in one of its chunk's `bidirectional` ranges sees the later keys there too. No text has any.
    is_bidirectional: bool = field(default=False, repr=False)

    def extras(self, inputs: Sequence[T]) -> tuple[T | None, T | None, T | None]:
        """Its sinks, relative and chosen, from all its inputs."""
        rest = iter(inputs[2:])
        sinks, relative, chosen = (
            next(rest) if on else None for on in (self.has_sinks, self.distances, self.chosen_group)
        )
        return sinks, relative, chosen


@dataclass(frozen=True)
class ItemAttention:
    """(q, k, v): attention among the rows of one item, with no cache. Consecutive query heads share a KV head."""

    head_dim: int
    scale: float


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
    first_position: int = 0


@dataclass(frozen=True)
class CausalConv:
    """(x) or (x, bias): a depthwise convolution over positions, then SiLU if that is set."""

    taps: Weight
    window: ConvWindow
    silu: bool = True
    dilation: int = 1


@dataclass(frozen=True)
class Earlier:
    """(x): its row of one position back, then of two, and so on, side by side. Before the start, they are zeros."""

    window: ConvWindow


@dataclass(frozen=True)
class DeltaRule:
    """(q, k, v, decay, beta): h = decay * h;  h += k (x) beta * (v - k h);  gives q h.

    `decay` has a column for each head, or with `channel_decay` for each key channel (a row of h) of each head.
    """

    state: RecurrentMatrix


@dataclass(frozen=True)
class Scan:
    """(q, k, v, decay, beta, skip): Mamba-2's h = decay * h + k (x) beta * v;  gives q h + skip * v.

    The last three have a column for each head.
    """

    state: RecurrentMatrix


Op = (
    Hidden
    | Constant
    | Embed
    | LookUp
    | Token
    | NgramEmbed
    | Linear
    | HeadLinear
    | Repeat
    | ScaleGroups
    | SumGroups
    | Slice
    | Concat
    | RmsNorm
    | LayerNorm
    | L2Norm
    | L2Clip
    | Pointwise
    | Affine
    | SoftCap
    | Softplus
    | SignedSqrt
    | Relu2
    | PlainGelu
    | Clamp
    | BoundedDecay
    | Situ
    | Gelu
    | ClampedSwiglu
    | Blend
    | Mix
    | Route
    | Experts
    | PositionGain
    | RopeAngles
    | Angles
    | Rope
    | StoreKv
    | ReadKv
    | ChooseKeys
    | Attend
    | ItemAttention
    | StoreLatent
    | AttendLatent
    | CausalConv
    | Earlier
    | DeltaRule
    | Scan
)
StateWriter = StoreKv | StoreLatent | ChooseKeys | CausalConv | Earlier | DeltaRule | Scan
