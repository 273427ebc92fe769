"""What the unified Gemma 4 has in place of a tower: one projection of each token's pixels, with no attention."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints import Metadata, Views
from outrider.checkpoints.gguf.views import transposed
from outrider.checkpoints.store import Floats
from outrider.circuit import CircuitBuilder, Weights
from outrider.models.config import Config
from outrider.models.gemma4.tower import PROJECTION, GemmaProcessor, as_tower, project, read_processor
from outrider.models.layers.tower import CHANNELS, FEATURES, PIXELS, TABLE_ROWS, Tower
from outrider.models.layers.tower_gguf import POSITION_TABLE, rename_with_biases

_EMBEDDER = Weights("model.vision_embedder")
_ALIASES = (  # as transformers names them, against the published files
    (f"{_EMBEDDER.path}.", "model.embed_vision."),
    ("model.embed_vision.", "model.embed_vision.multimodal_embedder."),
)
_GGUF = {
    "patch_ln1": "patch_norm.1",
    "patch_dense": "patch_embd",
    "patch_ln2": "patch_norm.2",
    "pos_norm": "patch_norm.3",
}
_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class UnifiedProcessor(GemmaProcessor):
    channels_first: bool  # as a GGUF file has a patch

    def arrange(self, patches: Floats, places: NDArray[np.intp]) -> dict[str, NDArray[np.generic]]:
        pixels = patches if self.channels_first else patches.transpose(0, 2, 3, 1)
        return {PIXELS: pixels, TABLE_ROWS: 2 * places[:, ::-1] + (0, 1)}


def build(outer: Config, settings: Config, text_width: int) -> Tower:
    config = outer.section("vision_config")
    width, positions = config.count("mm_embed_dim", 3840), config.count("mm_posemb_size", 1120, most=1 << 23)
    size = config.count("patch_size", 16, most=256) * config.count("pooling_kernel_size", 3, most=16)
    common = read_processor(settings, size, 1, positions)
    processor = UnifiedProcessor(**vars(common), channels_first=config.flag("channels_first", False))
    table = _EMBEDDER.tensor("pos_embedding", 2 * positions, width)

    c = CircuitBuilder()
    x = c.layer_norm(c.given(PIXELS, CHANNELS * size * size), _EMBEDDER["patch_ln1"], _EPS)
    x = c.layer_norm(c.linear(x, _EMBEDDER["patch_dense"], width, bias=True), _EMBEDDER["patch_ln2"], _EPS)
    x = c.add(x, c.add(*(c.look_up(table, row) for row in c.split(c.given(TABLE_ROWS, 2), 1, 1))))
    encoder = c.graph(c.layer_norm(x, _EMBEDDER["pos_norm"], _EPS))
    projector = project(c, c.given(FEATURES, width), config, text_width)
    text = outer.section("text_config").with_defaults(use_bidirectional_attention="vision")
    tower = as_tower(processor, encoder, projector, text)
    return replace(tower, aliases=_ALIASES, stored_shapes={table.name: (positions, 2, width)})


def map_embedder(meta: Metadata, views: Views) -> dict[str, Any]:
    rename_with_biases(views, f"{_EMBEDDER.path}.", "v.", _GGUF)
    views[f"{PROJECTION.path}.weight"] = views.take("mm.input_projection.weight")
    table, width = views.take(POSITION_TABLE), meta.count("embedding_length")
    positions = table.shape[min(1, len(table.shape) - 1)]
    views[f"{_EMBEDDER.path}.pos_embedding"] = table.reshape(2 * positions, width).pick(transposed(positions, 2))
    config = {
        "mm_embed_dim": width,
        "mm_posemb_size": positions,
        "patch_size": meta.count("patch_size"),
        "pooling_kernel_size": meta.count("projector.scale_factor", 3),
        "rms_norm_eps": meta.number("attention.layer_norm_epsilon", 1e-6),
        "channels_first": True,
    }
    return {"vision_config": config}
