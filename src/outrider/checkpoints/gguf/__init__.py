"""Presents a GGUF file as the Hugging Face checkpoint that it was converted from."""
