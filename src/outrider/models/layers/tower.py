"""A vision tower: the graphs that turn an image into embeddings, and the processor that prepares it for them.

An image is one tile or several. The encoder graph attends over a tile's patches. Each square of neighbouring patches
is then one row of the projector graph, and so one token.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Resampling

from outrider.checkpoints.store import Aliases, Floats
from outrider.circuit import CircuitBuilder, Graph, Value
from outrider.media import Image
from outrider.models.config import Config
from outrider.models.layers.rope import read_rotary

# The inputs of the encoder graph, and of the projector.
PIXELS, PLACES, TABLE_ROWS, FEATURES = "pixels", "places", "table_rows", "features"
CHANNELS = 3


class Grid(NamedTuple):
    """A tile's size in tokens."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True, kw_only=True)
class Processor(ABC):
    """How a family resizes an image, cuts it into patches and writes it in a prompt."""

    placeholder: ClassVar[str]  # what the chat template writes for an image
    token: ClassVar[str]  # stands for each embedding

    patch_size: int
    merge: int  # a token is a square of patches with this side
    max_tokens: int  # of an image
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resample: Resampling

    @abstractmethod
    def grids(self, image: Image) -> list[Grid]:
        """The sizes of an image's tiles, in the prompt's order. It decodes nothing."""

    @abstractmethod
    def expand(self, image: Image) -> str:
        """The text that takes the placeholder's place."""

    @abstractmethod
    def arrange(self, patches: Floats, places: NDArray[np.intp]) -> dict[str, NDArray[np.generic]]:
        """The encoder's inputs, from [patches, channels, height, width] and each patch's row and column."""

    @property
    def max_tile_tokens(self) -> int:
        return self.max_tokens

    def limited(self, max_tokens: int) -> Self:
        """The processor for another limit. Its own is higher only if the family has no image that small."""
        return replace(self, max_tokens=max_tokens)

    def tiles(self, image: Image) -> list[PIL.Image.Image]:
        [grid], side = self.grids(image), self.patch_size * self.merge
        return [image.decode((grid.columns * side, grid.rows * side), self.resample)]

    def inputs(self, tile: PIL.Image.Image) -> dict[str, Floats]:
        """The encoder's inputs. The patches of each token are consecutive, so merging them moves nothing."""
        size, merge = self.patch_size, self.merge
        rows, columns = tile.height // size // merge, tile.width // size // merge
        pixels = np.asarray(tile).reshape(rows, merge, size, columns, merge, size, CHANNELS)
        patches = pixels.transpose(0, 3, 1, 4, 6, 2, 5).astype(np.float32, order="C").reshape(-1, CHANNELS, size, size)
        patches /= 255
        patches -= np.array(self.mean, np.float32)[:, None, None]
        patches /= np.array(self.std, np.float32)[:, None, None]
        row, column, inner_row, inner_column = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        places = np.stack([row * merge + inner_row, column * merge + inner_column], axis=1)
        arranged = self.arrange(patches, places).items()
        return {name: np.ascontiguousarray(values, np.float32).reshape(len(places), -1) for name, values in arranged}


@dataclass(frozen=True)
class Tower:
    """A vision tower's graphs, and how the text model takes their output."""

    processor: Processor
    encoder: Graph = field(repr=False)
    projector: Graph = field(repr=False)
    aliases: Aliases = ()
    # The tensors that safetensors files hold in other shapes than the graphs name, such as a convolution's.
    stored_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict, repr=False)
    has_grid_positions: bool = False  # RoPE turns an image's tokens by their rows and columns
    is_bidirectional: bool = False  # an image's tokens see each other, so they must share a step
    filler_token: int | None = None  # what the text model's other embeddings take for an image's token


def read_colours(settings: Config) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the deviation that a processor's settings give each channel."""
    settings.refuse("do_resize", "images that keep their size", unless=True)
    settings.refuse("do_rescale", "pixels that keep their range", unless=True)
    if abs(settings.number("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise settings.bad("rescale_factor", "1/255")
    if not settings.flag("do_normalize", True):
        return (0.0,) * CHANNELS, (1.0,) * CHANNELS
    settings = settings.with_defaults(image_mean=[0.5] * CHANNELS, image_std=[0.5] * CHANNELS)
    mean, std = settings.numbers("image_mean"), settings.numbers("image_std")
    if len(mean) != CHANNELS:
        raise settings.bad("image_mean", "three numbers")
    if len(std) != CHANNELS or min(std) <= 0:
        raise settings.bad("image_std", "three positive numbers")
    return mean, std


def read_resample(settings: Config, default: Resampling) -> Resampling:
    return Resampling(settings.count("resample", default.value, least=0, most=max(Resampling)))


def axial_angles(c: CircuitBuilder, config: Config, head_dim: int, theta: float, axes: Sequence[int]) -> Value:
    """RoPE's angles in two dimensions: half of a head's pairs turn by each of the `PLACES`."""
    if head_dim % 4:
        raise config.with_values(head_dim=head_dim).bad("head_dim", "a multiple of 4")
    theta = config.section("rope_parameters").number("rope_theta", theta)
    frequencies = read_rotary(Config({"rope_theta": theta}, config.model), head_dim // 2, 2).frequencies
    return c.angles(c.given(PLACES, 2), frequencies * 2, [axis for axis in axes for _ in frequencies])
