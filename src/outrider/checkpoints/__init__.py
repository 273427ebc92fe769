"""Finds a model, in a folder, in a GGUF file or on the Hugging Face Hub, and reads its files.

It knows file formats and no family: `outrider.models.open_checkpoint` brings what depends on one.
"""

from outrider.checkpoints.checkpoint import Checkpoint
from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.views import GgufMapping, Views
from outrider.checkpoints.opening import read_checkpoint
from outrider.checkpoints.store import TensorStore
from outrider.checkpoints.text_defaults import TextDefaults
from outrider.checkpoints.vocabulary import Vocabulary

__all__ = [
    "Checkpoint",
    "GgufMapping",
    "Metadata",
    "TensorStore",
    "TextDefaults",
    "Views",
    "Vocabulary",
    "read_checkpoint",
]
