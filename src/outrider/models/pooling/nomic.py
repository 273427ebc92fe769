"""Nomic's BERT, as in nomic-embed-text: RoPE in place of a table of positions, a gated MLP, and no biases."""

from dataclasses import dataclass

from outrider.circuit import CircuitBuilder, Role, Value, Weights
from outrider.models.config import Config
from outrider.models.layers.rope import read_rotary
from outrider.models.pooling.circuit import PoolingCircuit
from outrider.models.pooling.encoder import embed, project, stack
from outrider.models.pooling.recipe import Recipe

_LAYERS = Weights("encoder.layers")
# The publisher's own code has these settings, and transformers has none of them.
_REFUSED = {
    "moe_every_n_layers": "experts in an encoder",
    "prenorm": "norms before this encoder's blocks",
    "use_rms_norm": "RMS norms in this encoder",
    "causal": "an encoder's layers as a decoder",
    "rotary_emb_interleaved": "interleaved RoPE in this encoder",
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), "biases in this encoder"),
}


@dataclass(frozen=True)
class _Layer:
    head_dim: int
    inner: int
    eps: float
    angles: Value

    def attend(self, c: CircuitBuilder, x: Value, w: Weights) -> Value:
        width = x.width
        q, k, v = (
            project(c, x, w.tensor("attn.Wqkv.weight", 3 * width, width, rows=(range(first, first + width),)), role)
            for first, role in ((0, Role.UNEVEN), (width, Role.UNEVEN), (2 * width, Role.SENSITIVE))
        )
        q, k = (c.rope(each, self.angles, self.head_dim) for each in (q, k))
        return c.item_attention(q, k, v, self.head_dim)

    def finish(self, c: CircuitBuilder, x: Value, attended: Value, w: Weights) -> Value:
        def linear(y: Value, name: str, outputs: int) -> Value:
            return project(c, y, w[name].tensor("weight", outputs, y.width))

        x = c.layer_norm(c.add(x, linear(attended, "attn.out_proj", x.width)), w["norm1"], self.eps)
        inner = c.silu_gate(linear(x, "mlp.fc12", self.inner), linear(x, "mlp.fc11", self.inner))
        return c.layer_norm(c.add(x, linear(inner, "mlp.fc2", x.width)), w["norm2"], self.eps)


def build(config: Config, recipe: Recipe) -> PoolingCircuit:
    """A size has the publisher's name or transformers'. The context ends where the publisher's RoPE would stretch."""
    for key, feature in _REFUSED.items():
        config.refuse(key, feature)
    config.refuse("rotary_emb_fraction", "RoPE on part of a head in this encoder", unless=1)
    config.text("activation_function", "swiglu", among=("swiglu",))
    config.text("hidden_act", "silu", among=("silu",))
    if recipe.task == "rerank":
        raise config.unsupported("architectures", "a classifier on this encoder")
    either = config.first_present
    width = config.count(either("hidden_size", "n_embd"))
    head_dim = width // config.divisor(either("num_attention_heads", "n_head"), width)
    context = config.count(either("max_trained_positions", "max_position_embeddings"), 2048)
    rotary = read_rotary(config.with_defaults(rope_theta=config.get("rotary_emb_base", 1000)), head_dim, context)
    eps = config.number(either("layer_norm_eps", "layer_norm_epsilon"), 1e-12)

    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.attention_factor)
    layer = _Layer(head_dim, config.count(either("intermediate_size", "n_inner")), eps, angles)
    x = c.layer_norm(embed(c, config, width), Weights("emb_ln"), eps)
    modules = [_LAYERS[index] for index in range(config.count(either("num_hidden_layers", "n_layer"), most=1024))]
    graphs = stack(c, x, layer, modules, recipe)
    return PoolingCircuit("Nomic BERT", graphs, recipe, config.count("vocab_size"), rotary.max_context, aliases=())
