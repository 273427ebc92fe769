"""Finds a model, in a folder or on the Hugging Face Hub, and reads its files."""

from outrider.checkpoints.checkpoint import Checkpoint
from outrider.checkpoints.opening import open_checkpoint
from outrider.checkpoints.store import TensorStore

__all__ = ["Checkpoint", "TensorStore", "open_checkpoint"]
