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
class LatentCache:
    """For every token, one row that all heads share: a latent, which is both key and value, then more of the key."""

    name: str
    latent_dim: int
    shared_dim: int
    storage: str


@dataclass(frozen=True)
class RecurrentMatrix:
    """The delta rule's `h`, [heads, key_dim, value_dim] for each sequence."""

    name: str
    heads: int
    key_dim: int
    value_dim: int
    storage: str
    channel_decay: bool = False  # each key channel decays at its own rate, and not each head

    @property
    def decays_per_head(self) -> int:
        return self.key_dim if self.channel_decay else 1


@dataclass(frozen=True)
class ConvWindow:
    """A convolution's last inputs, [taps - 1, channels] for each sequence, always in f32."""

    name: str
    channels: int
    taps: int


State = KvCache | LatentCache | RecurrentMatrix | ConvWindow
