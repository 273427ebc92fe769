"""Gemma 4's vision tower. It scales every image to about the same count of tokens, each the mean of nine patches."""

from dataclasses import dataclass, replace
from functools import partial, reduce
from math import floor, sqrt
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from outrider.checkpoints.store import Floats
from outrider.circuit import CircuitBuilder, Graph, Value, Weight, Weights, ops
from outrider.circuit.weights import as_ranges
from outrider.media import Image
from outrider.models.config import Config
from outrider.models.layers.feed_forward import GELU
from outrider.models.layers.tower import (
    CHANNELS,
    FEATURES,
    PIXELS,
    PLACES,
    TABLE_ROWS,
    Grid,
    Processor,
    Tower,
    axial_angles,
    read_colours,
    read_resample,
)

VISION, PROJECTION = Weights("model.vision_tower"), Weights("model.embed_vision.embedding_projection")
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_MOST_TOKENS = 1120  # that it was trained with


@dataclass(frozen=True, kw_only=True)
class GemmaProcessor(Processor):
    placeholder = token = "<|image|>"

    table_rows: int  # the learnt positions of columns, which those of rows follow

    def limited(self, max_tokens: int) -> Self:
        return replace(self, max_tokens=min(max_tokens, _MOST_TOKENS, self.table_rows // self.merge))

    def grids(self, image: Image) -> list[Grid]:
        side, edges = self.patch_size * self.merge, (image.height, image.width)
        growth = sqrt(self.max_tokens * side**2 / (image.width * image.height))
        rows, columns = (floor(growth * edge / side) for edge in edges)
        if rows and columns:
            return [Grid(rows, columns)]
        length = min(max(edges) // min(edges), self.max_tokens)
        return [Grid(1, length) if image.width > image.height else Grid(length, 1)]

    def expand(self, image: Image) -> str:
        return f"<|image>{self.token * self.grids(image)[0].tokens}<image|>"

    def arrange(self, patches: Floats, places: NDArray[np.intp]) -> dict[str, NDArray[np.generic]]:
        rows = places[:, ::-1] + (0, self.table_rows)
        return {PIXELS: 2 * patches.transpose(0, 2, 3, 1) - 1, PLACES: places, TABLE_ROWS: rows}


@dataclass(frozen=True)
class _Layer:
    """The sizes of the encoder's layers."""

    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    eps: float
    is_clipped: bool  # each projection clamps its inputs and outputs

    def build(self, c: CircuitBuilder, x: Value, angles: Value, w: Weights) -> Value:
        norm, mlp = partial(c.rms_norm, eps=self.eps), w["mlp"]
        y = self._attend(c, norm(x, w["input_layernorm"]), angles, w["self_attn"])
        x = c.add(x, norm(y, w["post_attention_layernorm"]))
        y = norm(x, w["pre_feedforward_layernorm"])
        gate, up = (self._linear(c, y, mlp[name], self.mlp_width) for name in ("gate_proj", "up_proj"))
        y = self._linear(c, c.glu(gate, up, ops.Gelu()), mlp["down_proj"], x.width)
        return c.add(x, norm(y, w["post_feedforward_layernorm"]))

    def _attend(self, c: CircuitBuilder, x: Value, angles: Value, w: Weights) -> Value:
        dim = self.head_dim
        q, k = (self._turned(c, x, angles, w, name, heads) for name, heads in (("q", self.heads), ("k", self.kv_heads)))
        v = c.unit_norm(self._linear(c, x, w["v_proj"], self.kv_heads * dim), self.eps, group=dim)
        return self._linear(c, c.item_attention(q, k, v, dim, scale=1.0), w["o_proj"], x.width)

    def _turned(self, c: CircuitBuilder, x: Value, angles: Value, w: Weights, name: str, heads: int) -> Value:
        """Queries or keys. Each half of a head has its own RoPE, which is one RoPE once its middle quarters swap."""
        dim = self.head_dim
        order = np.arange(heads * dim).reshape(heads, 2, 2, -1).swapaxes(1, 2).ravel()
        y = self._linear(c, x, w[f"{name}_proj"], heads * dim, as_ranges(order.tolist()))
        gains = w[f"{name}_norm"].tensor("weight", dim, rows=as_ranges((order % dim).tolist()))
        return c.rope(c.mul(c.unit_norm(y, self.eps, group=dim), c.constant(gains)), angles, dim)

    def _linear(
        self, c: CircuitBuilder, x: Value, w: Weights, outputs: int, rows: tuple[range, ...] | None = None
    ) -> Value:
        if not self.is_clipped:
            return c.linear(x, w["linear"], outputs, rows=rows)
        bounds = [w.tensor(name, 1) for name in BOUNDS]
        return c.clamp(c.linear(c.clamp(x, *bounds[:2]), w["linear"], outputs, rows=rows), *bounds[2:])


def build(outer: Config, settings: Config, text_width: int) -> Tower:
    config = outer.section("vision_config")
    width, layer = config.count("hidden_size", 768), _read_layer(config)
    size, merge = config.count("patch_size", 16, most=256), config.count("pooling_kernel_size", 3, most=16)
    positions = config.count("position_embedding_size", 10240, least=merge, most=1 << 23)
    processor = read_processor(settings, size, merge, positions)
    table = VISION["patch_embedder"].tensor("position_embedding_table", 2 * positions, width)

    c = CircuitBuilder()
    angles = axial_angles(c, config, layer.head_dim, 100.0, axes=(1, 0))
    x = c.linear(c.given(PIXELS, CHANNELS * size * size), VISION["patch_embedder"]["input_proj"], width)
    x = c.add(x, c.add(*(c.look_up(table, row) for row in c.split(c.given(TABLE_ROWS, 2), 1, 1))))
    for index in range(config.count("num_hidden_layers", 16, most=1024)):
        x = layer.build(c, x, angles, VISION["encoder"]["layers"][index])
    encoder = c.graph(x)

    shapes: dict[str, tuple[int, ...]] = {weight.name: () for weight in encoder.weights if _is_bound(weight)}
    tower = as_tower(processor, encoder, _projector(config, merge**2, text_width), outer.section("text_config"))
    return replace(tower, stored_shapes=shapes | {table.name: (2, positions, width)})


def as_tower(processor: Processor, encoder: Graph, projector: Graph, text: Config) -> Tower:
    sees_ahead = text.get("use_bidirectional_attention") == "vision"
    filler = text.count("pad_token_id", 0, least=0, most=text.count("vocab_size") - 1)
    return Tower(processor, encoder, projector, is_bidirectional=sees_ahead, filler_token=filler)


def _projector(config: Config, patches: int, text_width: int) -> Graph:
    c, width = CircuitBuilder(), config.count("hidden_size", 768)
    x = c.scale(reduce(c.add, c.split(c.given(FEATURES, patches * width), *[width] * patches)), width**0.5 / patches)
    if config.flag("standardize", False):
        x = c.add(x, c.scale(c.constant(VISION.tensor("std_bias", width)), -1))
        x = c.mul(x, c.constant(VISION.tensor("std_scale", width)))
    return project(c, x, config, text_width)


def project(c: CircuitBuilder, x: Value, config: Config, text_width: int) -> Graph:
    x = c.linear(c.unit_norm(x, config.number("rms_norm_eps", 1e-6)), PROJECTION, text_width)
    return c.graph(c.scale(x, text_width**-0.5))  # the text model scales every embedding up, but an image's is final


def _is_bound(weight: Weight) -> bool:
    return weight.name.endswith(BOUNDS)


def _read_layer(config: Config) -> _Layer:
    config.text("hidden_activation", GELU[0], among=GELU)
    heads = config.count("num_attention_heads", 12, most=4096)
    return _Layer(
        heads,
        config.divisor("num_key_value_heads", heads, 12),
        config.count("head_dim", 64, most=4096),
        config.count("intermediate_size", 3072),
        config.number("rms_norm_eps", 1e-6),
        config.flag("use_clipped_linears", False),
    )


def read_processor(settings: Config, patch_size: int, merge: int, positions: int) -> GemmaProcessor:
    mean, std = read_colours(settings.with_defaults(do_normalize=False))
    processor = GemmaProcessor(
        patch_size=patch_size,
        merge=merge,
        max_tokens=0,
        mean=mean,
        std=std,
        resample=read_resample(settings, Resampling.BICUBIC),
        table_rows=positions,
    )
    return processor.limited(settings.count("max_soft_tokens", 280))
