"""Qwen3.5's vision tower. It sees an image whole, at nearly its own size."""

from dataclasses import dataclass
from functools import reduce
from math import ceil, floor, isqrt, sqrt

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from outrider.checkpoints.store import Floats
from outrider.circuit import CircuitBuilder, Value, Weights
from outrider.media import Image
from outrider.models.config import Config
from outrider.models.layers.decoder import project_parts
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

VISUAL = Weights("model.visual")
_SHARES = "shares"  # an input: how much each of `TABLE_ROWS` counts
_CORNERS = 4
_EPS = 1e-6
_LEAST_PIXELS, _MOST_PIXELS = 1 << 16, 1 << 24  # the published processors'


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(Processor):
    token = "<|image_pad|>"
    placeholder = f"<|vision_start|>{token}<|vision_end|>"

    min_pixels: int
    frames: int  # a patch is of a video, in which an image is each frame
    table_side: int  # the learnt positions are a square, which is stretched over the image

    def grids(self, image: Image) -> list[Grid]:
        side, area = self.patch_size * self.merge, image.width * image.height
        edges = image.height, image.width
        grid = Grid(*(round(edge / side) for edge in edges))
        if grid.tokens * side**2 < self.min_pixels:
            grid = Grid(*(ceil(edge * sqrt(self.min_pixels / area) / side) for edge in edges))
        if grid.tokens > self.max_tokens:
            shrink = sqrt(area / (self.max_tokens * side**2))
            grid = Grid(*(min(max(floor(edge / shrink / side), 1), self.max_tokens) for edge in edges))
        return [grid]

    def expand(self, image: Image) -> str:
        return self.placeholder.replace(self.token, self.token * self.grids(image)[0].tokens)

    def arrange(self, patches: Floats, places: NDArray[np.intp]) -> dict[str, NDArray[np.generic]]:
        """Each patch lies between four learnt positions, which are mixed bilinearly."""
        last = self.table_side - 1
        exact = places * last / np.maximum(places.max(axis=0), 1)
        before = exact.astype(np.intp)
        rows, columns = np.stack([before, np.minimum(before + 1, last)], axis=2).swapaxes(0, 1)
        down, right = np.stack([1 - (exact - before), exact - before], axis=2).swapaxes(0, 1)
        return {
            PIXELS: np.repeat(patches[:, :, None], self.frames, axis=2),
            PLACES: places,
            TABLE_ROWS: rows[:, :, None] * self.table_side + columns[:, None, :],
            _SHARES: down[:, :, None] * right[:, None, :],
        }


def build(outer: Config, settings: Config, text_width: int) -> Tower:
    config = outer.section("vision_config")
    config.text("hidden_act", GELU[0], among=GELU)
    config.refuse("deepstack_visual_indexes", "image features in later layers", unless=[])
    width, processor = config.count("hidden_size", 1152), _read_processor(config, settings)
    head_dim = width // config.divisor(config.first_present("num_heads", "num_attention_heads"), width, 16)
    patch_shape = (CHANNELS, processor.frames, processor.patch_size, processor.patch_size)

    c = CircuitBuilder()
    angles = axial_angles(c, config, head_dim, 10_000.0, axes=(0, 1))
    x = c.linear(c.given(PIXELS, int(np.prod(patch_shape))), VISUAL["patch_embed"]["proj"], width, bias=True)
    x = c.add(x, _learnt_positions(c, processor.table_side, width))
    for index in range(config.count(config.first_present("depth", "num_hidden_layers"), 27, most=1024)):
        w = VISUAL["blocks"][index]
        q, k, v = _project_qkv(c, c.layer_norm(x, w["norm1"], _EPS), w["attn"], config)
        y = c.item_attention(c.rope(q, angles, head_dim), c.rope(k, angles, head_dim), v, head_dim)
        x = c.add(x, c.linear(y, w["attn"]["proj"], width, bias=True))
        y = c.layer_norm(x, w["norm2"], _EPS)
        y = c.gelu(c.linear(y, w["mlp"]["linear_fc1"], config.count("intermediate_size", 4304), bias=True))
        x = c.add(x, c.linear(y, w["mlp"]["linear_fc2"], width, bias=True))
    merger = VISUAL["merger"]
    encoder = c.graph(c.layer_norm(x, merger["norm"], _EPS))

    x = c.given(FEATURES, width * processor.merge**2)
    x = c.gelu(c.linear(x, merger["linear_fc1"], x.width, bias=True), exact=True)
    projector = c.graph(c.linear(x, merger["linear_fc2"], text_width, bias=True))
    shapes = {f"{VISUAL.path}.patch_embed.proj.weight": (width, *patch_shape)}
    return Tower(processor, encoder, projector, (("model.visual.", "visual."),), shapes, has_grid_positions=True)


def _learnt_positions(c: CircuitBuilder, side: int, width: int) -> Value:
    table = VISUAL["pos_embed"].tensor("weight", side * side, width)
    rows, shares = (c.split(c.given(name, _CORNERS), *[1] * _CORNERS) for name in (TABLE_ROWS, _SHARES))
    return reduce(c.add, (c.mul(c.look_up(table, row), share) for row, share in zip(rows, shares, strict=True)))


def _project_qkv(c: CircuitBuilder, x: Value, w: Weights, config: Config) -> list[Value]:
    if config.flag("separate_projections", False):  # as Ollama's file has them
        return [c.linear(x, w[name], x.width, bias=True) for name in "qkv"]
    return project_parts(c, x, w["qkv"], *[x.width] * 3, bias=True)


def _read_processor(config: Config, settings: Config) -> QwenProcessor:
    size, merge = config.count("patch_size", 16, most=256), config.count("spatial_merge_size", 2, most=16)
    positions, limits = config.count("num_position_embeddings", 2304, most=1 << 24), settings.section("size")
    if isqrt(positions) ** 2 != positions:
        raise config.bad("num_position_embeddings", "a square number")
    mean, std = read_colours(settings)
    most_pixels = settings.count("max_pixels", limits.count("longest_edge", _MOST_PIXELS, most=1 << 32), most=1 << 32)
    return QwenProcessor(
        patch_size=size,
        merge=merge,
        max_tokens=max(most_pixels // (size * merge) ** 2, 1),
        mean=mean,
        std=std,
        resample=read_resample(settings, Resampling.BICUBIC),
        min_pixels=settings.count("min_pixels", limits.count("shortest_edge", _LEAST_PIXELS)),
        frames=config.count("temporal_patch_size", 2, most=16),
        table_side=isqrt(positions),
    )
