"""Reads a LoRA adapter that PEFT saved, and merges it into a store's tensors as they are read."""
