"""Feed-forward blocks: a gated MLP, and routed experts."""

from dataclasses import dataclass

from outrider.circuit import CircuitBuilder, Role, Value, Weight, Weights, ops
from outrider.models.config import Config

SILU = ("silu", "swish")


def mlp(
    c: CircuitBuilder,
    x: Value,
    w: Weights,
    width: int,
    *,
    bias: bool = False,
    activation: ops.Situ | None = None,
    gate: Value | None = None,
) -> Value:
    """The sigmoid of `gate`, one column, scales the result."""
    y = c.glu(c.linear(x, w["gate_proj"], width, bias=bias), c.linear(x, w["up_proj"], width, bias=bias), activation)
    if gate:
        y = c.sigmoid_gate(c.repeat(gate, width), y)
    return c.linear(y, w["down_proj"], x.width, bias=bias)


def router(c: CircuitBuilder, x: Value, w: Weights, outputs: int) -> Value:
    return c.project(x, Weight(f"{w.path}.weight", (outputs, x.width), role=Role.ROUTER))


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int

    @classmethod
    def read(cls, config: Config, count_key: str, chosen_key: str) -> "Experts":
        count = config.count(count_key, most=1 << 16)
        return cls(count, config.count(chosen_key, most=count), config.count("moe_intermediate_size", most=1 << 18))

    def op(self, w: Weights, names: tuple[str, str, str], inputs: int, activation: ops.Situ | None) -> ops.Experts:
        """A checkpoint has a tensor for each expert's gate, up and down, under `names`, or two tensors for all."""

        def stack(name: str, shape: tuple[int, int], fused: str, fused_rows: int, first_row: int) -> Weight:
            rows = (range(first_row, first_row + shape[0]),) if fused_rows > shape[0] else None
            whole = Weight(f"{w.path}.{fused}", (self.count, fused_rows, shape[1]), rows=rows, stack_size=self.count)
            return Weight(f"{w.path}.{{}}.{name}.weight", shape, stack_size=self.count).or_stored_as(whole)

        gate, up, down = names
        return ops.Experts(
            stack(gate, (self.width, inputs), "gate_up_proj", 2 * self.width, 0),
            stack(up, (self.width, inputs), "gate_up_proj", 2 * self.width, self.width),
            stack(down, (inputs, self.width), "down_proj", inputs, 0),
            activation,
        )
