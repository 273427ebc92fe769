"""Finds a model, in a folder, in a GGUF file or on the Hugging Face Hub, and reads its files."""

from outrider.checkpoints.checkpoint import Checkpoint
from outrider.checkpoints.opening import open_checkpoint
from outrider.checkpoints.store import TensorStore
from outrider.checkpoints.vocabulary import Vocabulary

__all__ = ["Checkpoint", "TensorStore", "Vocabulary", "open_checkpoint"]
