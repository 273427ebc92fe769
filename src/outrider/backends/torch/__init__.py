"""Interprets a circuit with torch, on any of its devices. Its results may vary with the batch, in their last bits.

Only `layout` can be imported without torch.
"""
