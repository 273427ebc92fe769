"""Imports the torch backend only when it is asked for, as torch is optional."""

from typing import TYPE_CHECKING

from outrider.errors import OptionError
from outrider.options import EngineOptions

if TYPE_CHECKING:
    from outrider.backends.torch.backend import TorchBackend


def open_torch(options: EngineOptions) -> "TorchBackend":
    try:
        from outrider.backends.torch.backend import TorchBackend
    except ImportError as error:
        raise OptionError(
            f"The torch backend needs torch, which cannot be imported ({error}). Install it, or the extra: "
            "pip install '.[torch]'."
        ) from None
    return TorchBackend(options.device, options.threads)
