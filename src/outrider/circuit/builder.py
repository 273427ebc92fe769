"""The vocabulary that a family's file is written in."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf

from outrider.circuit import ops
from outrider.circuit.graph import Graph, Value
from outrider.circuit.states import ConvWindow, IndexKeys, KvCache, KvRing, LatentCache, RecurrentMatrix
from outrider.circuit.weights import Role, Transform, Weight, Weights


class CircuitBuilder:
    """Collects a model's ops. Each method adds one or a few, and returns their `Value`."""

    def __init__(self) -> None:
        self._values: list[Value] = []
        self._layer_inputs: list[Value] = []

    def graph(self, output: Value, also: Sequence[Value] = ()) -> Graph:
        """A graph with all that `output` and `also` depend on, and nothing else."""
        graph = Graph.leading_to(output, self._values, also)
        kept = set(graph.values)
        return replace(graph, layer_inputs=tuple(x for x in self._layer_inputs if x in kept))

    def begin_layer(self, x: Value) -> None:
        """Marks the residual stream as it enters the next layer, for drafters that read it."""
        self._layer_inputs.append(x)

    def hidden(self, width: int) -> Value:
        return self._add(ops.Hidden(), width=width)

    def given(self, name: str, width: int) -> Value:
        return self._add(ops.Given(name), width=width)

    def constant(self, weight: Weight) -> Value:
        return self._add(ops.Constant(weight), width=weight.size)

    def embed(self, table: Weight) -> Value:
        return self._add(ops.Embed(table), width=table.shape[1])

    def look_up(self, table: Weight, index: Value) -> Value:
        return self._add(ops.LookUp(table), index, width=table.shape[1])

    def ngram_embed(
        self, table: Weight, multipliers: Sequence[int], sizes: Sequence[int], end_token: int, *, layer: Weights
    ) -> Value:
        """`multipliers` has one for each token of the longest n-gram, and `sizes` the rows of each head."""
        op = ops.NgramEmbed(replace(table, role=Role.VOCABULARY), tuple(multipliers), tuple(sizes), end_token)
        # Counted from the end token, the zeros before a sequence's start are end tokens.
        earlier = self._earlier(self._add(ops.Token(end_token), width=1), len(multipliers) - 1, layer)
        return self._add(op, earlier, width=len(sizes) * table.shape[1])

    def project(self, x: Value, weight: Weight) -> Value:
        return self._add(ops.Linear(weight), x, width=weight.num_rows)

    def linear(
        self, x: Value, w: Weights, outputs: int, *, bias: bool = False, rows: tuple[range, ...] | None = None
    ) -> Value:
        """With `rows`, only those of the stored `outputs` are computed."""
        y = self.project(x, w.tensor("weight", outputs, x.width, rows=rows))
        return self.add(y, self.constant(w.tensor("bias", outputs, rows=rows))) if bias else y

    def head_linear(self, x: Value, stack: Weight) -> Value:
        return self._add(ops.HeadLinear(stack), x, width=x.width // stack.in_features * stack.out_features)

    def repeat(self, x: Value, width: int) -> Value:
        return x if width == x.width else self._add(ops.Repeat(width // x.width), x, width=width)

    def split(self, x: Value, *widths: int) -> list[Value]:
        starts = accumulate(widths, initial=0)
        return [self._add(ops.Slice(start), x, width=width) for start, width in zip(starts, widths, strict=False)]

    def concat(self, *parts: Value) -> Value:
        return self._add(ops.Concat(), *parts, width=sum(part.width for part in parts))

    def rms_norm(self, x: Value, w: Weights, eps: float, *, group: int | None = None, one_plus: bool = False) -> Value:
        weight = w.tensor("weight", group or x.width, transform=Transform.ONE_PLUS if one_plus else Transform.NONE)
        return self._add(ops.RmsNorm(eps), x, self.constant(weight))

    def layer_norm(
        self, x: Value, w: Weights, eps: float, *, bias: bool = True, old_names: Sequence[str] = ()
    ) -> Value:
        """`old_names` are what other checkpoints call the weight and the bias."""
        weights = [w.tensor(name, x.width) for name in ("weight", "bias")[: 1 + bias]]
        for index, name in enumerate(old_names):
            weights[index] = weights[index].or_stored_as(w.tensor(name, x.width))
        return self._add(ops.LayerNorm(eps), x, *map(self.constant, weights))

    def group_norm(self, x: Value, w: Weights, eps: float, group: int, *, one_plus: bool = False) -> Value:
        """An RMS norm of each group, each with weights of its own."""
        weight = w.tensor("weight", x.width, transform=Transform.ONE_PLUS if one_plus else Transform.NONE)
        return self._add(ops.RmsNorm(eps, group), x, self.constant(weight))

    def unit_norm(self, x: Value, eps: float, group: int | None = None, gain: float = 1.0) -> Value:
        """An RMS norm with no weights."""
        size = group or x.width
        return self.l2_norm(x, size, eps * size, gain * size**0.5)

    def l2_clip(self, x: Value, group: int, threshold: float, eps: float = 1e-6) -> Value:
        return self._add(ops.L2Clip(group, eps, threshold), x)

    def l2_norm(self, x: Value, group: int, eps: float, gain: float = 1.0) -> Value:
        return self._add(ops.L2Norm(group, eps, gain), x)

    def add(self, a: Value, b: Value) -> Value:
        return self._add(ops.Pointwise.ADD, a, b)

    def mul(self, a: Value, b: Value) -> Value:
        """If one is narrower, each of its columns multiplies a group of the other's."""
        narrow, wide = sorted((a, b), key=lambda x: (x.width, not isinstance(x.op, ops.Repeat)))
        factors = narrow.inputs[0] if isinstance(narrow.op, ops.Repeat) else narrow
        return self._add(ops.Pointwise.MULTIPLY if factors.width == wide.width else ops.ScaleGroups(), wide, factors)

    def sum_groups(self, x: Value, group: int) -> Value:
        return self._add(ops.SumGroups(group), x, width=x.width // group)

    def scale(self, x: Value, gain: float, offset: float = 0.0) -> Value:
        return x if (gain, offset) == (1, 0) else self._add(ops.Affine(gain, offset), x)

    def scale_by_position(self, x: Value, beta: float, period: int, *, stepped: bool = True) -> Value:
        return self.mul(x, self._add(ops.PositionGain(beta, period, stepped), width=1))

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._add(ops.SoftCap(cap), x)

    def signed_sqrt(self, x: Value, floor: float) -> Value:
        return self._add(ops.SignedSqrt(floor), x)

    def silu(self, x: Value) -> Value:
        return self._add(ops.Pointwise.SILU, x)

    def gelu(self, x: Value, *, exact: bool = False) -> Value:
        return self._add(ops.PlainGelu(exact), x)

    def clamp(self, x: Value, low: Weight, high: Weight) -> Value:
        return self._add(ops.Clamp(), x, self.constant(low), self.constant(high))

    def relu2(self, x: Value) -> Value:
        return self._add(ops.Relu2(), x)

    def sigmoid(self, x: Value) -> Value:
        return self._add(ops.Pointwise.SIGMOID, x)

    def sigmoid_gate(self, gate: Value, x: Value) -> Value:
        return self._add(ops.Pointwise.SIGMOID_GATE, gate, x)

    def silu_gate(self, gate: Value, x: Value) -> Value:
        return self._add(ops.Pointwise.SILU_GATE, gate, x)

    def glu(self, gate: Value, up: Value, activation: ops.Activation) -> Value:
        return self._add(activation or ops.Pointwise.SILU_GATE, gate, up)

    def decay(self, x: Value, a_log: Weight, bias: Weight, floor: float | None = None) -> Value:
        """exp(-exp(a_log) * softplus(x + bias)), or exp(floor * sigmoid(exp(a_log) * (x + bias))), by head."""
        rate = self.repeat(self._rate(a_log), x.width)
        op = ops.Pointwise.SOFTPLUS_DECAY if floor is None else ops.BoundedDecay(floor)
        return self._add(op, self.add(x, self.constant(bias)), rate)

    def mix(self, values: Sequence[Value], norm: Weight, query: Weight, eps: float) -> Value:
        return self._add(ops.Mix(eps), self.constant(norm), self.constant(query), *values)

    def blend(self, values: Sequence[Value], query: Value, scale: float) -> Value:
        return self._add(ops.Blend(scale), query, *values)

    def route(self, logits: Value, op: ops.Route, bias: Weight | None = None, scales: Weight | None = None) -> Value:
        extras = [self.constant(weight) for weight in (bias, scales) if weight]
        return self._add(replace(op, is_scaled=bool(scales)), logits, *extras, width=2 * op.chosen)

    def experts(self, x: Value, routes: Value, op: ops.Experts, biases: tuple[Weight, Weight] | None = None) -> Value:
        return self._add(op, x, routes, *map(self.constant, biases or ()), width=op.down.out_features)

    def rope_angles(self, frequencies: Sequence[float], gain: float, shift: int = 0, axes: Sequence[int] = ()) -> Value:
        return self._add(ops.RopeAngles(tuple(frequencies), gain, shift, tuple(axes)), width=2 * len(frequencies))

    def angles(self, positions: Value, frequencies: Sequence[float], axes: Sequence[int]) -> Value:
        return self._add(ops.Angles(tuple(frequencies), tuple(axes)), positions, width=2 * len(frequencies))

    def rope(self, x: Value, angles: Value, head_dim: int) -> Value:
        return self._add(ops.Rope(head_dim), x, angles)

    def attention(
        self,
        q: Value,
        k: Value,
        v: Value,
        head_dim: int,
        *,
        layer: Weights,
        storage: str,
        first_position: int = 0,
        scale: float | None = None,
        window: int | None = None,
        ring: bool = True,
        sinks: Value | None = None,
    ) -> Value:
        kv = self.store_kv(k, v, head_dim, layer=layer, storage=storage, window=window, ring=ring)
        return self.attend(q, kv, scale=scale, first_position=first_position, sinks=sinks)

    def item_attention(self, q: Value, k: Value, v: Value, head_dim: int, *, scale: float | None = None) -> Value:
        return self._add(ops.ItemAttention(head_dim, scale or head_dim**-0.5), q, k, v)

    def store_kv(
        self,
        k: Value,
        v: Value,
        head_dim: int,
        *,
        layer: Weights,
        storage: str,
        window: int | None = None,
        ring: bool = True,
    ) -> Value:
        """What any number of layers may `attend` to. With no `ring`, a window only hides the old keys."""
        fields = layer.path, k.width // head_dim, head_dim, storage
        cache = KvRing(*fields, window) if window and ring else KvCache(*fields)
        return self._add(ops.StoreKv(cache, window), k, v, width=0)

    def read_kv(self, stored: ops.StoreKv) -> Value:
        """What another graph has stored, to `attend` to."""
        return self._add(ops.ReadKv(stored.cache, stored.window), width=0)

    def attend(
        self,
        q: Value,
        kv: Value,
        *,
        scale: float | None = None,
        first_position: int = 0,
        sinks: Value | None = None,
        bias: tuple[Value, Weight] | None = None,
        chosen: Value | None = None,
        bidirectional: bool = False,
    ) -> Value:
        """`bias` is the relative values and the table of distances of `ops.Attend`."""
        assert isinstance(kv.op, ops.StoreKv | ops.ReadKv)
        relative, distances = bias or (None, None)
        group = chosen.op.group if chosen and isinstance(chosen.op, ops.ChooseKeys) else None
        cache, window = kv.op.cache, kv.op.window
        scale = scale or cache.head_dim**-0.5
        op = ops.Attend(cache, scale, first_position, window, bool(sinks), distances, group, bidirectional)
        return self._add(op, q, kv, *filter(None, (sinks, relative, chosen)))

    def choose_keys(self, q: Value, k: Value, group: int, budget: int, *, layer: Weights, storage: str) -> Value:
        """The groups that sparse attention sees. `budget` is in tokens, and k has one head."""
        return self._add(ops.ChooseKeys(IndexKeys(layer.path, k.width, storage), group), q, k, width=budget // group)

    def latent_attention(
        self,
        q: Value,
        shared_q: Value,
        latent: Value,
        shared: Value,
        scale: float,
        *,
        layer: Weights,
        storage: str,
        first_position: int = 0,
    ) -> Value:
        cache = LatentCache(layer.path, latent.width, shared.width, storage)
        stored = self._add(ops.StoreLatent(cache), latent, shared, width=0)
        return self._add(ops.AttendLatent(cache, scale, first_position), q, shared_q, stored)

    def causal_conv(
        self,
        x: Value,
        w: Weights,
        taps: int,
        *,
        bias: bool = False,
        silu: bool = True,
        dilation: int = 1,
        layer: Weights | None = None,
    ) -> Value:
        """`layer` names the state, for weights that run more than once."""
        window = ConvWindow((layer or w).path, x.width, (taps - 1) * dilation + 1)
        extras = [self.constant(w.tensor("bias", x.width))] if bias else []
        return self._add(ops.CausalConv(w.tensor("weight", x.width, 1, taps), window, silu, dilation), x, *extras)

    def earlier(self, x: Value, count: int, *, layer: Weights) -> list[Value]:
        """x at one position back, at two, and so on."""
        return self.split(self._earlier(x, count, layer), *[x.width] * count) if count else []

    def delta_rule(
        self, q: Value, k: Value, v: Value, decay: Value, beta: Value, key_dim: int, *, layer: Weights, storage: str
    ) -> Value:
        """Consecutive value heads share a key head."""
        heads, windows = beta.width, _windows_feeding(q, k, v)
        state = RecurrentMatrix(layer.path, heads, key_dim, v.width // heads, storage, decay.width > heads, windows)
        return self._add(ops.DeltaRule(state), q, k, v, decay, beta, width=v.width)

    def mamba2(
        self,
        x: Value,
        b: Value,
        c: Value,
        dt: Value,
        w: Weights,
        state_dim: int,
        *,
        storage: str,
        dt_limit: tuple[float, float] = (0.0, inf),
        a_log: Weight | None = None,
    ) -> Value:
        """The scan, with A_log, dt_bias and D from `w`. `dt` has a column per head; consecutive heads share b and c."""
        heads = dt.width
        dt = self._add(ops.Softplus(*dt_limit), self.add(dt, self.constant(w.tensor("dt_bias", heads))))
        decay = self._add(ops.Pointwise.DECAY, dt, self._rate(a_log or w.tensor("A_log", heads)))
        windows = _windows_feeding(x, b, c)
        state = RecurrentMatrix(w.path, heads, state_dim, x.width // heads, storage, windows=windows, recalls=False)
        return self._add(ops.Scan(state), c, b, x, decay, dt, self.constant(w.tensor("D", heads)), width=x.width)

    def _earlier(self, x: Value, count: int, layer: Weights) -> Value:
        return self._add(ops.Earlier(ConvWindow(layer.path, x.width, count + 1)), x, width=count * x.width)

    def _rate(self, a_log: Weight) -> Value:
        first, *others = (replace(form, transform=Transform.NEGATIVE_EXP) for form in (a_log, *a_log.alternatives))
        return self.constant(first.or_stored_as(*others))

    def _add(self, op: ops.Op, *inputs: Value, width: int | None = None) -> Value:
        self._values.append(Value(op, inputs, inputs[0].width if width is None else width))
        return self._values[-1]


def _windows_feeding(*values: Value) -> tuple[ConvWindow, ...]:
    return tuple(dict.fromkeys(window for x in values for window in _windows_behind(x)))


def _windows_behind(x: Value) -> list[ConvWindow]:
    """The windows of the convolutions that lie between a value and the projections that it comes from."""
    if isinstance(x.op, ops.CausalConv):
        return [x.op.window]
    return [] if isinstance(x.op, ops.Linear) else [window for y in x.inputs for window in _windows_behind(y)]
