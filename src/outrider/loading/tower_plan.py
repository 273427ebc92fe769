"""The memory that a vision tower takes once it is loaded."""

from dataclasses import dataclass
from functools import cached_property

from outrider.backends import EncoderWorkload
from outrider.backends.registry import plan_encoder
from outrider.models.layers.tower import CHANNELS, Processor
from outrider.models.towers import TowerFiles
from outrider.options import EngineOptions
from outrider.state.plan import PlanItem

ENCODER, PROJECTOR = "encoder", "projector"
_KEPT_IMAGES, _MOST_KEPT_BYTES = 16, 64 << 20  # but the largest image is always kept
_BYTES_PER_VALUE = 13  # a pixel's channel, while its tile is prepared: once as a byte, and three times as a float


@dataclass(frozen=True)
class TowerPlan:
    """A tower at one limit on an image's tokens."""

    files: TowerFiles
    processor: Processor  # has that limit
    options: EngineOptions
    max_context: int  # no longer image gets as far as the tower

    @property
    def weights(self) -> str:
        """A tower's time is in its arithmetic and not in reading weights, so fewer than 8 bits would only harm it."""
        return self.options.precision if self.options.precision in ("f32", "bf16") else "q8"

    @property
    def tile_tokens(self) -> int:
        return min(self.processor.max_tile_tokens, self.max_context)

    @cached_property
    def workload(self) -> EncoderWorkload:
        tower, tokens = self.files.tower, self.tile_tokens
        graphs = {ENCODER: (tower.encoder, tokens * self.processor.merge**2), PROJECTOR: (tower.projector, tokens)}
        return EncoderWorkload(graphs, self.weights)

    @property
    def kept_bytes(self) -> int:
        """The room for the embeddings of recent images."""
        return max(self._image_bytes, min(_KEPT_IMAGES * self._image_bytes, _MOST_KEPT_BYTES))

    @cached_property
    def items(self) -> tuple[PlanItem, ...]:
        layout, processor = plan_encoder(self.workload, self.options.backend), self.processor
        pixels = self.tile_tokens * (processor.patch_size * processor.merge) ** 2
        work_bytes = layout.scratch_bytes + pixels * CHANNELS * _BYTES_PER_VALUE + self._image_bytes + self.kept_bytes
        return (
            PlanItem("vision_weights", layout.weights_bytes, f"{self.weights}; loaded for the first image"),
            PlanItem("vision_scratch", work_bytes, f"images of up to {processor.max_tokens:,} tokens"),
        )

    @property
    def _image_bytes(self) -> int:
        return 4 * min(self.processor.max_tokens, self.max_context) * self.files.tower.projector.output.width
