"""Nemotron's hybrids: each layer is one block, of Mamba-2, attention with no RoPE, an MLP or experts.

MLPs and experts have a squared ReLU and no gate. The experts may work in a narrower, latent space.
"""

from collections.abc import Sequence

from outrider.circuit import Circuit, CircuitBuilder, Graph, Value, Weight, Weights, ops
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import ATTENTION, MODEL, RECURRENT, Decoder, read_decoder
from outrider.models.layers.feed_forward import SILU, Experts, read_sigmoid_route, router
from outrider.models.layers.mamba import OLD_LAYER_TYPES, Mamba, read_step_limits
from outrider.models.layers.mtp import HEAD

_LETTERS = {"M": RECURRENT, "*": ATTENTION, "-": "mlp", "E": "moe"}  # in hybrid_override_pattern
_NAMES = {kind: kind for kind in _LETTERS.values()} | OLD_LAYER_TYPES
_ALIASES = (
    ("model.", "backbone."),  # as it is published
    *(("model.embed_tokens.", f"{root}.embeddings.") for root in ("backbone", "model")),
)


def build(config: Config) -> Circuit:
    config.text("mlp_hidden_act", "relu2", among=("relu2",))
    config.text("mamba_hidden_act", "silu", among=SILU)
    config.refuse("block_configs", "layers with sizes of their own")
    config.refuse("sliding_window", "sliding-window attention in this family")
    kinds = _read_kinds(config, config.first_present("layers_block_type", "layer_types"), "hybrid_override_pattern")
    if ATTENTION not in kinds:
        key = config.first_present("layers_block_type", "layer_types", "hybrid_override_pattern")
        raise config.unsupported(key, "a model with no attention layer")
    sizes = config.with_values(num_hidden_layers=len(kinds), rms_norm_eps=config.number("layer_norm_epsilon", 1e-5))
    d = read_decoder(sizes.with_defaults(num_key_value_heads=8), head_dim=128)

    c = CircuitBuilder()
    x = _layers(c, d.embed(c), MODEL["layers"], kinds, config, d)
    forward, context = c.graph(c.rms_norm(x, MODEL["norm_f"], d.eps)), config.count("max_position_embeddings", 4096)
    return Circuit("Nemotron-H", context, forward, d.lm_head(c), _head(c, config, d), (*_ALIASES, *d.aliases))


def _layers(
    c: CircuitBuilder,
    x: Value,
    layers: Weights,
    kinds: Sequence[str],
    config: Config,
    d: Decoder,
    first_position: int = 0,
) -> Value:
    for index, kind in enumerate(kinds):
        c.begin_layer(x)
        y, w = c.rms_norm(x, layers[index]["norm"], d.eps), layers[index]["mixer"]
        if kind == RECURRENT:
            y = _read_mamba(config).build(c, y, w, d.eps)
        elif kind == ATTENTION:
            y = Attention(first_position=first_position).build(c, y, None, w, d)
        elif kind == "moe":
            y = _moe(c, y, w, config)
        else:
            y = _mlp(c, y, w, config.count("intermediate_size"), config.flag("mlp_bias", False))
        x = c.add(x, y)
    return x


def _mlp(c: CircuitBuilder, x: Value, w: Weights, width: int, bias: bool) -> Value:
    return c.linear(c.relu2(c.linear(x, w["up_proj"], width, bias=bias)), w["down_proj"], x.width, bias=bias)


def _moe(c: CircuitBuilder, x: Value, w: Weights, config: Config) -> Value:
    experts = Experts.read(config.with_defaults(num_experts_per_tok=2), "n_routed_experts", "num_experts_per_tok")
    count, width, bias = experts.num_experts, experts.intermediate_size, config.flag("mlp_bias", False)
    choice = read_sigmoid_route(config, experts, gain=1.0)
    routes = c.route(router(c, x, w["gate"], count), choice, w["gate"].tensor("e_score_correction_bias", count))

    def stack(name: str, *shape: int) -> Weight:
        fused = Weight(f"{w.path}.experts.{name}", (count, *shape), stack_size=count)
        return Weight(f"{w.path}.experts.{{}}.{name}.weight", shape, stack_size=count).or_stored_as(fused)

    is_latent = config.get("moe_latent_size") is not None
    y = c.linear(x, w["fc1_latent_proj"], config.count("moe_latent_size"), bias=bias) if is_latent else x
    op = ops.Experts(None, stack("up_proj", width, y.width), stack("down_proj", y.width, width), ops.Relu2())
    y = c.experts(y, routes, op)
    y = c.linear(y, w["fc2_latent_proj"], x.width, bias=bias) if is_latent else y
    return c.add(y, _mlp(c, x, w["shared_experts"], config.count("moe_shared_expert_intermediate_size"), bias))


def _head(c: CircuitBuilder, config: Config, d: Decoder) -> Graph | None:
    """The MTP head: a few more layers, over a token and the hidden state before it."""
    if not config.count("num_nextn_predict_layers", 0, least=0):
        return None
    config = config.with_defaults(mtp_hybrid_override_pattern="*E")
    kinds, layers = _read_kinds(config, "mtp_layers_block_type", "mtp_hybrid_override_pattern"), HEAD["layers"]
    if RECURRENT in kinds or ATTENTION not in kinds:  # a head's state is keys and values
        return None
    token = c.rms_norm(d.embed(c), layers[0]["enorm"], d.eps)
    before = c.rms_norm(c.hidden(d.hidden_size), layers[0]["hnorm"], d.eps)
    x = c.linear(c.concat(token, before), layers[0]["eh_proj"], d.hidden_size)
    x = _layers(c, x, layers, kinds, config, d, first_position=1)  # position 0 has no hidden state before it
    return c.graph(c.rms_norm(x, layers[len(kinds) - 1]["final_layernorm"], d.eps))


def _read_kinds(config: Config, list_key: str, pattern_key: str) -> list[str]:
    """The layers' types, from a list of names or, in older configs, a letter for each."""
    key, known = (list_key, _NAMES) if config.get(list_key) is not None else (pattern_key, _LETTERS)
    names = config.get(key)
    if not isinstance(names, list | str) or not 0 < len(names) <= 1024 or any(str(name) not in known for name in names):
        raise config.bad(key, f"one of {', '.join(known)} for each layer")
    return [known[name] for name in names]


def _read_mamba(config: Config) -> Mamba:
    heads = config.count("mamba_num_heads", 128, most=4096)
    return Mamba(
        heads=heads,
        head_dim=config.count("mamba_head_dim", 64, most=4096),
        groups=config.divisor(config.first_present("mamba_n_groups", "n_groups"), heads, 8),
        state_dim=config.count("ssm_state_size", 128, most=4096),
        taps=config.count(config.first_present("mamba_d_conv", "conv_kernel"), 4, least=2),
        conv_bias=config.flag(config.first_present("mamba_conv_bias", "use_conv_bias"), True),
        bias=config.flag("use_bias", False),
        step_limits=read_step_limits(config, config.first_present("mamba_dt_limit", "time_step_limit")),
    )
