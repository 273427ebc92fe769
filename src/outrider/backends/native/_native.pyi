"""The interface of the C++ extension, which native/binding.cpp and native/bind_*.cpp define."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Staged = tuple[Matrix, _Bytes]
_Mapped = tuple[_Bytes, int]  # a weight, and the bytes of each part
_Check = Callable[[list[int]], None]
_Formula = tuple[Function, float, float]
_Ring = tuple[int, _Bytes]  # its blocks, and the spill

BLOCK_TOKENS: int
COLUMN_GROUP: int
ITEM_PACKED_WORDS: int
MAX_CHOSEN_GROUPS: int
MAX_CONV_TAPS: int
MAX_EXPERTS: int
MAX_HEAD_DIM: int
MAX_SHARED_DIM: int
SAMPLER_BYTES_PER_TOKEN: int
SPAN_TOKENS: int

class Format(Enum):  # type: ignore[misc]  # its members are the rows of native/formats.h: Format["Q4_K"]
    @property
    def is_ggml(self) -> bool: ...
    @property
    def is_coded(self) -> bool: ...
    @property
    def takes_headroom(self) -> bool: ...
    @property
    def has_grid(self) -> bool: ...

class Function(Enum):
    COPY = ...
    ADD = ...
    MULTIPLY = ...
    AFFINE = ...
    SIGMOID = ...
    SILU = ...
    SQUARED_RELU = ...
    SOFT_CAP = ...
    SOFTPLUS = ...
    SIGNED_ROOT = ...
    SIGMOID_GATE = ...
    SILU_GATE = ...
    GELU_GATE = ...
    CLAMPED_SWIGLU = ...
    SITU = ...
    DECAY = ...
    SOFTPLUS_DECAY = ...
    BOUNDED_DECAY = ...
    GELU = ...
    EXACT_GELU = ...

def usable_isas() -> list[str]: ...
def supported_isas() -> list[str]: ...
def spare_isas() -> list[str]: ...
def matrix_bytes(format: Format, out_features: int, in_features: int) -> int: ...
def staged_row_bytes(format: Format, in_features: int) -> int: ...

class Matrix:
    def __init__(
        self,
        data: _Bytes,
        format: Format,
        out_features: int,
        in_features: int,
        input_scales: _Floats | None,
        input_order: NDArray[np.int32] | None = None,
        grid: NDArray[np.uint32] | None = None,
    ) -> None: ...

class Device:
    def __init__(self, isa: str, threads: int, universal: bool = False) -> None: ...
    def pack(self, matrix: Matrix, weights: _Floats, first_output: int) -> None: ...
    def repack(self, matrix: Matrix, blocks: _Bytes, first_output: int) -> None: ...
    @property
    def isa(self) -> str: ...
    @property
    def is_universal(self) -> bool: ...
    @property
    def panel_outputs(self) -> int: ...
    def level_offset(self, format: Format) -> int: ...
    def bind_threads(self, cpus: Sequence[Sequence[int]]) -> None: ...
    def halt(self) -> None: ...

class Sampler:
    def __init__(
        self,
        device: Device,
        num_tokens: int,
        prompt: Sequence[int],
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        seed: int,
        presence_penalty: float,
        frequency_penalty: float,
        repetition_penalty: float,
        bias: Sequence[tuple[int, float]],
    ) -> None: ...
    def observe(self, token: int) -> None: ...
    def pick(self, logits: _Floats, position: int, scratch: _Bytes, mask: bytes | None = None) -> int: ...
    def guess(
        self,
        logits: _Floats,
        position: int,
        earlier: Sequence[int],
        scratch: _Bytes,
        rare: tuple[NDArray[np.int32], NDArray[np.uint16], _Floats] | None,
        ids: NDArray[np.int32] | None = None,
        gain: float = 1,
        cap: float = 0,
    ) -> tuple[int, float] | None: ...
    def likeliest(self, logits: _Floats, count: int, scratch: _Bytes) -> list[int]: ...
    def rivals(self, logits: _Floats, scratch: _Bytes, mask: bytes | None = None) -> bytes: ...
    def log_sum_exp(self, logits: _Floats) -> float: ...

class Trail: ...

class DraftMemory:
    TAIL_TOKENS: int
    def __init__(self, pages: _Bytes, num_tokens: int) -> None: ...
    @staticmethod
    def capacity(size_bytes: int) -> int: ...
    def start(
        self, tail: Sequence[int], length: int, temperature: float, top_k: int, top_p: float, min_p: float, seed: int
    ) -> Trail: ...
    def learn(self, trail: Trail, picks: Sequence[int], drafts: Sequence[int], rivals: Sequence[bytes]) -> None: ...
    def guess(
        self, trail: Trail, earlier: Sequence[int], most: int, least_chance: float
    ) -> list[tuple[int, float]]: ...
    def save(self, most_bytes: int) -> bytes: ...
    def load(self, records: bytes) -> None: ...

class Program:
    def __init__(self, device: Device, max_rows: int) -> None: ...
    def embed(self, table: Matrix, out: _Floats, replaceable: bool = False) -> None: ...
    def look_up(self, table: _Floats, index: _Floats, out: _Floats) -> None: ...
    def tokens(self, origin: int, out: _Floats) -> None: ...
    def ngram_embed(
        self,
        table: Matrix,
        earlier: _Floats,
        out: _Floats,
        end_token: int,
        multipliers: Sequence[int],
        sizes: Sequence[int],
        mapped: tuple[int, _Mapped, _Check] | None = None,
    ) -> None: ...
    def matmul(
        self,
        x: _Floats,
        projections: Sequence[tuple[_Staged, _Staged | None, _Floats | None, _Floats]],
        gating: _Formula = ...,
    ) -> None: ...
    def head_matmul(self, x: _Floats, weight: _Staged, heads: int, out: _Floats) -> None: ...
    def route(
        self,
        logits: _Floats,
        bias: _Floats | None,
        out: _Floats,
        sigmoid: bool,
        normalised: bool,
        gain: float,
        eps: float = 1e-20,
        groups: int = 1,
        chosen_groups: int = 1,
        scales: _Floats | None = None,
    ) -> None: ...
    def experts(
        self,
        x: _Floats,
        routes: _Floats,
        weights: Sequence[_Staged],
        count: int,
        activation: _Formula,
        hidden: _Floats,
        results: _Floats,
        order: _Bytes,
        out: _Floats,
        biases: Sequence[_Floats] | None = None,
    ) -> None: ...
    def fetch_experts(self, routes: _Floats, stacks: Sequence[_Mapped], check: _Check) -> None: ...
    def fetch_tokens(self, tokens_per_part: int, table: _Mapped, check: _Check) -> None: ...
    def mix(
        self,
        norm: _Floats | None,
        query: _Floats,
        values: Sequence[_Floats],
        out: _Floats,
        eps: float = 0,
        scale: float = 1,
    ) -> None: ...
    def repeat(self, x: _Floats, out: _Floats, factors: _Floats | None = None) -> None: ...
    def group_sum(self, x: _Floats, out: _Floats) -> None: ...
    def norm(
        self, x: _Floats, weight: _Floats | None, out: _Floats, group: int, eps: float, gain: float, clips: bool = False
    ) -> None: ...
    def layer_norm(self, x: _Floats, weight: _Floats, bias: _Floats | None, out: _Floats, eps: float) -> None: ...
    def clamp(self, x: _Floats, low: _Floats, high: _Floats, out: _Floats) -> None: ...
    def pointwise(
        self, function: Function, a: _Floats, b: _Floats | None, out: _Floats, first: float = 0, second: float = 0
    ) -> None: ...
    def position_gain(self, beta: float, period: int, stepped: bool, out: _Floats) -> None: ...
    def rope_angles(
        self,
        frequencies: Sequence[float],
        gain: float,
        out: _Floats,
        shift: int = 0,
        axes: Sequence[int] = (),
        positions: _Floats | None = None,
    ) -> None: ...
    def rope(self, x: _Floats, angles: _Floats, out: _Floats, head_dim: int) -> None: ...
    def store_kv(
        self,
        k: _Floats,
        v: _Floats,
        blocks: _Bytes,
        format: Format,
        heads: int,
        head_dim: int,
        window: int = 0,
        ring: _Ring | None = None,
    ) -> None: ...
    def choose_keys(self, q: _Floats, k: _Floats, out: _Floats, blocks: _Bytes, format: Format, group: int) -> None: ...
    def attention(
        self,
        q: _Floats,
        out: _Floats,
        blocks: _Bytes,
        format: Format,
        heads: int,
        head_dim: int,
        scale: float,
        first_position: int,
        partials: _Floats,
        window: int = 0,
        ring: _Ring | None = None,
        sinks: _Floats | None = None,
        bias: tuple[_Floats, _Floats] | None = None,
        chosen: tuple[_Floats, int] | None = None,
        bidirectional: bool = False,
    ) -> None: ...
    def item_attention(
        self,
        q: _Floats,
        k: _Floats,
        v: _Floats,
        out: _Floats,
        head_dim: int,
        scale: float,
        may_round: bool,
        packed: _Floats,
    ) -> None: ...
    def store_latent(self, latent: _Floats, shared: _Floats, blocks: _Bytes, format: Format) -> None: ...
    def latent_attention(
        self,
        q: _Floats,
        shared_q: _Floats,
        out: _Floats,
        blocks: _Bytes,
        format: Format,
        latent_dim: int,
        shared_dim: int,
        scale: float,
        partials: _Floats,
        first_position: int = 0,
    ) -> None: ...
    def causal_conv(
        self,
        x: _Floats,
        taps: _Floats,
        out: _Floats,
        window: _Bytes,
        log: _Bytes | None,
        bias: _Floats | None = None,
        silu: bool = True,
        dilation: int = 1,
    ) -> None: ...
    def earlier(self, x: _Floats, out: _Floats, window: _Bytes, log: _Bytes | None) -> None: ...
    def delta_rule(
        self,
        q: _Floats,
        k: _Floats,
        v: _Floats,
        decay: _Floats,
        beta: _Floats,
        out: _Floats,
        key_dim: int,
        state: _Bytes,
        format: Format,
        log: _Bytes | None,
        skip: _Floats | None = None,
    ) -> None: ...
    def run(self, chunks: Iterable[Chunk], rows: int, first: int = 0, end: int = ...) -> None: ...
    def take_seconds(self) -> list[float]: ...
