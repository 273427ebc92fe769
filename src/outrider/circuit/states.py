"""What a layer keeps between steps. `storage` is a key of `StateInputs.formats`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KvCache:
    """K and V for every token."""

    name: str
    heads: int
    head_dim: int
    storage: str


@dataclass(frozen=True)
class RecurrentMatrix:
    """The delta rule's `h`, [heads, key_dim, value_dim] for each sequence."""

    name: str
    heads: int
    key_dim: int
    value_dim: int
    storage: str


@dataclass(frozen=True)
class ConvWindow:
    """A convolution's last inputs, [taps - 1, channels] for each sequence, always in f32."""

    name: str
    channels: int
    taps: int


State = KvCache | RecurrentMatrix | ConvWindow
