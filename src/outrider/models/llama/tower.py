"""SmolVLM's vision tower. It sees an image as square tiles, and then the whole of it as one more."""

from dataclasses import dataclass, replace
from math import isqrt
from typing import Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Resampling

from outrider.checkpoints.store import Floats
from outrider.circuit import CircuitBuilder, Value, Weights
from outrider.media import Image
from outrider.models.config import Config
from outrider.models.layers.feed_forward import GELU
from outrider.models.layers.tower import (
    CHANNELS,
    FEATURES,
    PIXELS,
    TABLE_ROWS,
    Grid,
    Processor,
    Tower,
    read_colours,
    read_resample,
)

VISION, PROJECTION = Weights("model.vision_model"), Weights("model.connector.modality_projection.proj")
_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


@dataclass(frozen=True, kw_only=True)
class SmolVlmProcessor(Processor):
    placeholder = token = "<image>"

    tile_size: int  # in pixels
    longest_edge: int
    splits: bool

    @property
    def max_tile_tokens(self) -> int:
        return self._grid.tokens

    def limited(self, max_tokens: int) -> Self:
        """Fewer tiles, if need be. There are never more than the model's own settings give."""
        tile_tokens, own_side = self._grid.tokens, -(-self.longest_edge // self.tile_size)
        side = min(isqrt(max(max_tokens // tile_tokens - 1, 1)), own_side) if self.splits else 1
        edge = min(self.longest_edge, side * self.tile_size) if self.splits else self.longest_edge
        return replace(self, max_tokens=(side * side + (side > 1)) * tile_tokens, longest_edge=edge)

    def grids(self, image: Image) -> list[Grid]:
        rows, columns = self._count_tiles(image)
        return [self._grid] * (rows * columns + 1)

    def expand(self, image: Image) -> str:
        (rows, columns), tile = self._count_tiles(image), self.token * self._grid.tokens
        lines = (
            "".join(f"{_AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        )
        return "".join(lines) + "\n" * bool(rows) + f"{_AROUND}{_OVERVIEW}{tile}{_AROUND}"

    def tiles(self, image: Image) -> list[PIL.Image.Image]:
        (rows, columns), size = self._count_tiles(image), self.tile_size
        whole = image.decode(self._scaled(image), self.resample)
        if rows:
            whole = whole.resize((columns * size, rows * size), self.resample)
        corners = [(column * size, row * size) for row in range(rows) for column in range(columns)]
        return [
            *(whole.crop((x, y, x + size, y + size)) for x, y in corners),
            whole.resize((size, size), self.resample),
        ]

    def arrange(self, patches: Floats, places: NDArray[np.intp]) -> dict[str, NDArray[np.generic]]:
        return {PIXELS: patches, TABLE_ROWS: places[:, 0] * (self.tile_size // self.patch_size) + places[:, 1]}

    @property
    def _grid(self) -> Grid:
        side = self.tile_size // self.patch_size // self.merge
        return Grid(side, side)

    def _scaled(self, image: Image) -> tuple[int, int]:
        """The width and height with the longest edge at its size, and the other even."""
        short = _short_edge(image.width, image.height, self.longest_edge)
        short = max(short + short % 2, 1)
        return (self.longest_edge, short) if image.width >= image.height else (short, self.longest_edge)

    def _count_tiles(self, image: Image) -> tuple[int, int]:
        """The rows and columns of tiles, or zeros where the overview is all that there is."""
        width, height = self._scaled(image)
        along = -(-max(width, height) // self.tile_size)
        if not self.splits or along == 1:
            return 0, 0
        across = max(-(-_short_edge(width, height, along * self.tile_size) // self.tile_size), 1)
        return (across, along) if width >= height else (along, across)


def _short_edge(width: int, height: int, long_edge: int) -> int:
    """By way of the ratio as a float, whose rounding the model's own processor has."""
    ratio = width / height
    return int(long_edge / ratio if width >= height else long_edge * ratio)


def build(outer: Config, settings: Config, text_width: int) -> Tower:
    config = outer.section("vision_config")
    config.text("hidden_act", GELU[0], among=GELU)
    width, eps = config.count("hidden_size", 1152), config.number("layer_norm_eps", 1e-6)
    head_dim = width // config.divisor("num_attention_heads", width, 16)
    processor = _read_processor(outer, settings)
    size, embeddings = processor.patch_size, VISION["embeddings"]

    c = CircuitBuilder()
    table = embeddings["position_embedding"].tensor("weight", (processor.tile_size // size) ** 2, width)
    x = c.linear(c.given(PIXELS, CHANNELS * size * size), embeddings["patch_embedding"], width, bias=True)
    x = c.add(x, c.look_up(table, c.given(TABLE_ROWS, 1)))
    for index in range(config.count("num_hidden_layers", 12, most=1024)):
        w = VISION["encoder"]["layers"][index]
        x = c.add(x, _attend(c, c.layer_norm(x, w["layer_norm1"], eps), w["self_attn"], head_dim))
        y = c.layer_norm(x, w["layer_norm2"], eps)
        y = c.gelu(c.linear(y, w["mlp"]["fc1"], config.count("intermediate_size", 3072), bias=True))
        x = c.add(x, c.linear(y, w["mlp"]["fc2"], width, bias=True))
    encoder = c.graph(c.layer_norm(x, VISION["post_layernorm"], eps))
    projector = c.graph(c.linear(c.given(FEATURES, width * processor.merge**2), PROJECTION, text_width))
    shapes = {f"{embeddings.path}.patch_embedding.weight": (width, CHANNELS, size, size)}
    return Tower(processor, encoder, projector, stored_shapes=shapes)


def _attend(c: CircuitBuilder, x: Value, w: Weights, head_dim: int) -> Value:
    q, k, v = (c.linear(x, w[name], x.width, bias=True) for name in ("q_proj", "k_proj", "v_proj"))
    return c.linear(c.item_attention(q, k, v, head_dim), w["out_proj"], x.width, bias=True)


def _read_processor(outer: Config, settings: Config) -> SmolVlmProcessor:
    config = outer.section("vision_config")
    tile_size, patch_size = config.count("image_size", 224, most=_LONGEST_EDGE), config.count("patch_size", 32)
    if tile_size < patch_size:
        raise config.bad("image_size", "at least patch_size")
    settings.section("max_image_size").refuse("longest_edge", "tiles that are not of image_size", unless=tile_size)
    mean, std = read_colours(settings)
    processor = SmolVlmProcessor(
        patch_size=patch_size,
        merge=outer.divisor("scale_factor", tile_size // patch_size, 2),
        max_tokens=0,
        mean=mean,
        std=std,
        resample=read_resample(settings, Resampling.LANCZOS),
        tile_size=tile_size,
        longest_edge=min(settings.section("size").count("longest_edge", 4 * tile_size), _LONGEST_EDGE),
        splits=settings.flag("do_image_splitting", True),
    )
    return processor.limited(1 << 30)
