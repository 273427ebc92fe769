"""The draft head that `outrider train-head` makes. Its attention looks for the same place earlier in the text.

A row's query has its own token and a first guess at its hidden state. A key has the token and the true hidden state
of the row before. So a query that equals a key finds what came next there, as an induction head does, and a head
can do that from its first step of training.
"""

from dataclasses import dataclass, replace

from outrider.circuit import Circuit, CircuitBuilder, Graph, Value, Weights, ops
from outrider.models.layers.mtp import HEAD, HeadShape, in_place_of_head

ATTENTION = HEAD["attention"]
_EPS = 1e-6


@dataclass(frozen=True)
class InductionShape:
    """The settings of such a head. Its width is the target's."""

    heads: int
    head_dim: int
    rope_frequencies: tuple[float, ...]
    mlp_width: int  # of each of its two MLPs

    @classmethod
    def for_width(cls, width: int) -> "InductionShape":
        plain = HeadShape.for_width(width)
        return cls(plain.attention.heads, plain.attention.head_dim, plain.rope_frequencies, 3 * width // 2)

    def attach(self, circuit: Circuit, vocabulary: tuple[int, ...] = ()) -> Circuit:
        """A copy of a circuit of any family, with a head of this shape in place of its own."""
        forward = circuit.forward
        assert forward.first_embedding
        wide = Value(ops.Concat(), (forward.output, forward.first_embedding), 2 * circuit.width)
        attached = in_place_of_head(circuit, self._graph(circuit), vocabulary)
        return replace(attached, wide_forward=Graph((*forward.values, wide)))

    def _graph(self, circuit: Circuit) -> Graph:
        """[hidden state | embedding] of the row before -> the same of this row"""
        c, width = CircuitBuilder(), circuit.width
        embedded = c.embed(circuit.embedding)
        hidden, earlier = c.split(c.hidden(2 * width), width, width)
        token, token_before = (_shifted_norm(c, x, HEAD["token_norm"]) for x in (embedded, earlier))
        before = _shifted_norm(c, hidden, HEAD["hidden_norm"])
        x = self._add_mlp(c, c.linear(c.concat(token, before), HEAD["fc"], width), HEAD["mlp"][0])
        x = c.add(x, self._attend(c, c.rms_norm(x, ATTENTION["norm"], _EPS), token, before, token_before))
        x = self._add_mlp(c, x, HEAD["mlp"][1])
        return c.graph(c.concat(_shifted_norm(c, x, HEAD["norm"]), embedded))

    def _add_mlp(self, c: CircuitBuilder, x: Value, w: Weights) -> Value:
        y = c.relu2(c.linear(c.rms_norm(x, w["norm"], _EPS), w["up_proj"], self.mlp_width))
        return c.add(x, c.linear(y, w["down_proj"], x.width))

    def _attend(self, c: CircuitBuilder, guess: Value, token: Value, before: Value, token_before: Value) -> Value:
        w, dim, angles = ATTENTION, self.head_dim, c.rope_angles(self.rope_frequencies, 1.0)

        def project(name: str, state: Value, embedded: Value) -> Value:
            mixed = c.add(state, c.mul(embedded, c.constant(w[f"{name}_mix"].tensor("weight", embedded.width))))
            return c.linear(mixed, w[f"{name}_proj"], self.heads * dim)

        q, k = (
            c.rope(c.rms_norm(project(name, *parts), w[f"{name}_norm"], _EPS, group=dim), angles, dim)
            for name, parts in (("q", (guess, token)), ("k", (before, token_before)))
        )
        stored = c.store_kv(k, project("v", before, token), dim, layer=w, storage="kv_cache_dtype")
        y = c.attend(q, stored, first_position=1)  # position 0 has nothing before it, and so no row
        return c.linear(c.sigmoid_gate(c.linear(guess, w["gate_proj"], y.width), y), w["o_proj"], guess.width)


def _shifted_norm(c: CircuitBuilder, x: Value, w: Weights) -> Value:
    return c.add(c.rms_norm(x, w, _EPS), c.constant(w.tensor("bias", x.width)))
