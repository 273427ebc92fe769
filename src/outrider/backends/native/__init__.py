"""The CPU backend: lowers a circuit to programs over fixed buffers, for our own kernels."""

from outrider.backends.native._native import BLOCK_TOKENS, SAMPLER_BYTES_PER_TOKEN, Device, Sampler
from outrider.backends.native.device import choose_isa, open_device
from outrider.backends.native.layout import Layout
from outrider.backends.native.model import NativeBackend

__all__ = [
    "BLOCK_TOKENS",
    "SAMPLER_BYTES_PER_TOKEN",
    "Device",
    "Layout",
    "NativeBackend",
    "Sampler",
    "choose_isa",
    "open_device",
]
