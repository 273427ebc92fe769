"""What the families share: the sizes of a decoder, its feed-forward block, and its two ends."""

from dataclasses import dataclass

from outrider.circuit import CircuitBuilder, Entry, Role, Value, Weight, Weights
from outrider.models.config import Config

MODEL = Weights("model")
_EMBEDDING, _LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Decoder:
    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    attention_bias: bool
    tied: bool

    @property
    def aliases(self) -> tuple[tuple[str, str], ...]:
        """Of two tied tensors, a checkpoint may store either."""
        return ((_EMBEDDING, _LM_HEAD),) if self.tied else ()

    def embed(self, c: CircuitBuilder) -> Value:
        return c.embed(self._vocabulary(_EMBEDDING))

    def lm_head(self, c: CircuitBuilder) -> Entry:
        return c.entry(c.project(c.hidden(self.width), self._vocabulary(_EMBEDDING if self.tied else _LM_HEAD)))

    def swiglu(self, c: CircuitBuilder, x: Value, w: Weights, *, bias: bool = False) -> Value:
        gate = c.linear(x, w["gate_proj"], self.ffn_width, bias=bias)
        up = c.linear(x, w["up_proj"], self.ffn_width, bias=bias)
        return c.linear(c.silu_gate(gate, up), w["down_proj"], self.width, bias=bias)

    def _vocabulary(self, name: str) -> Weight:
        return Weight(name, (self.vocab_size, self.width), role=Role.VOCABULARY)


def read_decoder(config: Config, *, tied: bool, head_dim: int | None = None) -> Decoder:
    config.text("hidden_act", "silu", among=("silu", "swish"))
    width, heads = config.count("hidden_size"), config.count("num_attention_heads", most=4096)
    return Decoder(
        vocab_size=config.count("vocab_size"),
        width=width,
        ffn_width=config.count("intermediate_size"),
        layers=config.count("num_hidden_layers", most=1024),
        heads=heads,
        kv_heads=config.divisor("num_key_value_heads", heads, heads),
        head_dim=config.count("head_dim", head_dim or width // heads, most=4096),
        eps=config.number("rms_norm_eps", 1e-6),
        attention_bias=config.flag("attention_bias", False),
        tied=tied,
    )
