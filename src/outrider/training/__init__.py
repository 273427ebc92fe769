"""Trains an MTP head for any model, on text that the model writes. Nothing here is public; see docs/training.md."""
