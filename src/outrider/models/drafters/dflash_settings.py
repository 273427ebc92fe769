"""Reads the config of a DFlash, DFlash2 or DSpark drafter, as its makers or as `speculators` write it."""

from dataclasses import dataclass

from outrider.circuit import ops
from outrider.circuit.states import MOST_DRAFT_TOKENS
from outrider.models.config import Config
from outrider.models.layers.decoder import ATTENTION, Decoder, read_decoder
from outrider.models.layers.feed_forward import GELU, SILU
from outrider.models.layers.rope import Rotary, read_rotary
from outrider.models.layers.windows import SLIDING, read_layer_types

_KINDS = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}  # by speculators_model_type
_ARCHITECTURES = {
    "DFlashDraftModel": "DFlash",
    "DFlash2DraftModel": "DFlash2",
    **dict.fromkeys(("DSparkDraftModel", "DSparkSpeculator", "Qwen3DSparkModel", "Lfm2DSparkDraftModel"), "DSpark"),
}


@dataclass(frozen=True)
class LayerMask:
    """What a row of the block sees in one layer."""

    window: int | None
    is_causal: bool  # within the block


@dataclass(frozen=True)
class Settings:
    """What all three kinds have. `config` has their own keys, with none nested."""

    kind: str
    config: Config
    decoder: Decoder
    rotary: Rotary
    masks: list[LayerMask]
    activation: ops.Activation
    layers: tuple[int, ...]  # the target's hidden states, as transformers numbers them
    block_size: int
    first_guess: int
    mask_token: int


def is_block_drafter(config: Config) -> bool:
    return _kind(config) is not None


def read_settings(outer: Config, vocab_size: int) -> Settings:
    """`vocab_size` is for a file that does not say."""
    kind, is_speculators = _kind(outer), bool(outer.get("speculators_model_type"))
    assert kind
    nested = {**outer.section("transformer_layer_config").values, **outer.section("dflash_config").values}
    config = outer.with_values(**nested)
    config.refuse("rope_is_neox_style", "RoPE on neighbouring dimensions, but in a GGUF file", unless=True)
    config.refuse("attention_value_scale", "a scale on a drafter's values", unless=1)
    if config.get("conv_kernel_size"):
        kind = "DFlash2"
    d = read_decoder(
        config.with_values(is_causal=True, vocab_size=config.get("vocab_size", vocab_size)), allows_window=True
    )
    ropes = config.section("rope_parameters")  # a target's may have been copied, with a section for each type of layer
    config = config.with_values(rope_parameters=ropes.get(SLIDING, ropes.get(ATTENTION, ropes.values)))
    has_own_numbers = config.get("aux_hidden_state_layer_ids") is not None
    from_anchor = config.flag("sample_from_anchor", kind == "DSpark" and (is_speculators or not has_own_numbers))
    return Settings(
        kind,
        config,
        d,
        read_rotary(config, d.head_dim, config.count("max_position_embeddings", 32768)),
        _read_masks(config, d, kind, is_speculators=is_speculators),
        None if config.text("hidden_act", "silu", among=(*SILU, *GELU)) in SILU else ops.Gelu(),
        _read_numbers(config, "aux_hidden_state_layer_ids", 0) if has_own_numbers else _read_outputs(config, d),
        config.count("block_size", 8 if is_speculators else 16, least=2, most=MOST_DRAFT_TOKENS),
        int(not from_anchor),
        config.count("mask_token_id", least=0, most=d.vocab_size - 1),
    )


def _kind(config: Config) -> str | None:
    names = config.get("architectures")
    kinds = (_ARCHITECTURES.get(str(name)) for name in (names if isinstance(names, list) else ()))
    return _KINDS.get(str(config.get("speculators_model_type"))) or next(filter(None, kinds), None)


def _read_masks(config: Config, d: Decoder, kind: str, *, is_speculators: bool) -> list[LayerMask]:
    all_slide = config.flag("use_swa", False)
    types = [SLIDING] * d.layers if all_slide else read_layer_types(config, [ATTENTION] * d.layers)
    key = config.first_present("swa_window_size", "sliding_window")
    # Qwen3's config forgets its window unless this says otherwise.
    has_window = all_slide or config.flag("use_sliding_window", config.get("model_type") != "qwen3")
    window = config.count(key) if has_window and config.get(key) else None
    if is_speculators:
        is_causal = bool(window) and not config.flag("sliding_window_non_causal", kind == "DFlash2")
        return [LayerMask(window, is_causal) if each == SLIDING else LayerMask(None, False) for each in types]
    key = config.first_present("is_causal", "causal")
    return [LayerMask(window if each == SLIDING else None, config.flag(key, each == SLIDING)) for each in types]


def _read_outputs(config: Config, d: Decoder) -> tuple[int, ...]:
    """These ids name the layers whose outputs are read. By default they are spread evenly."""
    if config.get("target_layer_ids") is not None:
        return _read_numbers(config, "target_layer_ids", 1)
    total = config.count("num_target_layers", least=3)
    if d.layers == 1:
        return (total // 2 + 1,)
    return tuple(round(1 + index * (total - 4) / (d.layers - 1)) + 1 for index in range(d.layers))


def _read_numbers(config: Config, key: str, offset: int) -> tuple[int, ...]:
    if not config.indices(key, range(-offset, 1025)) or len(config.get(key)) > 64:
        raise config.bad(key, "a list of 1 to 64 layers")
    return tuple(number + offset for number in config.get(key))
