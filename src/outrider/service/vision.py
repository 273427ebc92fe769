"""Runs a model's vision tower: finds a prompt's images among its tokens, and turns them into embeddings."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np
import PIL

from outrider.backends import Backend, Encoder, Floats
from outrider.circuit import Graph
from outrider.engine import PlacedImage, PromptImages
from outrider.errors import OutriderError, RequestError
from outrider.loading.tower_plan import ENCODER, PROJECTOR, TowerPlan
from outrider.media import Image
from outrider.models.layers.tower import FEATURES
from outrider.runner.fingerprint import tower_fingerprint
from outrider.text import Prompt, Tokenizer

# Raise it whenever an image's embeddings change for a reason that `_load` does not hash: stored state would be stale.
_VERSION = 1
_MOST_CHECKED = 4096


class Vision:
    """A tower, which is loaded for the first image.

    `place` runs on callers' threads. The engine's thread encodes an image, a layer in each step, when it meets rows
    that are not in the prefix cache. The latest embeddings are kept for other prompts.
    """

    def __init__(self, plan: TowerPlan, forward: Graph, backend: Backend, tokenizer: Tokenizer | None) -> None:
        self._plan, self._forward, self._tokenizer = plan, forward, tokenizer
        self._backend: Backend | None = backend  # None once closed
        self._lock = threading.Lock()
        self._loaded: tuple[Encoder, bytes] | None = None
        self._checked: OrderedDict[bytes, None] = OrderedDict()  # the digests of the images that are known to decode
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()  # by digest, the last used last
        self._begun: tuple[bytes, Generator[None, None, Floats]] | None = None  # a digest, and its remaining turns
        self.num_encoded = 0

    @property
    def is_loaded(self) -> bool:
        return self._loaded is not None

    def close(self) -> None:
        """Frees the tower and the backend's threads. The engine's thread must have ended."""
        self._loaded = self._backend = self._begun = None
        self._kept.clear()

    def place(self, prompt: Prompt) -> PromptImages:
        """A prompt's images for the engine. A damaged one is refused here, before it can touch another request."""
        tower, processor = self._plan.files.tower, self._plan.processor
        grids = [processor.grids(image) for image in prompt.images]
        runs = self._find_runs(prompt.token_ids)
        if [len(run) for run in runs] != [grid.tokens for tiles in grids for grid in tiles]:
            raise RequestError(
                f"The prompt's {processor.token} tokens do not match its images. The chat template may write its own, "
                "or the tokenizer may be that of another model."
            )
        for image in prompt.images:
            self._check(image)
        fingerprint = self._load()
        placed = []
        for image, tiles in zip(prompt.images, grids, strict=True):
            key = int.from_bytes(b"\1" + hashlib.sha256(fingerprint + image.digest).digest())
            placed.append(PlacedImage(tuple(runs[: len(tiles)]), tiles[0].columns, key, _Embeddings(self, image)))
            del runs[: len(tiles)]
        return PromptImages(tuple(placed), tower.has_grid_positions, tower.is_bidirectional, tower.filler_token)

    def find_kept(self, image: Image) -> Floats | None:
        if image.digest in self._kept:
            self._kept.move_to_end(image.digest)
        return self._kept.get(image.digest)

    def encode(self, image: Image) -> None:
        """Does one turn of an image's encoding. After the last, its embeddings are kept."""
        begun, self._begun = self._begun, None
        if begun is None or begun[0] != image.digest:
            begun = image.digest, self._turns(image)
        try:
            next(begun[1])
            self._begun = begun
        except StopIteration as done:
            self._kept[image.digest] = done.value
            self.num_encoded += 1
            while len(self._kept) > 1 and sum(kept.nbytes for kept in self._kept.values()) > self._plan.kept_bytes:
                self._kept.popitem(last=False)
        except MemoryError:
            raise RequestError(f"There is no memory to encode {image.name}. Lower max_image_tokens.") from None

    def _find_runs(self, token_ids: list[int]) -> list[range]:
        assert self._tokenizer
        marker = self._tokenizer.encode(self._plan.processor.token, add_special_tokens=False)
        is_marker = np.isin(token_ids, marker if len(marker) == 1 else [])
        edges = np.flatnonzero(np.diff(is_marker, prepend=False, append=False))
        return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def _check(self, image: Image) -> None:
        """Decodes an image once, however often a chat sends it. Only its file waits in the queue."""
        if image.digest not in self._checked:
            image.decode()
        with self._lock:
            self._checked[image.digest] = None
            self._checked.move_to_end(image.digest)
            if len(self._checked) > _MOST_CHECKED:
                self._checked.popitem(last=False)

    def _load(self) -> bytes:
        """Loads the tower. Returns a hash of all that decides an embedding's bits besides the image."""
        with self._lock:
            plan, backend, loaded = self._plan, self._backend, self._loaded
            if backend is None:
                raise OutriderError("This LLM has been closed.")
            if loaded is None:
                with plan.files.open_tensors() as store:
                    encoder = backend.load_encoder(plan.workload, store, lambda _: None)
                graphs = [graph for graph, _ in plan.workload.graphs.values()]
                settings = f"{_VERSION} {PIL.__version__} {plan.processor} {plan.files.tower.filler_token}"
                fingerprint = tower_fingerprint(encoder, graphs, self._forward, backend.arithmetic)
                self._loaded = loaded = encoder, fingerprint + settings.encode()
            return loaded[1]

    def _turns(self, image: Image) -> Generator[None, None, Floats]:
        assert self._loaded
        (encoder, _), processor = self._loaded, self._plan.processor
        grids, width = processor.grids(image), self._plan.files.tower.projector.output.width
        embeddings = np.empty((len(grids), grids[0].tokens, width), np.float32)
        for tile, rows in zip(processor.tiles(image), embeddings, strict=True):
            features = yield from encoder.run_in_turns(
                ENCODER, [len(rows) * processor.merge**2], processor.inputs(tile)
            )
            rows[:] = encoder.run(PROJECTOR, [len(rows)], {FEATURES: features.reshape(len(rows), -1)})
        return embeddings.reshape(-1, width)


@dataclass(frozen=True)
class _Embeddings:
    """One image, as the engine asks the tower for it."""

    vision: Vision
    image: Image

    @property
    def rows(self) -> Floats | None:
        return self.vision.find_kept(self.image)

    def encode(self) -> None:
        self.vision.encode(self.image)
